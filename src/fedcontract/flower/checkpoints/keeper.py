"""Saves what rounds do to a program's objects, and does the same to those of its next run.

Nothing is pickled. The next run builds its own objects, and they are given the saved contents.
"""

from __future__ import annotations

import collections
import enum
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedcontract.flower.app.records import RECORD_KINDS, RecordDict, State
from fedcontract.flower.checkpoints.leaves import LeafWriter, filled, is_leaf, read_leaf
from fedcontract.flower.checkpoints.objects import accessors_of, attributes_of, mark_of
from fedcontract.flower.wire.envelopes import Envelope
from fedcontract.simulation.storage import CheckpointError

_JSON = (type(None), bool, int, float, str)
_IMMUTABLE = (*_JSON, bytes, np.generic, Path, enum.Enum)
_DICTS = (dict, collections.OrderedDict, collections.Counter, collections.defaultdict)
_MAPPINGS: dict[str, Any] = {x.__name__: x for x in (*_DICTS, RecordDict, State)} | {**RECORD_KINDS}
_SEQUENCES: dict[str, Any] = {x.__name__: x for x in (list, tuple, set, collections.deque)}
_FACTORIES: dict[str, Any] = {x.__name__: x for x in (int, float, list, set, dict)}
_DEEPEST = 20
_ABSENT: Any = object()


class Keeper:
    """Watches the `roots`, by name, from the moment at which it is made.

    What no round changes is left as the next run has it, if it is a setting, such as a number under
    a name, or if it cannot be saved. If a round changes what cannot be saved, `saved` raises.
    """

    def __init__(self, roots: dict[str, Any]) -> None:
        self.roots = roots
        # By path: each value at the start, the names in it, and its mark if it cannot be saved.
        self.first: dict[str, Any] = {}
        self.names: dict[str, list[str]] = {}
        self.marks: dict[str, object] = {}
        self._note(roots, "", set())

    def saved(self) -> Envelope:
        """The contents of the roots."""
        return _Writer(self).envelope(self.roots)

    def restore(self, envelope: Envelope) -> None:
        """Give the roots the contents that an earlier run has saved."""
        _Reader(self, envelope).value(self.roots)

    def _note(self, value: Any, path: str, seen: set[int]) -> None:
        self.first[path] = value
        if isinstance(value, _IMMUTABLE) or id(value) in seen:
            return
        seen.add(id(value))
        if (members := _members_of(value)) is None:
            if not accessors_of(value) and not is_leaf(value):
                self.marks[path] = mark_of(value)
            return
        self.names[path] = [key for key in members if isinstance(key, str)]
        for key, member in members.items():
            if isinstance(key, str) or not isinstance(member, _IMMUTABLE):
                self._note(member, _below(path, key), seen)


def is_container(value: Any) -> bool:
    """Whether a value is a record, or one of Python's own collections."""
    name = type(value).__name__
    return _MAPPINGS.get(name, _SEQUENCES.get(name)) is type(value)


def is_data(value: Any, *, with_arrays: bool = True, depth: int = 0) -> bool:
    """Whether `encode` takes a value."""
    if not is_container(value):
        return isinstance(value, (*_JSON, np.generic)) or (with_arrays and is_leaf(value))
    members = (*value, *value.values()) if isinstance(value, Mapping) else value
    return depth < _DEEPEST and all(
        is_data(member, with_arrays=with_arrays, depth=depth + 1) for member in members
    )


def encode(value: Any, path: str) -> Envelope:
    """Plain data, records and arrays, in any containers."""
    return _Writer(Keeper({})).envelope(value, path)


def decode(envelope: Envelope, path: str) -> Any:
    """The value that `encode` was given."""
    return _Reader(Keeper({}), envelope).value(_ABSENT, path)


class _Writer:
    def __init__(self, keeper: Keeper) -> None:
        self._keeper, self._leaves = keeper, LeafWriter()
        # The value is held with its path, so that no other object gets its id.
        self._written: dict[int, tuple[str, Any]] = {}

    def envelope(self, value: Any, path: str = "") -> Envelope:
        return Envelope(self._leaves.blobs, json.dumps(self._write(value, path)).encode(), ())

    def _write(self, value: Any, path: str) -> Any:
        first = self._keeper.first.get(path, _ABSENT)
        is_alike = type(value) is type(first)
        if isinstance(value, _IMMUTABLE):
            if is_alike and value == first:
                return ["kept"]
            if isinstance(value, enum.Enum):
                return ["member", value.name] if is_alike else self._unsaved(value, path)
            return self._leaves.write(value) if is_leaf(value) else value
        if id(value) in self._written:
            return ["same as", self._written[id(value)][0]]
        if not isinstance(value, tuple):
            self._written[id(value)] = path, value
        if is_leaf(value):
            return ["leaf", value is first, self._leaves.write(value)]
        kind, members = type(value).__name__, _members_of(value)
        if _SEQUENCES.get(kind) is type(value):
            items = [self._write(x, _below(path, at)) for at, x in enumerate(value)]
            return ["sequence", value is first, kind, getattr(value, "maxlen", None), items]
        if _MAPPINGS.get(kind) is type(value):
            factory = getattr(value, "default_factory", None)
            if is_alike or factory is None or factory in _FACTORIES.values():
                name = getattr(factory, "__name__", None)
                return ["mapping", value is first, kind, name, self._members(value, path)]
        accessors = accessors_of(value)
        if is_alike and (accessors or members is not None):
            attributes = None if members is None else self._members(members, path)
            state = accessors and self._write(accessors.get(), f"{path}.state_dict()")
            return ["object", attributes, state]
        return self._unsaved(value, path)

    def _members(self, members: Mapping[Any, Any], path: str) -> list[Any]:
        entries = [
            [self._write(key, f"{path}.keys()"), self._write(member, _below(path, key))]
            for key, member in members.items()
        ]
        return [entries, [x for x in self._keeper.names.get(path, ()) if x not in members]]

    def _unsaved(self, value: Any, path: str) -> list[str]:
        mark, before = mark_of(value), self._keeper.marks.get(path, _ABSENT)
        if mark is before or (isinstance(mark, bytes) and mark == before):
            return ["kept"]
        way_out = "Keep plain data, records or arrays there"
        if path.startswith("strategy.") and ".state_dict()" not in path:
            way_out += ", or define state_dict() and load_state_dict() in the strategy's class"
        raise CheckpointError(
            f"A run could not be resumed rightly, because a checkpoint cannot hold {path}, a "
            f"{type(value).__name__} that is new or has changed. {way_out}."
        )


