"""Saves what rounds do to a program's objects, and does the same to those of its next run.

Nothing is pickled. The next run builds its own objects, and they are given the saved contents.
A value is written as JSON: a number or text as it is, a leaf as `LeafWriter` has it, or one of

    ["kept"]                                       as the next run has it
    ["same as", path]                              the very object that was written there
    ["member", name]                               of the enum that the next run has there
    ["leaf", in_place, leaf]
    ["sequence", in_place, kind, maxlen, items]
    ["mapping", in_place, kind, factory, members]
    ["object", members or null, state or null]     always in place

`members` is a list of [key, value], and then a list of the names that rounds have removed.
`in_place` says that rounds changed the object that was there, so others may refer to it.
"""

from __future__ import annotations

import collections
import enum
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedcontract.flower.blobs import Blob
from fedcontract.flower.checkpoints.data import MAPPINGS, SEQUENCES, is_container
from fedcontract.flower.checkpoints.leaves import LeafWriter, filled, is_leaf, read_leaf
from fedcontract.flower.checkpoints.objects import accessors_of, attributes_of, mark_of
from fedcontract.flower.wire.envelopes import Envelope
from fedcontract.simulation.storage import CheckpointError

_IMMUTABLE = (type(None), bool, int, float, str, bytes, np.generic, Path, enum.Enum)
_FACTORIES: dict[str, Any] = {x.__name__: x for x in (int, float, list, set, dict)}
_ABSENT: Any = object()


class _First(NamedTuple):
    """What was at a path before any round: a value, its names, and its mark if it is unsavable."""

    value: Any = _ABSENT
    names: Sequence[str] = ()
    mark: object = _ABSENT


class Keeper:
    """Watches the `roots`, by name, from the moment at which it is made.

    What no round changes is left as the next run has it, if it is a setting, such as a number under
    a name, or if it cannot be saved. If a round changes what cannot be saved, `saved` raises.
    """

    def __init__(self, roots: dict[str, Any]) -> None:
        self._roots = roots
        self._firsts: dict[str, _First] = {}
        self._note(roots, "", set())

    def saved(self) -> Envelope:
        """The contents of the roots."""
        return _Writer(self._firsts).envelope(self._roots, "")

    def restore(self, envelope: Envelope) -> None:
        """Give the roots the contents that an earlier run has saved."""
        _Reader(self._firsts, envelope.tensors).read(json.loads(envelope.fields), self._roots, "")

    def _note(self, value: Any, path: str, seen: set[int]) -> None:
        self._firsts[path] = _First(value)
        if isinstance(value, _IMMUTABLE) or id(value) in seen:
            return
        seen.add(id(value))
        if (members := _members_of(value)) is not None:
            self._firsts[path] = _First(value, [key for key in members if isinstance(key, str)])
            for key, member in members.items():
                if isinstance(key, str) or not isinstance(member, _IMMUTABLE):
                    self._note(member, _below(path, key), seen)
        elif not accessors_of(value) and not is_leaf(value):
            self._firsts[path] = _First(value, mark=mark_of(value))


def encode(value: Any, path: str) -> Envelope:
    """Plain data, records and arrays, in any containers."""
    return _Writer({}).envelope(value, path)


def decode(envelope: Envelope, path: str) -> Any:
    """The value that `encode` was given."""
    return _Reader({}, envelope.tensors).read(json.loads(envelope.fields), _ABSENT, path)


class _Writer:
    def __init__(self, firsts: Mapping[str, _First]) -> None:
        self._firsts, self._leaves = firsts, LeafWriter()
        # The value is held with its path, so that no other object gets its id.
        self._written: dict[int, tuple[str, Any]] = {}

    def envelope(self, value: Any, path: str) -> Envelope:
        return Envelope(self._leaves.blobs, json.dumps(self._write(value, path)).encode(), ())

    def _write(self, value: Any, path: str) -> Any:
        first = self._firsts.get(path, _First())
        is_alike, in_place = type(value) is type(first.value), value is first.value
        if isinstance(value, _IMMUTABLE):
            if is_alike and value == first.value:
                return ["kept"]
            if isinstance(value, enum.Enum):
                return ["member", value.name] if is_alike else _unsaved(value, first, path)
            return self._leaves.write(value) if is_leaf(value) else value
        if id(value) in self._written:
            return ["same as", self._written[id(value)][0]]
        if not isinstance(value, tuple):
            self._written[id(value)] = path, value
        if is_leaf(value):
            return ["leaf", in_place, self._leaves.write(value)]
        kind = type(value).__name__
        if SEQUENCES.get(kind) is type(value):
            items = [self._write(x, _below(path, at)) for at, x in enumerate(value)]
            return ["sequence", in_place, kind, getattr(value, "maxlen", None), items]
        if MAPPINGS.get(kind) is type(value):
            factory = getattr(value, "default_factory", None)
            if is_alike or factory is None or factory in _FACTORIES.values():
                members = self._members(value, first, path)
                return ["mapping", in_place, kind, getattr(factory, "__name__", None), members]
        attributes, accessors = attributes_of(value), accessors_of(value)
        if is_alike and (accessors or attributes is not None):
            return [
                "object",
                None if attributes is None else self._members(attributes, first, path),
                accessors and self._write(accessors.get(), f"{path}.state_dict()"),
            ]
        return _unsaved(value, first, path)

    def _members(self, members: Mapping[Any, Any], first: _First, path: str) -> list[Any]:
        entries = [
            [self._write(key, f"{path}.keys()"), self._write(member, _below(path, key))]
            for key, member in members.items()
        ]
        return [entries, [name for name in first.names if name not in members]]


