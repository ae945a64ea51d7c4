"""An app's run on sites, each of which has installed the app."""

from __future__ import annotations

import collections
import functools
import secrets
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING

import attrs

from fedcontract.executors.remote import UpdateRefused
from fedcontract.fingerprints.settings import Settings
from fedcontract.flower.checkpoints.settings import flattened
from fedcontract.flower.common.typing import Config
from fedcontract.flower.contracts import AppName
from fedcontract.flower.failures import ClientFailure
from fedcontract.flower.fleet import Call, Reply, claim
from fedcontract.flower.server.edge import EdgeFleet
from fedcontract.flower.wire.covers import Order, covered, uncovered
from fedcontract.flower.wire.envelopes import Envelope, Parcel
from fedcontract.simulation.storage import CheckpointError

if TYPE_CHECKING:
    from fedcontract.deploy import Server

_STATE_OF = "state of "
# The newest snapshot may fail to reach the disk, so sites keep the states of the one before too.
_SNAPSHOTS_KEPT = 2


class SiteFleet(EdgeFleet):
    """Runs an app's calls. Each site keeps its own states, and the fleet names the one to use.

    A state counts once the server has the reply that goes with it. So a call that fails or comes
    late leaves no trace, and a round that is repeated after a crash starts where it first did.
    """

    def __init__(self, server: Server, app: AppName, run_config: Config) -> None:
        super().__init__(server)
        self.run_id = secrets.randbits(63)
        self._app, self._run_config = app, dict(run_config)
        self._lock = threading.Lock()
        self._states: dict[str, int] = {}
        # By checkpoint, since a run that resumes goes through each of its checkpoints again.
        self._snapshots = collections.defaultdict[Path, collections.deque[Mapping[str, int]]](
            lambda: collections.deque(maxlen=_SNAPSHOTS_KEPT)
        )
        # By site: the states that this server may have had it store. It deletes no others.
        self._stored = collections.defaultdict[str, set[int]](set)

    def settings(self) -> Settings:
        # Under a simulation's names, so that neither resumes the other's checkpoint unasked.
        own = {"num_clients": "real sites", "client_fn.app": str(self._app)}
        return own | dict(flattened(self._run_config, "run_config"))

    def snapshot(self, folder: Path) -> tuple[dict[str, int], dict[str, Parcel]]:
        with self._lock:
            self._snapshots[folder].append(dict(self._states))
            return {_STATE_OF + site: token for site, token in self._states.items()}, {}

    def restore(self, counters: Mapping[str, int], states: Mapping[str, Parcel]) -> None:
        if states:
            raise CheckpointError(
                "The checkpoint is a simulation's, and has states of virtual nodes that no site "
                "has. Use another folder."
            )
        own = {x: int(token) for x, token in counters.items() if x.startswith(_STATE_OF)}
        with self._lock:
            self._states = {x.removeprefix(_STATE_OF): token for x, token in own.items()}

    def _start(self, call: Call, future: Future[Reply]) -> None:
        with self._lock:
            saved = (each for last in self._snapshots.values() for each in last)
            needed = {each.get(call.node) for each in (self._states, *saved)}
            order = Order(
                method=call.method,
                server_round=call.server_round,
                run_id=self.run_id,
                run_config=self._run_config,
                state=self._states.get(call.node, 0),
                next_state=1 + secrets.randbits(62),
                obsolete=sorted(self._stored[call.node] - needed),
            )
            self._stored[call.node].add(order.next_state)
        opened = functools.partial(self._opened, call.node, order, future)
        call = attrs.evolve(call, envelope=covered(call.envelope, attrs.asdict(order)))
        self._relay_call(self._app.contract, call, future, opened)

    def _opened(self, site: str, order: Order, future: Future[Reply], answer: Envelope) -> Reply:
        try:
            reply, cover = uncovered(answer)
        except ValueError as error:
            return ClientFailure.of(site, order.server_round, UpdateRefused(str(error)))
        with self._lock:
            self._stored[site].difference_update(order.obsolete)
            if not cover.get("has_new_state"):
                self._stored[site].discard(order.next_state)
            elif claim(future):
                self._states[site] = order.next_state
        return reply
