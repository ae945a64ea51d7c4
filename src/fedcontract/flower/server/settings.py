"""What tells one Flower run from another, so that neither resumes the other's checkpoint."""

from __future__ import annotations

import contextlib
import inspect
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import cloudpickle
import numpy as np

from fedcontract.fingerprints.functions import function_settings, plain
from fedcontract.fingerprints.settings import Difference, Settings, differences, digest, is_same
from fedcontract.flower.common.parameter import ndarray_to_bytes
from fedcontract.flower.common.typing import Config
from fedcontract.flower.server.strategy import FedAvg, Strategy
from fedcontract.types.dtypes import is_real_number

_WITHOUT_EFFECT = {"inplace", "min_available_clients", "initial_parameters"}
_LONGEST_TEXT = 24  # Longer text may be a key to a service, and is kept only as a digest.
_METHODS = ("fit", "evaluate")


class RunSettings:
    """The settings that a run starts with, and the configs that it sends."""

    def __init__(self, strategy: Strategy, num_rounds: int, others: Settings) -> None:
        self._strategy = strategy
        self._first = {"num_rounds": num_rounds, **others, **_strategy_settings(strategy)}
        for name in map(_function_name, _METHODS):
            self._first |= _function_settings(getattr(strategy, name, None), name)
        self._sent: Settings = {}

    def note(self, method: str, server_round: int, config: Config) -> None:
        """Remember the config of a round's `fit` or `evaluate`."""
        self._sent[f"{_function_name(method)}({server_round})"] = dict(flattened(config, ""))

    def saved(self) -> Settings:
        """The settings for a checkpoint, with any that the strategy has changed since the start."""
        return {**self._first, "sent": self._sent, "adapted": _strategy_settings(self._strategy)}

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


def flattened(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The plain data in a value, by path. Any other object is left out."""
    if isinstance(value, str) and len(value) > _LONGEST_TEXT:
        yield path, digest([value])
    elif value is None or isinstance(value, str | np.bool_) or is_real_number(value):
        yield path, plain(value)
    elif isinstance(value, Mapping):
        for name, member in value.items():
            yield from flattened(member, f"{path}.{name}")
    elif isinstance(value, list | tuple):
        yield path, [x for member in value for _, x in flattened(member, "")]
    elif isinstance(value, bytes):
        yield path, digest([value])
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield path, digest([ndarray_to_bytes(value)])


def _strategy_settings(strategy: Strategy) -> Settings:
    """The arguments of a strategy's constructors, with the current values of its attributes."""
    kinds = (kind for kind in type(strategy).__mro__ if "__init__" in vars(kind))
    names = [name for x in kinds for name in inspect.signature(vars(x)["__init__"]).parameters]
    values = strategy._arguments() | {x: vars(strategy)[x] for x in names if x in vars(strategy)}
    # An array may be random first weights, and a path names where results go.
    return {
        path: x
        for name, value in values.items()
        if name not in _WITHOUT_EFFECT and not name.endswith("_fn")
        for path, x in flattened(value, f"strategy.{name}")
        if not any(mark in str(x) for mark in ("sha256:", "/", "\\"))
    }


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
