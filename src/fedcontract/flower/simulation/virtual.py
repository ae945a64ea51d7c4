"""Virtual nodes: each call of one runs on whichever of an executor's workers is free."""

from __future__ import annotations

import collections
import contextvars
import functools
import hashlib
import math
import random
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path

import attrs

from fedcontract.executors.lending import LendsWorkers, Runner
from fedcontract.fingerprints.settings import Settings
from fedcontract.flower.checkpoints.settings import code_settings, flattened
from fedcontract.flower.clientapp import ClientApp
from fedcontract.flower.common.typing import Config
from fedcontract.flower.failures import ClientFailure
from fedcontract.flower.fleet import Call, Fleet, Reply, Starter, claim, settle
from fedcontract.flower.simulation import node
from fedcontract.flower.simulation.parcels import Folder, Outbox
from fedcontract.flower.wire.envelopes import NOTHING, Parcel
from fedcontract.ir import seeds
from fedcontract.ir.failures import WorkerDied
from fedcontract.safe_files import DiskError
from fedcontract.simulation.history import Failure

# A call that nobody waits for may run this much longer. Its worker may only be importing the app,
# which the next worker would have to do again.
_GRACE_SECONDS = 10.0
_IDLE_POLL_SECONDS = 0.005
_WARM_UP = "warm_up"
_NO_STATE = Parcel.of(NOTHING)


@attrs.frozen(eq=False)
class _Exchange:
    """What the calls of one exchange share."""

    runner: Runner
    seed: int
    outbox: Outbox
    calls_to: collections.Counter[str] = attrs.field(factory=collections.Counter)


