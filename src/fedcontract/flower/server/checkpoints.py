"""The checkpoints of a classic run."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from fedcontract.fingerprints.settings import is_same
from fedcontract.flower.aggregation.models import is_blank, model_of, shapes_of
from fedcontract.flower.checkpoints.files import RunFiles
from fedcontract.flower.common.logger import logger
from fedcontract.flower.common.typing import FitIns, Parameters
from fedcontract.flower.fleet import Fleet
from fedcontract.flower.server.history import History
from fedcontract.flower.server.settings import RunSettings
from fedcontract.flower.server.strategy import Strategy
from fedcontract.flower.wire import classic
from fedcontract.flower.wire.state import decode_state, encode_state
from fedcontract.simulation.checkpoints import Snapshot
from fedcontract.simulation.settings.resuming import refusal

_LOSSES = ("losses_distributed", "losses_centralized")
_METRICS = ("metrics_distributed_fit", "metrics_distributed", "metrics_centralized")


class RunCheckpoints:
    """Saves the model, the history, and the states of the strategy, sampler and virtual clients.

    The caller holds `files.lock()`, which keeps every other run out of the folder.
    """

    def __init__(
        self, folder: Path, strategy: Strategy, fleet: Fleet | None, num_rounds: int
    ) -> None:
        self._folder, self._strategy = folder, strategy
        self.files = RunFiles(folder, strategy, fleet)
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
        settings = self.settings.saved() | {"first_shapes": self._first_shapes}
        self.files.save_round(server_round, server, history.failures, settings)

    def resume(self, allowed: Collection[str]) -> tuple[int, Parameters, History] | None:
        """Put back what was saved. Returns the last round, its model and the history up to it."""
        if (snapshot := self.files.load()) is None:
            return None
        with self.files.resuming(snapshot) as failures:
            server = snapshot.state
            parameters = classic.decode(server["model"], FitIns).parameters
            self._check(snapshot, parameters, allowed)
            history, measured = History(), decode_state(server["history"])
            for name in _LOSSES:
                setattr(history, name, list(map(tuple, measured[name])))
            for name in _METRICS:
                setattr(history, name, {k: list(map(tuple, v)) for k, v in measured[name].items()})
            history.failures = failures
            self._strategy.load_state_dict(dict(decode_state(server["strategy"])))
        return len(snapshot.rounds), parameters, history

    def _check(self, snapshot: Snapshot, model: Parameters, allowed: Collection[str]) -> None:
        """Refuse the checkpoint of another run."""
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
            raise self.files.other_run_error("a model with other shapes than initial_parameters")
        self._first_shapes = saved.get("first_shapes", self._first_shapes)
        if refused := [x for x in self.settings.resume(saved) if x.argument not in allowed]:
            raise refusal(self._folder, refused, allowed, "give ServerConfig")
