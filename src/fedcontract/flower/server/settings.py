"""What tells one classic run from another, so that neither resumes the other's checkpoint."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import cloudpickle

from fedcontract.fingerprints.functions import function_settings
from fedcontract.fingerprints.settings import Difference, Settings, differences, digest, is_same
from fedcontract.flower.checkpoints.settings import flattened, strategy_settings
from fedcontract.flower.common.typing import Config
from fedcontract.flower.server.strategy import FedAvg, Strategy

_METHODS = ("fit", "evaluate")


class RunSettings:
    """The settings that a run starts with, and the configs that it sends."""

    def __init__(self, strategy: Strategy, num_rounds: int, others: Settings) -> None:
        self._strategy = strategy
        self._first = {"num_rounds": num_rounds, **others, **strategy_settings(strategy)}
        for name in map(_function_name, _METHODS):
            self._first |= _function_settings(getattr(strategy, name, None), name)
        self._sent: Settings = {}

    def note(self, method: str, server_round: int, config: Config) -> None:
        """Remember the config of a round's `fit` or `evaluate`."""
        self._sent[f"{_function_name(method)}({server_round})"] = dict(flattened(config, ""))

    def saved(self) -> Settings:
        """The settings for a checkpoint, with any that the strategy has changed since the start."""
        return {**self._first, "sent": self._sent, "adapted": strategy_settings(self._strategy)}

    def resume(self, saved: Mapping[str, Any]) -> list[Difference]:
        """Load the settings that `saved` gave, and return how this run differs from them."""
        rounds = saved.get("num_rounds"), self._first["num_rounds"]
        adapted, sent = saved.get("adapted", {}), saved.get("sent", {})
        changed = differences(saved, self._first)
        found = [x for x in changed if not x.counts_rounds(*rounds)]
        found = [x for x in found if not is_same(adapted.get(x.path, x.saved), x.current)]
        for method in _METHODS:
            name = _function_name(method)
            own = {path: config for path, config in sent.items() if path.startswith(name)}
            edits = {x.path for x in found if x.argument == name}
            if any(x.argument == name and x.counts_rounds(*rounds) for x in changed):
                edits.discard(f"{name}.captured")  # A schedule may stretch over all the rounds.
            # The same function is not called again, since it may read a clock or have effects.
            other = list(self._replayed(method, own)) if edits else []
            other = [x for x in other if not x.counts_rounds(*rounds)]
            found = [x for x in found if x.argument != name] + other
            self._sent |= {} if other else own
        return found

    def _replayed(self, method: str, sent: Settings) -> Iterator[Difference]:
        """Call the config function for each past round, and yield what differs from `sent`.

        An entry that differs between two such calls, like a time, is not compared.
        """
        name, configure = _function_name(method), f"configure_{method}"
        function = getattr(self._strategy, name, None)
        is_whole = getattr(type(self._strategy), configure) is getattr(FedAvg, configure)
        copies = _copy(function), _copy(function)
        for path, before in sent.items():
            number = int(path.removeprefix(name).strip("()"))
            now, again = (dict(flattened(x(number) if x else {}, "")) for x in copies)
            for key in (before | now) if is_whole else now:
                old, new = before.get(key), now.get(key)
                if is_same(new, again.get(key)) and not is_same(old, new):
                    yield Difference(f"{name}[round {number}]{key}", old, new)


def _function_name(method: str) -> str:
    return f"on_{method}_config_fn"


def _function_settings(function: Any, name: str) -> Settings:
    return function_settings(function, name) | {f"{name}.captured": digest([_pickled(function)])}


def _pickled(function: Any) -> bytes:
    with contextlib.suppress(Exception):  # It may hold a lock or an open file.
        return bytes(cloudpickle.dumps(function))
    return b""


def _copy(function: Any) -> Any:
    """A copy of a function, so that calls leave its captured state alone, if it can be pickled."""
    return pickle.loads(pickled) if (pickled := _pickled(function)) else function
