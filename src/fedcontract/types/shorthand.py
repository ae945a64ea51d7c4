"""Recognising the Python values that stand for types: pairs, specs, containers and records."""

from __future__ import annotations

import dataclasses
import itertools
import typing
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from fedcontract.types import containers, dtypes, limits

# Frameworks' specs are known by name, so that none of them has to be imported.
_TENSOR_SPECS = ("TensorSpec", "BoundedTensorSpec", "ShapeDtypeStruct")


def as_tensor(spec: Any) -> tuple[Any, Any] | None:
    """The dtype and the shape of a dtype, a `(dtype, shape)` pair or a framework's tensor spec."""
    if dtypes.is_dtype(spec):
        return spec, ()
    if type(spec).__name__ in _TENSOR_SPECS:
        return spec.dtype, spec.shape
    is_pair = type(spec) is tuple and len(spec) == 2 and dtypes.is_dtype(spec[0])
    return spec if is_pair and (spec[1] is None or dtypes.is_shape(spec[1])) else None


def as_struct(spec: Any) -> tuple[list[containers.Field], type | None] | None:
    """The fields and the container of a spec that stands for a struct."""
    if getattr(type(spec), "_is_opaque", False):  # A type, for one.
        return None
    if as_tensor(spec) is not None:
        return None
    if isinstance(spec, type) and (
        attrs.has(spec) or dataclasses.is_dataclass(spec) or hasattr(spec, "_fields")
    ):
        return list(_annotated_fields(spec).items()), spec
    if _is_field(spec):
        return [spec], None
    if (given := containers.fields_of(spec)) is None:
        return None
    names_itself = any(name is None and _is_field(item) for name, item in given)
    return (fields_in(spec), None) if names_itself else (given, containers.container_of(spec))


def members_of(spec: Any) -> list[Any]:
    """The specs directly inside a spec."""
    struct = as_struct(spec)
    return [] if struct is None else [member for _, member in struct[0]]


def fields_in(elements: Iterable[Any]) -> list[containers.Field]:
    """A struct's elements, each with its name or None."""
    given = containers.fields_of(elements)
    if given is None:  # It may be an iterator that has no end.
        given = [(None, item) for item in itertools.islice(elements, limits.MAX_SIZE)]
    return [item if name is None and _is_field(item) else (name, item) for name, item in given]


def _is_field(item: object) -> bool:
    return type(item) is tuple and len(item) == 2 and isinstance(item[0], str | None)


def _annotated_fields(record: type) -> Mapping[str, Any]:
    hints = typing.get_type_hints(record)
    if attrs.has(record):
        return {field.name: hints.get(field.name, field.type) for field in attrs.fields(record)}
    if dataclasses.is_dataclass(record):
        return {field.name: hints[field.name] for field in dataclasses.fields(record)}
    return {name: hints.get(name) for name in getattr(record, "_fields", ())}
