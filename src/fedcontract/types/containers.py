"""Taking Python containers apart and putting them together again."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import attrs
import numpy as np

from fedcontract.types.source import type_error

Field = tuple[str | None, Any]


class Struct(tuple[Any, ...]):
    """A tuple whose members can also be read by name, as `s.name` or `s["name"]`.

    It holds a struct with named fields that has no Python container of its own.

    >>> point = Struct([("x", 1), ("y", 2)])
    >>> point.x, point["y"], point[0]
    (1, 2, 1)
    """

    __slots__ = ()
    _names: ClassVar[tuple[str | None, ...]] = ()
    _positions: ClassVar[Mapping[str | None, int]] = {}

    def __new__(cls, elements: Iterable[Field]) -> Struct:
        fields = list(elements)
        subclass = _struct_class(tuple(name for name, _ in fields))
        return tuple.__new__(subclass, (member for _, member in fields))

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return super().__getitem__(key)
        if key not in self._positions:
            raise KeyError(f"{key!r} is not among the fields {self._names}")
        return super().__getitem__(self._positions[key])

    def __reduce__(self) -> tuple[Any, ...]:
        return Struct, (to_elements(self),)

    def __repr__(self) -> str:
        return f"Struct({to_elements(self)!r})"


@functools.lru_cache(maxsize=1024)
def _struct_class(names: tuple[str | None, ...]) -> type[Struct]:
    # One class for each set of names makes a Struct a named tuple to `tf.nest` and its like.
    namespace: dict[str, Any] = {
        name: property(operator.itemgetter(index))
        for index, name in enumerate(names)
        if name is not None and not name.startswith("_")
    }
    positions = {name: index for index, name in reversed(list(enumerate(names)))}
    namespace |= {"__slots__": (), "_names": names, "_positions": positions}
    if None not in names:
        namespace["_fields"] = names
        namespace["__new__"] = lambda cls, *members: tuple.__new__(cls, members)
    return type("Struct", (Struct,), namespace)


def fields_of(value: object) -> list[Field] | None:
    """The names and members of a container, or None for anything else."""
    if getattr(type(value), "_is_opaque", False) is True or type(value) is np.ndarray:
        return None
    if isinstance(value, Struct):
        return list(zip(value._names, value, strict=True))
    if isinstance(value, tuple | list):
        names = getattr(value, "_fields", None) or [None] * len(value)
        return list(zip(names, value, strict=True))
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str):
                raise type_error(f"The keys of a struct must be strings, but one is {key!r}.")
        return list(value.items())
    if isinstance(value, type):
        return None
    record = type(value)
    if attrs.has(record):
        return [(field.name, getattr(value, field.name)) for field in attrs.fields(record)]
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return None


def container_of(value: object) -> type | None:
    """The class that `build` needs to make another container like this one."""
    return None if isinstance(value, Struct) else type(value)


def build(container: type | None, names: Sequence[str | None], members: Iterable[Any]) -> Any:
    """A container of the given class that holds the members."""
    fields = list(zip(names, members, strict=True))
    values = [member for _, member in fields]
    if container is None:
        return Struct(fields) if any(names) else tuple(values)
    if issubclass(container, Mapping):
        mapping: Any = container() if issubclass(container, dict) else {}
        mapping.update(fields)
        return mapping
    if issubclass(container, tuple | list):
        return container(*values) if hasattr(container, "_fields") else container(values)
    # Converters and validators were written for the user's values, and ran on those already.
    record: Any = object.__new__(container)
    for name, member in fields:
        object.__setattr__(record, str(name), member)
    return record


def with_members(like: object, members: Iterable[Any]) -> Any:
    """A container with the class and the field names of `like`, which holds other members."""
    return build(container_of(like), [name for name, _ in to_elements(like)], members)


def to_elements(struct: object) -> list[Field]:
    """The `(name, member)` pairs of a container. An unnamed member's name is None."""
    fields = fields_of(struct)
    if fields is None:
        raise type_error(f"Expected a struct but got {type(struct).__name__}.")
    return fields


def flatten(structure: object) -> list[Any]:
    """The leaves of nested containers, in order."""
    fields = fields_of(structure)
    if fields is None:
        return [structure]
    return [leaf for _, member in fields for leaf in flatten(member)]


def members_by_name(fields: Sequence[Field], names: Sequence[str | None]) -> list[Any] | None:
    """Members in the order of `names`, or None if they do not fit.

    Named members bind by name, and unnamed ones by position.
    """
    given = [name for name, _ in fields]
    if len(given) != len(names):
        return None
    if all(name is None or name == wanted for name, wanted in zip(given, names, strict=True)):
        return [member for _, member in fields]
    if None in given or set(given) != set(names):
        return None
    members = dict(fields)
    return [members[name] for name in names]


def map_structure(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Apply a function to the leaves of containers that have the same structure."""
    fields = fields_of(first)
    if fields is None:
        return function(first, *others)
    names = [name for name, _ in fields]
    columns = [[member for _, member in fields]]
    for other in others:
        members = members_by_name(to_elements(other), names)
        if members is None:
            found = [name for name, _ in to_elements(other)]
            raise type_error(f"The structures differ: one has fields {names}, another {found}.")
        columns.append(members)
    mapped = [map_structure(function, *members) for members in zip(*columns, strict=True)]
    return build(container_of(first), names, mapped)


def pack_sequence_as(structure: Any, leaves: Sequence[Any]) -> Any:
    """Containers like `structure` that hold the given leaves: the inverse of `flatten`."""
    expected = len(flatten(structure))
    if len(leaves) != expected:
        raise ValueError(f"The structure has {expected} leaves, but {len(leaves)} were given.")
    remaining = iter(leaves)
    return map_structure(lambda _: next(remaining), structure)