def _unsaved(value: Any, first: _First, path: str) -> list[str]:
    mark = mark_of(value)
    if mark is first.mark or (isinstance(mark, bytes) and mark == first.mark):
        return ["kept"]
    way_out = "Keep plain data, records or arrays there"
    if path.startswith("strategy.") and ".state_dict()" not in path:
        way_out += ", or define state_dict() and load_state_dict() in the strategy's class"
    raise CheckpointError(
        f"A run could not be resumed rightly, because a checkpoint cannot hold {path}, a "
        f"{type(value).__name__} that is new or has changed. {way_out}."
    )


class _Reader:
    """In each method, `own` is what this run has at the path."""

    def __init__(self, firsts: dict[str, _First], blobs: Sequence[Blob]) -> None:
        self._firsts, self._blobs = firsts, blobs
        self._read_at: dict[str, Any] = {}

    def read(self, written: Any, own: Any, path: str) -> Any:
        if written != ["kept"] and isinstance(self._firsts.get(path, _First()).value, _IMMUTABLE):
            del self._firsts[path]  # From now on it is saved, whatever it becomes.
        value = self._read_at[path] = self._value(written, own, path)
        return value

    def _value(self, written: Any, own: Any, path: str) -> Any:
        match written:
            case ["kept"]:
                return own
            case ["same as", other]:
                return self._read_at[other]
            case ["member", name]:
                return type(own)[name]
            case ["leaf", in_place, leaf]:
                return filled(own if in_place else None, read_leaf(leaf, self._blobs))
            case ["sequence", in_place, kind, limit, items]:
                return self._sequence(in_place, SEQUENCES[kind], limit, items, own, path)
            case ["mapping", in_place, kind, factory, members]:
                return self._mapping(in_place, MAPPINGS[kind], factory, members, own, path)
            case ["object", members, state]:
                return self._object(members, state, own, path)
        return read_leaf(written, self._blobs) if isinstance(written, list) else written

    def _sequence(
        self, in_place: bool, kind: Any, limit: int | None, items: list[Any], own: Any, path: str
    ) -> Any:
        before = dict(enumerate(own)) if type(own) is kind else {}
        read = [self.read(x, before.get(at), _below(path, at)) for at, x in enumerate(items)]
        if kind is tuple or not in_place or type(own) is not kind:
            return kind(read) if limit is None else kind(read, limit)
        own.clear()
        (own.update if kind is set else own.extend)(read)
        return own

    def _mapping(
        self, in_place: bool, kind: Any, factory: str, members: Any, own: Any, path: str
    ) -> Any:
        before = own if type(own) is kind else kind()
        value = self._read_at[path] = before if in_place else kind()  # A member may refer to it.
        if kind is collections.defaultdict:
            value.default_factory = _FACTORIES.get(factory, before.default_factory)
        entries = self._entries(members, before, path)
        value.clear()
        value.update(entries)
        return value

    def _object(self, members: Any, state: Any, own: Any, path: str) -> Any:
        self._read_at[path] = own  # A member may refer to it.
        if members is not None and (before := attributes_of(own)) is not None:
            entries = self._entries(members, before, path)
            for name in before.keys() - entries.keys():
                object.__delattr__(own, name)
            for name, member in entries.items():
                object.__setattr__(own, name, member)  # Its class may be frozen.
        if state is not None and (accessors := accessors_of(own)):
            accessors.set(self.read(state, _ABSENT, f"{path}.state_dict()"))
        return own

    def _entries(self, members: Any, own: Mapping[Any, Any], path: str) -> dict[Any, Any]:
        (written, removed), entries = members, {}
        for written_key, member in written:
            key = self.read(written_key, _ABSENT, f"{path}.keys()")
            entries[key] = self.read(member, own.get(key, _ABSENT), _below(path, key))
        for key, member in own.items():
            if isinstance(key, str) and key not in removed:
                entries.setdefault(key, member)  # It is a setting that this run adds.
        return {key: member for key, member in entries.items() if member is not _ABSENT}


def _members_of(value: Any) -> Mapping[Any, Any] | None:
    if not is_container(value):
        return attributes_of(value)
    return dict(value.items() if isinstance(value, Mapping) else enumerate(value))


def _below(path: str, key: Any) -> str:
    return f"{path}.{key}".removeprefix(".") if isinstance(key, str) else f"{path}[{key!r}]"
