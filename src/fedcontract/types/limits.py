"""The limits on a type's depth and size, checked before the type is built."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fedcontract.types import containers

MAX_DEPTH = 64
MAX_SIZE = 1_000_000


def check(depth: int, size: int) -> None:
    """Raise a `ValueError` if a type with so many levels and members is past a limit."""
    if depth > MAX_DEPTH:
        raise ValueError(f"The type is nested too deeply: the limit is {MAX_DEPTH} levels.")
    if size > MAX_SIZE:
        raise ValueError(f"The type is too large: the limit is {MAX_SIZE:,} members.")


def check_nesting(root: Any, members_of: Callable[[Any], Sequence[Any]]) -> None:
    """Apply `check` to the type that nested objects would have.

    It goes level by level, and opens a shared object once in each level. So it needs no recursion,
    and quickly refuses a container that holds itself or doubles at each level.
    """
    level: list[tuple[Sequence[Any], int]] = [([root], 1)]
    depth = size = 1
    while level:
        objects, uses = {}, dict[int, int]()
        for members, count in level:
            for member in members:
                objects[id(member)] = member
                uses[id(member)] = uses.get(id(member), 0) + count
        level, depth = [], depth + 1
        for key, member in objects.items():
            if members := members_of(member):
                level.append((members, uses[key]))
                size += len(members) * uses[key]
                check(depth, size)


def check_value(value: Any) -> None:
    """Apply `check` to the type that a Python value would have."""
    if _members_of_value(value):
        check_nesting(value, _members_of_value)


def _members_of_value(value: Any) -> Sequence[Any]:
    if type(value) in (list, tuple):
        members: Sequence[Any] = value
        return members
    fields = containers.fields_of(value)
    if not fields or hasattr(value, "type_signature") or hasattr(value, "element_spec"):
        return ()
    return [member for _, member in fields]
