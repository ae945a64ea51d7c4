"""A site's data under a privacy budget: one record for each element, and no error for a record.

The proof covers what a contract does with its records, but the server also chooses their type. If
an age of 200 made `int8` fail, that failure would disclose it. So the data is put into columns
with no regard to any contract. A type is refused only for the columns' names and shapes, and a
record with a value that does not fit is left out. The server chooses a schema too, so a record
with a value outside it fails nothing either: see `SchemaTable`.
"""

from __future__ import annotations

import collections
import copy
import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np

from fedcontract.audit.columns import is_read
from fedcontract.data.batching import are_examples, row_count, to_columns
from fedcontract.data.schema import Schema
from fedcontract.deploy.failures import TaskRefused
from fedcontract.deploy.site_data.data_files import (
    ColumnsFor,
    DataFile,
    is_data_frame,
    without_schema,
)
from fedcontract.deploy.site_data.lru_cache import LruCache
from fedcontract.types import containers
from fedcontract.types.algebra import SequenceType, StructType, TensorType, Type
from fedcontract.types.dtypes import STRING, is_float, kind_of
from fedcontract.types.parts import Array, Batches, Examples, Records, parts_by_path
from fedcontract.types.pytorch import is_torch
from fedcontract.types.source import explain
from fedcontract.types.values import paired_parts, struct_members

# The columns that a contract reads, or None for all.
_Read = tuple[str, ...] | None

_TYPES_KEPT = 4
_LARGEST_EXACT_FLOAT = 2**53
_ONE_BY_ONE = (
    "Give a file, a DataFrame, an array with a row for each record, or a list of single records, "
    "such as list(zip(x, y))."
)

_log = logging.getLogger("fedcontract")


class SingleRecords:
    """The data that a client was given. Of a table, it reads `only` these columns, or all.

    A fault in the data is raised here, to the operator, unless the data comes from a function.
    """

    def __init__(self, data: Any, only: Collection[str] | None) -> None:
        self._file = data if isinstance(data, DataFile) else None
        self._schema = None if self._file is None else self._file._schema
        self._load: Callable[[], Any]
        if callable(data):
            self._load = lambda: _collected(data(), only)
        else:
            held = _collected(data, only)
            self._load = lambda: held

    def for_study(
        self,
        schema: Schema | None = None,
        batch_size: int | None = None,
        shuffle: bool | None = None,
    ) -> SingleRecords:
        """The same records under a study's schema. They come one by one, in their own order."""
        del batch_size, shuffle
        view = copy.copy(self)
        view._schema = schema or self._schema
        return view

    def bound_to(
        self, expected: Type, read: _Read = None, misfits: collections.Counter[str] | None = None
    ) -> Any:
        """One round's data of this type, as an executor holds it.

        `misfits` gains the number of records whose value does not fit, for each column.
        """
        if self._file is not None:
            self._file._check()
        misfits = collections.Counter() if misfits is None else misfits
        return _bound(self._load(), expected, self._schema, read, misfits)


class _Source:
    """The records of one sequence. `columns_for` gives containers of columns for their type."""

    def __init__(self, columns_for: ColumnsFor) -> None:
        self._columns_for, self._made = columns_for, LruCache(_TYPES_KEPT)

    def records(
        self, element: Type, schema: Schema | None, read: _Read
    ) -> tuple[Records, collections.Counter[str]]:
        def make() -> tuple[Records, collections.Counter[str]]:
            arrays = self._columns_for(element, schema, misfits := collections.Counter[str]())
            return _records(arrays, element, read, misfits), misfits

        return self._made.get((schema, element, read), make)


def _collected(data: Any, only: Collection[str] | None) -> Any:
    """The data as a source, or as a dict of them for several parameters."""
    if is_data_frame(data):
        data = DataFile(data)
    if isinstance(data, DataFile):
        return _Source(data._settled(only))
    if isinstance(data, Mapping):
        return {name: _collected(member, only) for name, member in data.items()}
    is_batched = isinstance(data, Batches) or is_torch(data, "DataLoader")
    if isinstance(data, Examples):
        columns = to_columns(data.arrays)
    elif len(getattr(data, "shape", ())):
        columns = to_columns(data)
    elif is_batched or (isinstance(data, tuple) and are_examples(data)):
        raise TypeError(explain("A budget needs single records, and not batches.", _ONE_BY_ONE))
    elif isinstance(data, str | bytes) or not (isinstance(data, Iterable) or are_examples(data)):
        problem = f"A budget needs records, but the data is of type {type(data).__name__}."
        raise TypeError(explain(problem, _ONE_BY_ONE))
    elif not (records := [to_columns(record) for record in data]):
        # It would fit every type, and a list with one record does not.
        problem = "Under a budget the data must show its fields, and an empty list has none."
        raise TypeError(explain(problem, "Give a file or arrays, which may have no rows."))
    else:
        columns = containers.map_structure(_stacked, *records)
    row_count(columns)
    return _Source(without_schema(lambda _: columns))


