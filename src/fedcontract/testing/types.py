"""Assertions on types."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from fedcontract.tracing.computation import Polymorphic, closed_body
from fedcontract.types import containers
from fedcontract.types.algebra import (
    FederatedType,
    FunctionType,
    SequenceType,
    StructType,
    TensorType,
    Type,
    to_type,
)
from fedcontract.types.mismatch import field_path
from fedcontract.types.source import type_error
from fedcontract.types.values import describe

__unittest = __tracebackhide__ = True  # A failure's traceback ends at the caller's line.


def assert_types_equal(actual: Any, expected: Any) -> None:
    """Assert that a type, or a computation's, is the expected one, which may be given in notation.

    >>> fc.testing.assert_types_equal({"n": np.int32}, "<n=int32>")
    >>> fc.testing.assert_types_equal({"n": np.int32}, {"n": np.int64})
    Traceback (most recent call last):
    AssertionError: Expected type <n=int64> but got <n=int32>.
      At n: expected int64 but got int32.
    """
    got = _type_of(actual)
    if isinstance(expected, str):
        pairs = enumerate(itertools.zip_longest(expected, str(got)))
        column = next((index for index, (left, right) in pairs if left != right), None)
        if column is not None:
            raise AssertionError(f"Expected type\n  {expected}\nbut got\n  {got}\n  {'':{column}}^")
    elif got != (wanted := _type_of(expected)):
        path, inner_wanted, inner_got = _first_difference(wanted, got, "")
        detail = f"\n  At {path.lstrip('.')}: expected {inner_wanted} but got {inner_got}."
        raise AssertionError(f"Expected type {wanted} but got {got}." + detail * bool(path))


def assert_has_type(value: Any, type_spec: Any) -> None:
    """Assert that a value has a type's fields, dtypes and shapes, with no conversion.

    >>> fc.testing.assert_has_type([np.ones(2)], fc.FederatedType((np.float32, [2]), fc.CLIENTS))
    Traceback (most recent call last):
    AssertionError: At [0]: expected type float32[2] but got float64[2].
    """
    _check(value, to_type(type_spec), "")


def _type_of(subject: Any) -> Type:
    if isinstance(subject, Polymorphic):
        subject = closed_body(cast(Any, subject))  # It has no type, and this says what to do.
    return to_type(getattr(subject, "type_signature", subject))


def _first_difference(wanted: Type, got: Type, path: str) -> tuple[str, Type, Type]:
    steps: list[str] = []
    match wanted, got:
        case StructType(), StructType() if wanted.field_names == got.field_names:
            steps = [field_path(name, index) for index, name in enumerate(wanted.field_names)]
        case FunctionType(), FunctionType() if len(wanted.children()) == len(got.children()):
            steps = [".parameter", ".result"][wanted.parameter is None :]
        case FederatedType(), FederatedType() if wanted.placement is got.placement:
            steps = [".member"]
        case SequenceType(), SequenceType():
            steps = [".element"]
    for step, left, right in zip(steps, wanted.children(), got.children(), strict=False):
        if left != right:
            return _first_difference(left, right, path + step)
    return path, wanted, got


def _check(value: Any, declared: Type, path: str) -> None:
    if isinstance(declared, FederatedType) and declared.all_equal:
        _check(value, declared.member, path)
        return
    members = _members(value, declared)
    if members is None:
        start = f"At {path.lstrip('.')}: expected" if path else "Expected"
        raise AssertionError(f"{start} type {declared} but got {describe(value)}.")
    for step, member, wanted in members:
        _check(member, wanted, path + step)


def _members(value: Any, declared: Type) -> list[tuple[str, Any, Type]] | None:
    """The path step, value and type of each member, or None if the value itself does not fit."""
    match declared:
        case TensorType():
            is_text = getattr(value, "dtype", None) != np.dtype(object) or all(
                isinstance(item, bytes | str) for item in value.flat
            )
            found = describe(value)
            fits = is_text and isinstance(found, Type) and declared.is_assignable_from(found)
            return [] if fits else None
        case StructType():
            fields = containers.fields_of(value)
            if fields is None:
                return None
            members = containers.members_by_name(fields, declared.field_names)
            return members and [
                (field_path(name, index), members[index], wanted)
                for index, (name, wanted) in enumerate(declared.items())
            ]
        case FederatedType() if isinstance(value, Mapping):
            return [(f"[{key!r}]", member, declared.member) for key, member in value.items()]
        case SequenceType() if hasattr(value, "element_spec"):
            return [] if declared.is_assignable_from(SequenceType(value.element_spec)) else None
        case FederatedType() | SequenceType():
            if not isinstance(value, list | tuple):
                return None
            (inner,) = declared.children()
            return [(f"[{index}]", member, inner) for index, member in enumerate(value)]
    raise type_error(
        f"Expected the type of a value but got {declared}.", "Use assert_types_equal instead."
    )
