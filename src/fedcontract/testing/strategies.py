"""Hypothesis strategies for the values of a type."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from fedcontract.extras import require
from fedcontract.types import containers
from fedcontract.types.algebra import (
    FederatedType,
    FunctionType,
    SequenceType,
    StructType,
    TensorType,
    Type,
    contains,
    to_type,
)
from fedcontract.types.dtypes import STRING, kind_of, to_dtype
from fedcontract.types.source import type_error
from fedcontract.types.values import to_array, to_result

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

_LARGEST_ENTRY = 8
_LARGEST_RANK = 3


def values_of(
    type_spec: Any,
    *,
    min_clients: int = 2,
    max_clients: int = 5,
    min_size: int = 0,
    max_size: int = 4,
    entries: Mapping[Any, SearchStrategy[Any]] | None = None,
) -> SearchStrategy[Any]:
    """A Hypothesis strategy for values of a type, in the form that computations take and return.

    All that is at the clients has the same clients. Sizes bound the lengths of sequences and the
    unknown dimensions. Within one element of a sequence, or one client's member, tensors with an
    unknown number of rows have the same number, as features and labels do.

    Numbers lie in [-8, 8] and floats are multiples of 1/16, so that a sum is exact in any order.
    `entries` maps a dtype to a strategy of your own for its entries.
    """
    strategies, declared = require("hypothesis.strategies", "testing"), to_type(type_spec)
    if contains(declared, FunctionType):
        raise type_error(
            f"Cannot generate values of {declared}, which has a function in it.",
            "For the argument of a computation, pass its type_signature.parameter.",
        )
    for name, low, high in [("clients", min_clients, max_clients), ("size", min_size, max_size)]:
        if not 0 <= low <= high:
            raise ValueError(f"Expected 0 <= min_{name} <= max_{name} but got {low} and {high}.")
    given = {to_dtype(dtype): strategy for dtype, strategy in (entries or {}).items()}
    sizes = strategies.integers(min_size, max_size)

    def values(draw: Callable[[Any], Any]) -> Any:
        clients = draw(strategies.integers(min_clients, max_clients))
        return _Drawer(draw, strategies, clients, sizes, given).value(declared)

    strategy: SearchStrategy[Any] = strategies.composite(values)()
    return strategy


@attrs.frozen
class _Drawer:
    draw: Callable[[Any], Any]
    strategies: Any
    clients: int
    sizes: SearchStrategy[int]
    entries: Mapping[np.dtype[Any], SearchStrategy[Any]]

    def value(self, declared: Type, rows: int | None = None) -> Any:
        match declared:
            case FederatedType(all_equal=True):
                return self.value(declared.member)
            case FederatedType():
                return self._records(declared.member, self.clients)
            case SequenceType():
                return self._records(declared.element, self.draw(self.sizes))
            case StructType():
                members = [self.value(member, rows) for member in declared]
                return containers.build(declared.python_container, declared.field_names, members)
        assert isinstance(declared, TensorType)
        return self._tensor(declared, rows)

    def _records(self, record: Type, count: int) -> list[Any]:
        return [self.value(record, self.draw(self.sizes)) for _ in range(count)]

    def _tensor(self, tensor: TensorType, rows: int | None) -> Any:
        dimensions = tensor.shape
        if dimensions is None:
            dimensions = (None,) * self.draw(self.strategies.integers(0, _LARGEST_RANK))
        if dimensions and dimensions[0] is None:
            dimensions = (rows, *dimensions[1:])
        shape = tuple(self.draw(self.sizes) if size is None else size for size in dimensions)
        entry = self.entries[tensor.dtype] if tensor.dtype in self.entries else self._entry(tensor)
        # Hypothesis draws a few entries and one to fill the rest, so a large tensor is cheap.
        arrays = require("hypothesis.extra.numpy", "testing").arrays
        array = self.draw(
            arrays(
                object if tensor.dtype == STRING else tensor.dtype,
                shape,
                elements=entry,
                fill=entry,
            )
        )
        return to_result(to_array(array, tensor))

    def _entry(self, tensor: TensorType) -> Any:
        integers, kind = self.strategies.integers, kind_of(tensor.dtype)
        if tensor.dtype == STRING:
            return self.strategies.binary(max_size=_LARGEST_ENTRY)
        if kind == "b":
            return self.strategies.booleans()
        if kind in "iu":
            return integers(-_LARGEST_ENTRY if kind == "i" else 0, _LARGEST_ENTRY)
        reals = integers(-16 * _LARGEST_ENTRY, 16 * _LARGEST_ENTRY).map(lambda n: n / 16)
        return reals if kind == "f" else self.strategies.builds(complex, reals, reals)