class VirtualFleet(Fleet):
    """Holds each node's state between calls, so that any worker can serve any node.

    A node's number is its name, its node id and its partition id. The numbers in its `node_config`
    have the type `number_type`.
    """

    def __init__(
        self,
        executor: LendsWorkers,
        load_app: Callable[[], ClientApp],
        count: int,
        run_config: Config,
        number_type: type[int | str] = int,
    ) -> None:
        super().__init__()
        self._executor, self._load_app, self._count = executor, load_app, count
        self._run_config, self._number_type = run_config, number_type
        self.run_id, self._seed = secrets.randbits(63), 0
        self._folder = Folder(is_shared=executor.is_on_this_machine)
        self._states: dict[str, Parcel] = {}
        self._lock, self._is_closed = threading.Lock(), False
        self._threads = set[threading.Thread]()
        self._waiting: list[tuple[str, Callable[[], None]]] = []
        # A node is busy even with a call that was given up on, so one that hangs holds one worker.
        self._busy = set[str]()
        self._function = functools.partial(node.run, load_app, run_config)

    def nodes(self) -> Mapping[int, str]:
        return {number: str(number) for number in range(self._count)}

    def most_nodes(self) -> int:
        return self._count

    def workers(self) -> int:
        return self._executor.worker_count()

    def starter(self) -> Starter:
        with self._lock:
            # So `random.seed` fixes what nodes draw, and sampling still draws what Flower would.
            self._seed = seed = (self._seed or _drawn_seed()) + 1
        return self._starter(seed)

    def warm_up(self) -> None:
        """Have the workers start and load the app, while the caller does something else."""
        start = self._starter(0)
        for number in range(min(self._count, self.workers())):
            start(Call(str(number), _WARM_UP, NOTHING), Future())

    def close(self) -> None:
        """End the calls that are under way, and let go of the nodes' states."""
        with self._lock:
            self._is_closed, threads = True, list(self._threads)
        for thread in threads:
            thread.join()
        self._states.clear()

    def settings(self) -> Settings:
        shared = {"num_clients": self._count, **dict(flattened(self._run_config, "run_config"))}
        app = self._load_app()
        if app.client_fn is not None:
            shared |= code_settings(app.client_fn, "client_fn")
        functions: dict[str, object] = {"lifespan": app.lifespan_fn}
        for (category, action), (function, own_mods) in app.functions.items():
            functions[name := f"{category}.{action}"] = function
            functions |= {f"{name}.mods[{at}]": mod for at, mod in enumerate(own_mods)}
        functions |= {f"mods[{at}]": mod for at, mod in enumerate(app.mods)}
        # A classic run knows the nodes' code by one name, whatever part of it has changed.
        root = "client_app" if app.client_fn is None else "client_fn"
        for name, each in functions.items():
            shared |= code_settings(each, f"{root}.{name}")
        return shared | {f"{root}.parts": sorted(functions)}

    def snapshot(self, folder: Path) -> tuple[dict[str, int], dict[str, Parcel]]:
        self._wait_until_idle()
        return {"seed": self._seed}, dict(self._states)

    def restore(self, counters: Mapping[str, int], states: Mapping[str, Parcel]) -> None:
        self._wait_until_idle()
        self._seed = int(counters.get("seed", self._seed))
        self._states = {x: self._folder.stored(state) for x, state in states.items()}

    def _wait_until_idle(self) -> None:
        """Let pushed messages end, so that a checkpoint neither loses nor repeats what they do."""
        while not self.is_idle:
            time.sleep(_IDLE_POLL_SECONDS)

    def _starter(self, seed: int) -> Starter:
        exchange = _Exchange(self._executor.runner(self._function), seed, Outbox(self._folder))
        # The caller's context has the notebook cell to print to.
        return functools.partial(self._start, exchange, contextvars.copy_context())

    def _start(
        self, exchange: _Exchange, caller: contextvars.Context, call: Call, future: Future[Reply]
    ) -> None:
        workers = self.workers()
        finish = functools.partial(caller.copy().run, self._finish, exchange, call, future)
        with self._lock:
            self._waiting.append((call.node, finish))
            if len(self._threads) < workers:
                thread = threading.Thread(target=self._serve, name="fedcontract-node", daemon=True)
                self._threads.add(thread)
                thread.start()

    def _serve(self) -> None:
        name = ""
        while True:
            with self._lock:
                self._busy.discard(name)
                free = (at for at, each in enumerate(self._waiting) if each[0] not in self._busy)
                if (position := next(free, None)) is None:
                    self._threads.remove(threading.current_thread())
                    return
                name, finish = self._waiting.pop(position)
                self._busy.add(name)
            finish()
            del finish  # It holds a reply, whose file must go as soon as it has been used.

    def _finish(self, exchange: _Exchange, call: Call, future: Future[Reply]) -> None:
        if self._is_closed or future.done():
            future.cancel()
            return
        try:
            settle(future, self._reply(exchange, call, future))
        except WorkerDied as error:
            settle(future, ClientFailure.of(call.node, call.server_round, error))
        except BaseException as error:
            settle(future, error)

    def _reply(self, exchange: _Exchange, call: Call, future: Future[Reply]) -> Reply:
        gives_up_at = math.inf

        def cancelled() -> bool:
            nonlocal gives_up_at
            if future.done():
                gives_up_at = min(gives_up_at, time.monotonic() + _GRACE_SECONDS)
            return self._is_closed or time.monotonic() > gives_up_at

        exchange.calls_to[call.node] += 1  # A node's second call must draw other numbers.
        seed = seeds.from_text(f"{exchange.seed} {call.node} {exchange.calls_to[call.node]}")
        task = None if call.method == _WARM_UP else self._task(call, exchange.outbox)
        match exchange.runner([task], int(seed), cancelled):
            case None:
                return NOTHING
            case DiskError() as error:
                raise error
            case Failure() as failure:
                return ClientFailure(failure)
            case labels:
                reply, state = map(self._folder.received, labels)
        has_state = state.others[0] != NOTHING.fields or call.node in self._states
        if has_state and claim(future):
            self._states[call.node] = state
        return reply.opened()

    def _task(self, call: Call, outbox: Outbox) -> node.Task:
        number, as_given = int(call.node), self._number_type
        node_config = {"partition-id": as_given(number), "num-partitions": as_given(self._count)}
        return node.Task(
            call.node,
            call.method,
            call.server_round,
            call.timeout,
            {"run_id": self.run_id, "node_id": number, "node_config": node_config},
            str(self._folder.path) if self._folder.is_shared else "",
            outbox.label(Parcel.of(call.envelope)),
            outbox.label(self._states.get(call.node, _NO_STATE)),
        )


def _drawn_seed() -> int:
    return int.from_bytes(hashlib.sha256(repr(random.getstate()).encode()).digest()[:7])
