"""Partitioning a DataFrame, whose columns keep their names and dtypes."""

from __future__ import annotations

import sys
from typing import Any

import attrs
import numpy as np

from fedcontract.data.batching import batches
from fedcontract.data.in_memory import ArrayClientData
from fedcontract.data.tables.columns import to_column
from fedcontract.types import containers
from fedcontract.types.algebra import StructType, TensorType, Type
from fedcontract.types.dtypes import is_float, kind_of
from fedcontract.types.parts import Array, Batches, Examples, in_containers
from fedcontract.types.source import explain


def is_pandas(value: Any, name: str) -> bool:
    """Whether a value is of the pandas class with this name. It does not import pandas."""
    return isinstance(value, getattr(sys.modules.get("pandas"), name, ()))


def values_of(series: Any, name: Any) -> Array:
    """A Series as an array, by position: its index is not read."""
    if series.dtype == object and all(isinstance(cell, np.ndarray | list) for cell in series):
        return np.stack(series.tolist())
    column = to_column(str(name), series, verbatim=True, dates=False, dayfirst=None)
    return column.values.astype(bool) if column.is_flag and not series.hasnans else column.values


def arrays_of(frame: Any) -> dict[str, Array]:
    """A DataFrame's columns as arrays, by name."""
    arrays = {str(name): values_of(series, name) for name, series in frame.items()}
    if len(arrays) < frame.shape[1]:
        names = list(map(str, frame.columns))
        raise ValueError(explain(f"Two columns are named {max(names, key=names.count)!r}."))
    return arrays


class FrameClientData(ArrayClientData):
    """Clients whose examples hold a DataFrame's row, as in `(frame, labels)`."""

    def batches_for_client(self, client_id: str, batch_size: int, **options: Any) -> FrameBatches:
        own = super().batches_for_client(client_id, batch_size, **options)
        return FrameBatches(own.element_type, own.rows)

    def _examples_of(self, client_id: str) -> FrameExamples:
        own = super()._examples_of(client_id)
        return FrameExamples(own.arrays, own.count)

    def _fitted(self, element: Type) -> dict[str, Any]:
        return {client: _stacked(own, element) for client, own in super()._fitted(element).items()}


class FrameExamples(Examples):
    """Single examples whose DataFrame columns can also be read as one vector."""

    def shaped_for(self, element: Type) -> Examples:
        return Examples(_stacked(self.arrays, element), self.count)


@attrs.frozen(eq=False, repr=False)
class FrameBatches(Batches):
    """Batches whose DataFrame columns can also be read as one matrix, as in Keras's `fit`."""

    def shaped_for(self, element: Type) -> Batches:
        """These batches, with the columns side by side wherever `element` has one tensor."""
        arrays = _stacked(in_containers(self.element_type, self.rows.columns), element)
        rows = attrs.evolve(self.rows, columns=containers.flatten(arrays))
        return Batches(batches(arrays, 1).element_type, rows)


def _stacked(arrays: Any, wanted: Type) -> Any:
    if (fields := containers.fields_of(arrays)) is None:
        return arrays
    names, members = [name for name, _ in fields], [member for _, member in fields]
    if isinstance(wanted, TensorType):
        is_matrix = all(
            isinstance(x, np.ndarray) and x.ndim == 1 and kind_of(x.dtype) in "biuf"
            for x in members
        )
        if not is_matrix:
            return arrays
        dtypes = [x.dtype for x in members] + [wanted.dtype] * is_float(wanted.dtype)
        return np.stack(members, 1, dtype=np.result_type(*dtypes))
    if not isinstance(wanted, StructType) or len(wanted) != len(fields):
        return arrays
    by_name = dict(wanted.items())
    types = [by_name.get(x, own) if x else own for x, own in zip(names, wanted, strict=True)]
    return containers.with_members(arrays, map(_stacked, members, types))