class _Reader:
    def __init__(self, keeper: Keeper, envelope: Envelope) -> None:
        self._keeper, self._envelope = keeper, envelope
        self._read_at: dict[str, Any] = {}

    def value(self, own: Any, path: str = "") -> Any:
        return self._read(json.loads(self._envelope.fields), own, path)

    def _read(self, written: Any, own: Any, path: str) -> Any:
        """The saved value. It is `own`, this run's, if the saving run had changed its own too."""
        if written != ["kept"] and isinstance(self._keeper.first.get(path), _IMMUTABLE):
            self._keeper.first.pop(path, None)  # From now on it is saved, whatever it becomes.
        value: Any
        match written:
            case ["kept"]:
                value = own
            case ["same as", other]:
                value = self._read_at[other]
            case ["member", name]:
                value = type(own)[name]
            case ["leaf", is_same, leaf]:
                value = read_leaf(leaf, self._envelope.tensors)
                value = filled(own, value) if is_same else value
            case ["sequence", is_same, kind, limit, items]:
                value = self._sequence(is_same, _SEQUENCES[kind], limit, items, own, path)
            case ["mapping", is_same, kind, factory, members]:
                is_alike = type(own) is _MAPPINGS[kind]
                value = self._read_at[path] = own if is_same and is_alike else _MAPPINGS[kind]()
                if isinstance(value, collections.defaultdict):
                    value.default_factory = _FACTORIES.get(factory) or (
                        own.default_factory if is_alike else None
                    )
                entries = self._entries(members, own if is_alike else {}, path)
                value.clear()
                value.update(entries)
            case ["object", attributes, state]:
                value = self._read_at[path] = own
                if own is not _ABSENT:
                    self._object(attributes, state, own, path)
            case list():
                value = read_leaf(written, self._envelope.tensors)
            case _:
                value = written
        self._read_at[path] = value
        return value

    def _sequence(
        self, is_same: bool, kind: Any, limit: int | None, items: list[Any], own: Any, path: str
    ) -> Any:
        before = dict(enumerate(own)) if type(own) is kind else {}
        read = [self._read(x, before.get(at), _below(path, at)) for at, x in enumerate(items)]
        if kind is tuple or not is_same or type(own) is not kind:
            return kind(read) if limit is None else kind(read, limit)
        own.clear()
        (own.update if kind is set else own.extend)(read)
        return own

    def _object(self, attributes: Any, state: Any, own: Any, path: str) -> None:
        if attributes is not None and (before := attributes_of(own)) is not None:
            entries = self._entries(attributes, before, path)
            for name in before.keys() - entries.keys():
                object.__delattr__(own, name)
            for name, member in entries.items():
                object.__setattr__(own, name, member)  # Its class may be frozen.
        if state is not None and (accessors := accessors_of(own)):
            accessors.set(self._read(state, _ABSENT, f"{path}.state_dict()"))

    def _entries(self, members: Any, own: Mapping[Any, Any], path: str) -> dict[Any, Any]:
        (written, removed), entries = members, {}
        for written_key, member in written:
            key = self._read(written_key, _ABSENT, f"{path}.keys()")
            entries[key] = self._read(member, own.get(key, _ABSENT), _below(path, key))
        # A name that the saving run never had is a setting that this run adds.
        added = {k: x for k, x in own.items() if isinstance(k, str) and k not in removed}
        return {k: x for k, x in (entries | added | entries).items() if x is not _ABSENT}


def _members_of(value: Any) -> Mapping[Any, Any] | None:
    if not is_container(value):
        return attributes_of(value)
    return dict(value.items() if isinstance(value, Mapping) else enumerate(value))


def _below(path: str, key: Any) -> str:
    return f"{path}.{key}".removeprefix(".") if isinstance(key, str) else f"{path}[{key!r}]"
