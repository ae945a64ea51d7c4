"""A table's columns as the fields that a contract declares, at a site and in a simulation alike."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fedcontract.data.batching import to_columns
from fedcontract.data.tables.aspects import are_aspects, aspects_of, takes_text
from fedcontract.data.tables.columns import Column, conformed
from fedcontract.types.algebra import StructType, TensorType, Type
from fedcontract.types.dtypes import STRING, is_float
from fedcontract.types.parts import Array
from fedcontract.types.source import explain


def is_text(declared: Type) -> bool:
    """Whether a column of this type is text, so that its digits must not be read as numbers."""
    if isinstance(declared, StructType):
        return are_aspects(declared) and takes_text(declared)
    return isinstance(declared, TensorType) and declared.dtype == STRING


def array_as(values: Array, declared: Type) -> Any:
    """An array in the declared kind of dtype if it fits that, or the declared aspects of it."""
    if isinstance(declared, StructType) and are_aspects(declared):
        is_flag = values.dtype == np.bool_
        cells = to_columns(values.astype(np.float64) if is_flag else values)
        return aspects_of(Column(cells, is_flag=is_flag), declared)
    return conformed(values, declared.dtype) if isinstance(declared, TensorType) else values


def field_of(name: str, column: Column, declared: Type, place: Callable[[int], str]) -> Any:
    """A column as a field of the declared type. `place` names a row in an error."""
    if isinstance(declared, StructType) and are_aspects(declared):
        return aspects_of(column, declared)
    values = array_as(column.values, declared)
    if isinstance(declared, TensorType) and declared.dtype.kind in "biu":
        if is_float(values.dtype) and (gaps := np.isnan(values)).any():
            problem = (
                f"Column {name!r} has a gap in {place(int(gaps.argmax()))}, "
                f"which the contract's {declared.dtype} cannot hold."
            )
            raise TypeError(explain(problem, "Declare a float, in which a gap is NaN."))
    return values
