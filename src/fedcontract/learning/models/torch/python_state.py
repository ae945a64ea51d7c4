"""What modules and functions keep in Python objects: finding changes to it, and undoing them."""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import sys
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

_ABSENT = object()
_DEPTH = 4  # From the nearest module.
_COLLECTIONS = (list, set, collections.deque)
# A recurrent layer renews these whenever it finds that its weights are other objects.
_DERIVED = ("_flat_weights", "_flat_weight_refs")


class Place(NamedTuple):
    """An attribute, an item or a variable, and what a message calls it."""

    name: str
    holder: Any
    key: Any

    def get(self) -> Any:
        return _contents(self.holder).get(self.key, _ABSENT)

    def set(self, value: Any) -> None:
        _fill(self.holder, _contents(self.holder) | {self.key: value})


class Snapshot:
    """The contents of the containers that can be reached from some named objects."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._saved: dict[int, tuple[str, Any, dict[Any, Any]]] = {}
        for name, root in roots.items():
            self._visit(name, root, _DEPTH)

    def changes(self) -> list[Place]:
        """The places that hold something else by now."""
        return [
            Place(name.format(key), holder, key)
            for name, holder, before in self._saved.values()
            for key in _changed_keys(before, _contents(holder))
            if key not in _DERIVED
        ]

    def restore(self) -> None:
        """Put back what each place held."""
        for _, holder, before in self._saved.values():
            if _changed_keys(before, _contents(holder)):
                _fill(holder, before)

    def _visit(self, name: str, value: Any, depth: int) -> None:
        if isinstance(value, nn.Module):
            self._save(f"{name}.{{}}", vars(value), _DEPTH)
            if not type(value).__module__.startswith("torch."):
                self._visit(name, type(value).forward, 1)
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


def _contents(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, types.CellType):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            return {0: holder.cell_contents}
        return {}
    return dict(holder) if isinstance(holder, dict) else dict(enumerate(holder))


def _fill(holder: Any, contents: Mapping[Any, Any]) -> None:
    if isinstance(holder, types.CellType):
        holder.cell_contents = contents.get(0)
    elif isinstance(holder, dict):
        for key in holder.keys() - contents.keys():
            del holder[key]
        for key, value in contents.items():
            holder[key] = value
    else:
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(contents.values())


def _changed_keys(before: Mapping[Any, Any], after: Mapping[Any, Any]) -> list[Any]:
    keys = {**before, **after}
    return [key for key in keys if not _is_same(before.get(key, _ABSENT), after.get(key, _ABSENT))]


def _is_same(before: Any, after: Any) -> bool:
    is_plain = type(before) is type(after) and isinstance(before, int | float | str)
    return before is after or (is_plain and before == after)
