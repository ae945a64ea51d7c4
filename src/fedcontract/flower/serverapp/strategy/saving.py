"""The checkpoints of one call of `Strategy.start`."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedcontract.fingerprints.settings import Difference, Settings, differences, digest, is_same
from fedcontract.flower.app import ArrayRecord
from fedcontract.flower.blobs import blocks_of
from fedcontract.flower.checkpoints import keeper
from fedcontract.flower.checkpoints.files import RunFiles
from fedcontract.flower.checkpoints.folder import RunFolder
from fedcontract.flower.checkpoints.objects import inner_strategies
from fedcontract.flower.checkpoints.settings import code_settings, flattened, strategy_settings
from fedcontract.flower.checkpoints.stateful import Stateful
from fedcontract.flower.checkpoints.variables import Variables
from fedcontract.flower.common.logger import logger
from fedcontract.flower.serverapp.strategy.result import Result
from fedcontract.simulation.checkpoints import Snapshot
from fedcontract.simulation.settings.resuming import refusal

_SERIES = ("train_metrics_clientapp", "evaluate_metrics_clientapp", "evaluate_metrics_serverapp")
# Main may spread these rounds over several calls, so that no call's `num_rounds` equals them.
_ALL_ROUNDS = re.compile(r"run_config\.(.*\.)?((num|n|total)[-_])?(server[-_])?rounds", re.I)
_FLEETS_NAMES = {"num_clients": "num_nodes", "client_fn": "client_app"}


class StartCheckpoints:
    """Saves the `Result` so far, and all else that later rounds depend on.

    `place` is what `RunFolder.next_call` gives. `arguments` are those of `start`, by name.
    """

    def __init__(
        self,
        run: RunFolder,
        place: tuple[Path, str],
        strategy: Stateful,
        first_arrays: ArrayRecord,
        arguments: Mapping[str, Any],
    ) -> None:
        self._run, self._strategy, self._arguments = run, strategy, arguments
        self._files, self._spent_note = (
            RunFiles(place[0], strategy, run.fleet),
            f"spent-{run.calls}",
        )
        self._settings = {
            "num_rounds": arguments["num_rounds"],
            "earlier_calls": place[1],
            "first_shapes": digest(f"{k}{list(x.shape)}" for k, x in sorted(first_arrays.items())),
            "first_weights": digest(b for x in first_arrays.values() for b in blocks_of(x.blob)),
            **self._own_settings(),
            **dict(_others(run, strategy, arguments["evaluate_fn"])),
        }
        roots = {name: arguments[name] for name in ("train_config", "evaluate_config")}
        roots |= {"context": run.context, "strategy": strategy, "numpy.random": np.random}
        self._variables = Variables(x for _, x in _code(strategy, arguments["evaluate_fn"]))
        roots["variables"] = self._variables.values
        if torch := sys.modules.get("torch"):
            roots["torch.random"] = torch.default_generator
        self._keeper = keeper.Keeper(roots)

    def save(self, server_round: int, result: Result, tally: Mapping[str, int]) -> None:
        """Write the checkpoint of a round that is over."""
        self._variables.read()
        measured = {name: getattr(result, name) for name in _SERIES} | {"tally": dict(tally)}
        server = {
            "model": keeper.encode(result.arrays, "result.arrays"),
            "strategy": self._keeper.saved(),
            "history": keeper.encode(measured, "result"),
        }
        settings = self._settings | {"adapted": self._own_settings()}
        self._files.folder.mkdir(exist_ok=True)
        self._files.save_round(server_round, server, result.failures, settings)

    def note_spent(self) -> None:
        """Record the privacy that a round has spent, before any node sees the new model."""
        spent = {path: x._spent() for path, x in _strategies(self._strategy)}
        if any(x is not None for x in spent.values()):
            self._run.write_note(self._spent_note, spent)

    def resume(self) -> tuple[int, Result, dict[str, int]] | None:
        """Put back what was saved. Returns the last round, with what `save` was given for it."""
        found = None
        if (snapshot := self._files.load()) is not None:
            with self._files.resuming(snapshot) as failures:
                self._check(snapshot)
                measured = keeper.decode(snapshot.state["history"], "result")
                arrays = keeper.decode(snapshot.state["model"], "result.arrays")
                result = Result(arrays, **{x: measured[x] for x in _SERIES}, failures=failures)
                self._keeper.restore(snapshot.state["strategy"])
                self._variables.write()
                found = len(snapshot.rounds), result, measured["tally"]
        spent = self._run.read_note(self._spent_note) or {}
        for path, strategy in _strategies(self._strategy):
            if spent.get(path) is not None:
                strategy._restore_spent(spent[path])
        return found

    def _own_settings(self) -> Settings:
        """The settings that rounds may change."""
        settings: Settings = {}
        for path, strategy in _strategies(self._strategy):
            settings |= {path: type(strategy).__name__} | strategy_settings(strategy, path)
        for name in ("train_config", "evaluate_config"):
            config = {k: x for k, x in self._arguments[name].items() if k != "server-round"}
            settings |= {f"{name}.keys()": sorted(config), **dict(flattened(config, name))}
        return settings

    def _check(self, snapshot: Snapshot) -> None:
        """Refuse the checkpoint of another run."""
        saved, done, asked = snapshot.settings, len(snapshot.rounds), self._settings["num_rounds"]
        found = {x.path: x for x in differences(saved, self._settings)}
        if done > asked:
            raise self._files.other_run_error(f"{done} rounds, and this one has only {asked}")
        if "first_shapes" in found:
            raise self._files.other_run_error("a model with other arrays than initial_arrays")
        if "earlier_calls" in found:
            raise self._files.other_run_error("another number of rounds in each earlier start()")
        has_other_weights = found.pop("first_weights", None)

        def is_harmless(difference: Difference) -> bool:
            # A notebook may run main again on the very objects that the last run has changed.
            adapted = saved["adapted"].get(difference.path, difference.saved)
            return (
                difference.argument in self._run.allowed
                or difference.counts_rounds(saved["num_rounds"], asked)
                or bool(_ALL_ROUNDS.fullmatch(difference.path))
                or is_same(adapted, difference.current)
            )

        if refused := [x for x in found.values() if not is_harmless(x)]:
            raise refusal(self._files.folder, refused, self._run.allowed, "pass")
        if has_other_weights:  # They are often random, so that is no reason to refuse.
            self._settings["first_weights"] = saved["first_weights"]
            logger.warning(
                "The run in %s began with other weights than initial_arrays has, and goes on from "
                "its own.",
                self._files.folder,
            )


def _strategies(
    strategy: Stateful, path: str = "strategy", outer: tuple[Stateful, ...] = ()
) -> Iterator[tuple[str, Stateful]]:
    """A strategy and those that it wraps, by path."""
    if not any(strategy is x for x in outer):
        yield path, strategy
        for name, inner in inner_strategies(strategy).items():
            yield from _strategies(inner, f"{path}.{name}", (*outer, strategy))


def _code(strategy: Stateful, evaluate_fn: Any) -> Iterator[tuple[str, Any]]:
    """The classes and functions that the rounds run at the server, by path."""
    for path, each in _strategies(strategy):
        yield f"{path}.class", type(each)
        for name, function in vars(each).items():
            if name.endswith(("_fn", "_rule")):
                yield f"{path}.{name}", function
    yield "evaluate_fn", evaluate_fn


def _others(run: RunFolder, strategy: Stateful, evaluate_fn: Any) -> Iterator[tuple[str, Any]]:
    """The settings that no round changes: the app's code, and those of the nodes."""
    for path, code in _code(strategy, evaluate_fn):
        yield from code_settings(code, path).items()
    yield from flattened(run.context.run_config, "run_config")
    for path, value in run.fleet.settings().items():
        name, dot, rest = path.partition(".")
        yield _FLEETS_NAMES.get(name, name) + dot + rest, value