def _stacked(*cells: Array) -> Array:
    """One field of all records. No record may change another's value by widening the dtype."""
    kinds = {(cell.shape, cell.dtype) for cell in cells}
    if len(found := sorted({f"{_sort_of(dtype)} {shape}" for shape, dtype in kinds})) > 1:
        problem = f"Under a budget all records must be alike, but a field holds {found!r:.200}."
        raise TypeError(explain(problem, _ONE_BY_ONE))
    column = np.stack(cells)
    whole = (x for x in cells if x.dtype != column.dtype and x.dtype.kind in "iu")
    if any((abs(x.astype(np.float64)) >= _LARGEST_EXACT_FLOAT).any() for x in whole):
        problem = "A field holds large integers beside other numbers, which would round them."
        raise TypeError(explain(problem, "Give it the same dtype in all records."))
    return column


def _sort_of(dtype: np.dtype[Any]) -> str:
    return "text" if dtype.kind == "O" else "numbers" if kind_of(dtype) in "biuf" else str(dtype)


def _bound(
    held: Any, expected: Type, schema: Schema | None, read: _Read, misfits: collections.Counter[str]
) -> Any:
    if isinstance(held, _Source) and isinstance(expected, SequenceType):
        records, own = held.records(expected.element, schema, read)
        misfits.update(own)
        return records
    if isinstance(held, dict) and isinstance(expected, StructType):
        return tuple(
            _bound(member, declared, schema, read, misfits)
            for member, declared in zip(struct_members(held, expected), expected, strict=True)
        )
    raise TaskRefused(
        "Under its budget, this client gives its data once, as a sequence of single records. "
        f"The contract takes {expected}."
    )


def _records(arrays: Any, element: Type, read: _Read, misfits: collections.Counter[str]) -> Records:
    """The records that fit a type. That depends on a record's own columns that are `read` alone."""
    columns, fits = [], []
    parts = zip(parts_by_path(element), paired_parts(arrays, element), strict=True)
    for (path, _), (column, declared) in parts:
        converted, fit = _converted(column, declared)
        columns.append(converted)
        fits.append(fit.all(axis=tuple(range(1, fit.ndim))) | (not is_read(path, read)))
        if count := int((~fits[-1]).sum()):
            misfits[".".join(path) or "data"] += count
    if not columns:
        raise TaskRefused("The contract's records have no fields.")
    if not (kept := np.logical_and.reduce(fits)).all():
        _log.warning(
            "%d of %d records have a gap or a value that the contract's %s cannot hold. They are "
            "left out, and the server is not told.",
            *(len(kept) - kept.sum(), len(kept), element),
        )
        columns = [column[kept] for column in columns]
    return Records(columns, len(columns[0]))


def _converted(column: Any, declared: Type) -> tuple[Array, Array]:
    """A column in the declared dtype, and a mask of the entries that it holds."""
    if not (isinstance(column, np.ndarray) and isinstance(declared, TensorType)):
        raise TaskRefused(
            f"This client's records have other fields than the contract's {declared}."
        )
    if column.ndim == 1 and declared.shape == (1,):
        column = column[:, None]
    dtype, kinds = declared.dtype, {kind_of(column.dtype), kind_of(declared.dtype)}
    is_same = column.dtype == (object if dtype == STRING else dtype)
    if column.shape[1:] != declared.shape or not (is_same or kinds <= set("biuf")):
        raise TaskRefused(
            f"Under its budget, this client gives one record at a time, and none is a {declared}."
        )
    if is_same:
        return column, np.ones(len(column), bool)
    with np.errstate(all="ignore"):
        if is_float(dtype):
            converted = column.astype(dtype)
            return converted, np.isinf(converted) == np.isinf(column)
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if is_float(column.dtype):
            column = column.astype(np.float64)
            fit = (column >= low) & (column < float(high + 1)) & (column == np.round(column))
        else:
            column = column.astype(np.uint8) if column.dtype == bool else column
            fit = (column >= low) & (column <= high)
        return np.where(fit, column, 0).astype(dtype), fit
