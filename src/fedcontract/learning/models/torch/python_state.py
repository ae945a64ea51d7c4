"""What modules and functions keep in Python objects: finding changes to it, and undoing them."""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import itertools
import random
import sys
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from fedcontract.types import containers

_ABSENT = object()
_DEPTH = 4  # From the nearest module.
_SMALL = 1024
_TRACED = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_COLLECTIONS = (list, set, collections.deque)
# A recurrent layer renews these whenever it finds that its weights are other objects.
_DERIVED = ("_flat_weights", "_flat_weight_refs")


class Change(NamedTuple):
    """An attribute, an item or a variable that holds something new, and what a message calls it."""

    name: str
    holder: Any
    key: Any
    before: Any
    after: Any

    @property
    def is_draw(self) -> bool:
        return _is_generator(self.holder)

    @property
    def is_repetition(self) -> bool:
        """Whether the new value is like the old one. Any two traced values count as alike."""
        return _is_like(self.before, self.after)

    def make_again(self) -> None:
        contents = _contents(self.holder) | {self.key: self.after}
        _fill(self.holder, {key: x for key, x in contents.items() if x is not _ABSENT})


class Snapshot:
    """The contents of the containers that can be reached from some named objects."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._saved: dict[int, tuple[str, Any, dict[Any, Any]]] = {}
        generators = {"Python's random": random, "np.random": np.random.mtrand.get_bit_generator()}
        for name, root in (generators | dict(roots)).items():
            self._visit(name, root, _DEPTH)

    def changes(self) -> list[Change]:
        """What holds something else by now."""
        return [
            Change(name.format(key), holder, key, old, new)
            for name, holder, before in self._saved.values()
            for key, old, new in _differences(before, _contents(holder))
            if key not in _DERIVED
        ]

    def restore(self) -> None:
        """Put back what each place held."""
        for _, holder, before in self._saved.values():
            if _differences(before, _contents(holder)):
                _fill(holder, before)

    def _visit(self, name: str, value: Any, depth: int) -> None:
        if isinstance(value, nn.Module):
            self._save(f"{name}.{{}}", vars(value), _DEPTH)
            if not type(value).__module__.startswith("torch."):
                self._visit(name, type(value).forward, 1)
        elif _is_generator(value) or _is_small_array(value) or isinstance(value, itertools.count):
            self._save(name, value, 0)
        elif not depth or isinstance(value, torch.Tensor | type | types.ModuleType):
            return
        elif isinstance(value, (dict, *_COLLECTIONS)):
            owner, _, last = name.rpartition(".")
            is_registry = last in ("_modules", "_buffers", "_parameters")
            self._save(f"{owner}.{{}}" if is_registry else f"{name}[{{!r}}]", value, depth - 1)
        elif isinstance(value, tuple | functools.partial | types.MethodType):
            for member in _members(value):
                self._visit(name, member, depth - 1)
        elif isinstance(value, types.FunctionType):
            for variable, cell in zip(
                value.__code__.co_freevars, value.__closure__ or (), strict=True
            ):
                self._save(variable, cell, depth - 1)
            if _sets_globals(value.__code__):
                self._save("{}", value.__globals__, 0)
        elif _is_record(value):
            self._save(f"{name}.{{}}", vars(value), depth - 1)

    def _save(self, name: str, holder: Any, depth: int) -> None:
        if id(holder) in self._saved:
            return
        contents = _contents(holder)
        self._saved[id(holder)] = name, holder, contents
        for key, member in contents.items() if depth else ():
            if not isinstance(member, int | float | str | None):
                label = name.format(key).replace("{", "").replace("}", "")
                self._visit(label, member, depth)


def _members(value: Any) -> list[Any]:
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    return [value.__self__, value.__func__] if isinstance(value, types.MethodType) else list(value)


def _is_record(value: Any) -> bool:
    """Whether an object's attributes are the model's business, which a logger's are not."""
    is_standard = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    is_own = not is_standard or isinstance(value, types.SimpleNamespace)
    return is_own and isinstance(getattr(value, "__dict__", None), dict)


@functools.lru_cache(maxsize=256)
def _sets_globals(code: types.CodeType) -> bool:
    return any(step.opname == "STORE_GLOBAL" for step in dis.get_instructions(code))


def _is_generator(value: Any) -> bool:
    kinds = random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator
    return value is random or isinstance(value, kinds)


def _is_small_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.size <= _SMALL


def _contents(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, dict):
        return dict(holder)
    if isinstance(holder, _COLLECTIONS):
        return dict(enumerate(holder))
    if isinstance(holder, types.CellType):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            return {0: holder.cell_contents}
        return {}
    return {0: _fingerprint(holder)}


def _fingerprint(holder: Any) -> str:
    """The state of an object that can be compared, but is not put back."""
    if holder is random or isinstance(holder, random.Random):
        return str(hash(holder.getstate()))
    if _is_generator(holder):
        bits = getattr(holder, "_bit_generator", holder)
        return repr([np.asarray(x).tolist() for x in containers.flatten(bits.state)])
    return repr(holder.tolist() if isinstance(holder, np.ndarray) else holder)


def _fill(holder: Any, contents: Mapping[Any, Any]) -> None:
    if isinstance(holder, types.CellType):
        holder.cell_contents = contents.get(0)
    elif isinstance(holder, dict):
        for key in holder.keys() - contents.keys():
            del holder[key]
        for key, value in contents.items():
            holder[key] = value
    elif isinstance(holder, _COLLECTIONS):
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(contents.values())


def _differences(before: Mapping[Any, Any], after: Mapping[Any, Any]) -> list[tuple[Any, Any, Any]]:
    found = [
        (key, before.get(key, _ABSENT), after.get(key, _ABSENT)) for key in {**before, **after}
    ]
    return [(key, old, new) for key, old, new in found if not _is_same(old, new)]


def _is_same(old: Any, new: Any) -> bool:
    is_plain = type(old) is type(new) and isinstance(old, int | float | str | np.generic)
    return old is new or (is_plain and bool(old == new))


def _is_like(old: Any, new: Any, depth: int = _DEPTH) -> bool:
    if _is_same(old, new) or (isinstance(old, _TRACED) and isinstance(new, _TRACED)):
        return True
    if type(old) is not type(new) or not depth:
        return False
    if isinstance(old, (dict, tuple, *_COLLECTIONS)):
        both = [dict(x if isinstance(x, dict) else enumerate(x)) for x in (old, new)]
    elif _is_record(old):
        both = [vars(old), vars(new)]
    else:
        return isinstance(old, torch.device | torch.dtype) and bool(old == new)
    return all(_is_like(x, y, depth - 1) for _, x, y in _differences(*both))
