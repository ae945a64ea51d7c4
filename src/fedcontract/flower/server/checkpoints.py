"""A Flower run in the checkpoints of `simulation.train`."""

from __future__ import annotations

import collections
import itertools
import random
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedcontract.fingerprints.settings import is_same
from fedcontract.flower.aggregation.models import is_blank, model_of, shapes_of
from fedcontract.flower.common.logger import logger
from fedcontract.flower.common.typing import FitIns, Parameters
from fedcontract.flower.fleet import Fleet
from fedcontract.flower.server.history import History
from fedcontract.flower.server.settings import RunSettings
from fedcontract.flower.server.strategy import Strategy
from fedcontract.flower.wire import classic
from fedcontract.flower.wire.envelopes import Envelope
from fedcontract.flower.wire.state import decode_state, encode_state
from fedcontract.simulation.checkpoints import Checkpoints, Snapshot
from fedcontract.simulation.history import Round
from fedcontract.simulation.settings.resuming import refusal
from fedcontract.simulation.storage import CheckpointError
from fedcontract.types.algebra import StructType, TensorType

# A message, as its strings end to end. A string tensor would be limited to 2 GiB.
_JOINED = StructType(
    [
        ("data", TensorType(np.uint8, [None])),
        ("sizes", TensorType(np.int64, [None])),
        ("tensor_count", TensorType(np.int64)),
    ],
    dict,
)
_SERVER = StructType([(name, _JOINED) for name in ("model", "strategy", "history")], dict)
_LOSSES = ("losses_distributed", "losses_centralized")
_METRICS = ("metrics_distributed_fit", "metrics_distributed", "metrics_centralized")


class RunCheckpoints:
    """Saves the model, the history, and the states of the strategy, sampler and virtual clients.

    The caller holds `files.lock()`, which keeps every other run out of the folder.
    """

    def __init__(
        self, folder: Path, strategy: Strategy, fleet: Fleet | None, num_rounds: int
    ) -> None:
        self._folder, self._strategy, self._fleet = folder, strategy, fleet
        self._name = type(strategy).__name__
        self.files = Checkpoints(folder, _SERVER, _JOINED)
        self._initial = getattr(strategy, "initial_parameters", None)
        self._first_shapes = shapes_of(self._initial)
        self.settings = RunSettings(strategy, int(num_rounds), fleet.settings() if fleet else {})

    def save(self, server_round: int, parameters: Parameters, history: History) -> None:
        """Write the checkpoint of a round that is over."""
        measured = {name: getattr(history, name) for name in (*_LOSSES, *_METRICS)}
        server = {
            "model": classic.encode(FitIns(parameters, {}), FitIns),
            "strategy": encode_state(self._strategy.state_dict(), "state_dict()"),
            "history": encode_state(measured, "history"),
        }
        failures = collections.defaultdict(list)
        for failure in history.failures:
            failures[failure.round].append(failure)
        rounds = [Round(at, {}, failures=failures[at]) for at in range(1, server_round + 1)]
        counters, states = self._fleet.snapshot() if self._fleet else ({}, {})
        sampler = {"strategy": self._name, "random": random.getstate(), "fleet": counters}
        settings = self.settings.saved() | {"first_shapes": self._first_shapes}
        self.files.save(Snapshot(_joined(server), rounds, _joined(states), sampler, [], settings))

    def resume(self, allowed: Collection[str]) -> tuple[int, Parameters, History] | None:
        """Put back what was saved. Returns the last round, its model and the history up to it."""
        if (snapshot := self.files.load()) is None:
            return None
        try:
            return self._restore(snapshot, allowed)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"The checkpoint in {self._folder} is damaged: {error}"
            ) from error

    def _restore(
        self, snapshot: Snapshot, allowed: Collection[str]
    ) -> tuple[int, Parameters, History]:
        server, sampler = _split(snapshot.state), snapshot.sampler
        parameters = classic.decode(server["model"], FitIns).parameters
        self._check(snapshot, parameters, allowed)
        history, measured = History(), decode_state(server["history"])
        for name in _LOSSES:
            setattr(history, name, list(map(tuple, measured[name])))
        for name in _METRICS:
            setattr(history, name, {k: list(map(tuple, v)) for k, v in measured[name].items()})
        history.failures = [failure for each in snapshot.rounds for failure in each.failures]
        self._strategy.load_state_dict(decode_state(server["strategy"]))
        if self._fleet is not None:
            self._fleet.restore(sampler["fleet"], _split(snapshot.client_states))
        version, words, spare = sampler["random"]
        random.setstate((version, tuple(words), spare))
        return len(snapshot.rounds), parameters, history

    def _check(self, snapshot: Snapshot, model: Parameters, allowed: Collection[str]) -> None:
        """Refuse the checkpoint of another run."""
        if (name := snapshot.sampler["strategy"]) != self._name:
            raise self._other_run_error(f"the strategy {name}, and this is {self._name}")
        if not (saved := snapshot.settings):
            logger.warning(
                "%s comes from a release that recorded few settings. This run carries on from it "
                "as if they were the same.",
                self._folder,
            )
            is_its_start = is_blank(model_of(self._initial) or {})
        else:
            is_its_start = is_same(saved["first_shapes"], self._first_shapes)
        if not is_its_start and self._first_shapes not in (None, shapes_of(model)):
            raise self._other_run_error("a model with other shapes than initial_parameters")
        self._first_shapes = saved.get("first_shapes", self._first_shapes)
        if refused := [x for x in self.settings.resume(saved) if x.argument not in allowed]:
            raise refusal(self._folder, refused, allowed, "give ServerConfig")

    def _other_run_error(self, what: str) -> CheckpointError:
        return CheckpointError(f"{self._folder} holds a run of {what}. Use another folder.")


def _joined(named: Mapping[str, Envelope]) -> dict[str, Any]:
    joined = {}
    for name, message in named.items():
        strings = [*message.tensors, message.fields, *message.attachments]
        joined[name] = {
            "data": np.frombuffer(b"".join(strings), np.uint8),
            "sizes": np.array([len(string) for string in strings], np.int64),
            "tensor_count": len(message.tensors),
        }
    return joined


def _split(joined: Mapping[str, Any]) -> dict[str, Envelope]:
    named = {}
    for name, parts in joined.items():
        bounds = itertools.pairwise(itertools.accumulate(parts["sizes"], initial=0))
        strings, count = [parts["data"][a:b].tobytes() for a, b in bounds], parts["tensor_count"]
        named[name] = Envelope(strings[:count], strings[count], strings[count + 1 :])
    return named
