"""Where an object keeps its state, as far as that can be told from outside."""

from __future__ import annotations

import abc
import functools
import hashlib
import inspect
import io
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple

import numpy as np

from fedcontract.fingerprints.functions import is_users_code
from fedcontract.flower.app import Context
from fedcontract.flower.checkpoints.stateful import Stateful
from fedcontract.types.pytorch import is_torch


class Accessors(NamedTuple):
    """The functions with which an object gives and takes its state."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


def accessors_of(value: Any) -> Accessors | None:
    """The accessors of a generator of random numbers, or of anything with a `state_dict`."""
    torch_generator = getattr(sys.modules.get("torch"), "Generator", ())
    if value is np.random or isinstance(value, (np.random.RandomState, torch_generator)):
        return Accessors(value.get_state, value.set_state)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return Accessors(lambda: bits.state, functools.partial(setattr, bits, "state"))
    if type(value) is random.Random:
        return Accessors(value.getstate, value.setstate)
    if all(hasattr(type(value), name) for name in ("state_dict", "load_state_dict")):
        return Accessors(value.state_dict, value.load_state_dict)
    return None


def attributes_of(value: Any) -> dict[str, Any] | None:
    """The attributes to save of a strategy or of an object of the user's own class."""
    kind = type(value)
    if not isinstance(value, Stateful):
        return _attributes(value) if _is_plain(kind) and not accessors_of(value) else None
    if "state_dict" in vars(kind) and not _is_ours(kind):  # Its author has said what its state is.
        return inner_strategies(value)
    return {
        name: member
        for name, member in _attributes(value).items()
        if name != "_given" and not _is_our_machinery(member)
    }


def inner_strategies(strategy: Stateful) -> dict[str, Stateful]:
    """The strategies that one wraps, by the name of their attribute."""
    return {name: x for name, x in _attributes(strategy).items() if isinstance(x, Stateful)}


def mark_of(value: Any) -> object:
    """What differs after an object has changed, though its state cannot be saved.

    An object that cannot be pickled is taken for a resource, such as a file or a connection.
    """
    if isinstance(value, Iterator) and not hasattr(value, "fileno"):
        return object()  # There is no telling how far it has run.
    is_code = inspect.isroutine(value) or isinstance(value, type | functools.partial)
    if not is_code and not is_torch(value, "DataLoader", "Dataset"):
        try:
            _Pickler(sink := _Hash(), pickle.HIGHEST_PROTOCOL).dump(value)
        except Exception:  # An object of the user's may raise anything.
            return value
        return sink.state.digest()
    return value


def _is_plain(kind: type) -> bool:
    bases = [x for x in kind.__mro__ if x not in (object, abc.ABC, Generic)]
    return kind in (types.SimpleNamespace, Context) or (
        all(map(is_users_code, bases)) and bool(bases)
    )


def _attributes(value: Any) -> dict[str, Any]:
    members = (x for kind in type(value).__mro__ for x in vars(kind).values())
    slots = [x.__name__ for x in members if inspect.ismemberdescriptor(x)]
    filled = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return {k: x for k, x in filled.items() if k[:2] != "__"} | getattr(value, "__dict__", {})


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("fedcontract.")


def _is_our_machinery(value: Any) -> bool:
    """Whether a value is a grid, or a part of a built-in strategy, whose `state_dict` covers it."""
    is_data = not {"app", "result", "tensors"}.isdisjoint(type(value).__module__.split("."))
    return _is_ours(type(value)) and not is_data and not isinstance(value, Stateful)


class _Hash(io.RawIOBase):
    def __init__(self) -> None:
        self.state = hashlib.sha256()

    def write(self, data: Any) -> int:
        self.state.update(view := pickle.PickleBuffer(data).raw())
        return view.nbytes


class _Pickler(pickle.Pickler):
    """Its output is only hashed, so a name will do for a local function or class."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.FunctionType | type) and "<" in value.__qualname__:
            return _named, (value.__qualname__,)
        return NotImplemented


def _named(name: str) -> None:
    """Stands for a function or a class in a pickle that is never loaded."""
