"""A client's own file, as the data that a contract asks for."""

from __future__ import annotations

import os
import secrets
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedcontract.simulation.batching import batches
from fedcontract.simulation.datasets import tables
from fedcontract.types import containers
from fedcontract.types.algebra import SequenceType, StructType, TensorType, Type
from fedcontract.types.dtypes import STRING
from fedcontract.types.parts import Array, tensor_types
from fedcontract.types.source import explain


class DataFile:
    """The rows of a CSV or Parquet file or a DataFrame, or the arrays of an `.npz` file.

    With `x` and `y`, which name numeric columns as in `Table.examples`, each row is a pair. Without
    them, the contract gets the columns or arrays that its type names, and no others. If it takes
    batches they have `batch_size` rows, shuffled anew for each round. `reader_options` go to
    pandas. A change to the file takes effect when the client starts again.
    """

    def __init__(
        self,
        source: Any,
        *,
        x: Sequence[str] | None = None,
        y: str | Sequence[str] | None = None,
        fill: float | Mapping[str, float] | None = None,
        batch_size: int = 32,
        shuffle: bool = True,
        **reader_options: Any,
    ) -> None:
        is_path = isinstance(source, str | os.PathLike)
        if is_path and not Path(source).is_file():
            raise FileNotFoundError(f"There is no file {source}.")
        if (x is None) != (y is None):
            raise ValueError(explain("Give both x and y, or neither."))
        if fill is not None and x is None:
            raise ValueError(explain("fill is for gaps in the columns of x, so give x and y."))
        self._source, self._options = source, reader_options
        self._batch_size, self._shuffle = batch_size, shuffle
        self._arrays: Mapping[str, Array] | None = None
        # Which columns are text decides how a table is read.
        self._text: set[str] | None = None
        self._table: Mapping[str, Array] = {}
        self._pairs: tuple[Array, Array] | None = None
        if is_path and Path(source).suffix.lower() == ".npz":
            if x is not None or reader_options:
                raise ValueError(explain("An .npz file takes no x, y or reader options."))
            self._arrays = _arrays_in(Path(source))
        elif x is not None and y is not None:
            self._pairs = self._examples(x, y, fill)

    def _bound_to(self, expected: Type) -> Any:
        element = expected.element if isinstance(expected, SequenceType) else expected
        arrays = self._arrays_for(element)
        if not isinstance(expected, SequenceType):
            return arrays
        column, wanted = containers.flatten(arrays)[0], tensor_types(element)[0]
        if wanted.shape is not None and len(wanted.shape) == column.ndim - 1:
            rows = range(len(column))
            return [containers.map_structure(lambda x, at=at: x[at], arrays) for at in rows]
        seed = secrets.randbits(64) if self._shuffle else None
        return batches(arrays, self._batch_size, shuffle_seed=seed)

    def _arrays_for(self, element: Type) -> Any:
        names = element.field_names if isinstance(element, StructType) else ()
        if self._pairs is not None:
            return _pair(*self._pairs, element)
        if names and all(names):
            fields = dict(zip(map(str, names), element.children(), strict=True))
            columns = self._read(list(fields), [name for name, x in fields.items() if _is_text(x)])
            return {name: _as_declared(columns[name], field) for name, field in fields.items()}
        if self._arrays is not None and len(self._arrays) == 1 and not names:
            return next(iter(self._arrays.values()))
        if self._arrays is not None and self._arrays.keys() == {"x", "y"}:
            return self._arrays["x"], self._arrays["y"]
        problem = f"The contract takes {element}, which does not name the file's columns."
        way_out = "For a table, give x and y. In an .npz file, name the two arrays x and y."
        raise TypeError(explain(problem, way_out))

    def _read(self, names: Sequence[str], text: Sequence[str] = ()) -> Mapping[str, Array]:
        if self._arrays is None and self._text != set(text):
            self._table = tables.columns_of(self._source, names[0], text, self._options)
            self._text = set(text)
        columns = self._arrays or self._table
        tables.check_columns(names, list(columns))
        return columns

    def _examples(
        self, x: Sequence[str], y: str | Sequence[str], fill: float | Mapping[str, float] | None
    ) -> tuple[Array, Array]:
        names = [name for side in (y, x) for name in ([side] if isinstance(side, str) else side)]
        columns = self._read(names or [""])
        for name in names:
            if columns[name].dtype == object:
                problem = f"Column {name!r} is text, which each client would number in its own way."
                raise ValueError(explain(problem, "Agree on numbers for it, or use a loader."))
        offsets = np.array([0, len(columns[names[0]])])
        examples = tables.Table([""], columns, offsets).examples(x, y, fill=fill)
        pairs: tuple[Array, Array] = examples.arrays_for_client("")
        return pairs


def for_a_round(data: Any, expected: Type) -> Any:
    """What a file, a loader or a plain value gives a contract that takes this type."""
    if isinstance(data, DataFile):
        return data._bound_to(expected)
    return data() if callable(data) else data


def _pair(x: Array, y: Array, element: Type) -> Any:
    """Features and labels, in the order of the element's fields if those are named x and y."""
    if not isinstance(element, StructType) or len(element) != 2:
        return x, y
    if set(element.field_names) != {"x", "y"}:
        return x, _label(y, element[0], element[1])
    label = _label(y, element["x"], element["y"])
    return {name: x if name == "x" else label for name in element.field_names}


def _label(y: Array, features: Type, declared: Type) -> Array:
    """One column is a vector of one where the label, like the features, is declared a vector."""
    match features, declared:
        case TensorType(shape=(*rows, _)), TensorType(shape=(*same, 1)) if len(rows) == len(same):
            y = y[:, None] if y.ndim == 1 else y
    return _as_declared(y, declared)


def _is_text(declared: Type) -> bool:
    return isinstance(declared, TensorType) and declared.dtype == STRING


def _as_declared(column: Array, declared: Type) -> Array:
    """One client's file may write a whole number as 1, and another's as 1.0."""
    if not isinstance(declared, TensorType):
        return column
    if declared.dtype.kind == "f" and column.dtype.kind in "iu":
        return column.astype(declared.dtype)
    if declared.dtype.kind in "iu" and column.dtype.kind == "f":
        exact_below = 2.0 ** min(np.finfo(column.dtype).nmant, 52)
        if ((abs(column) < exact_below) & (column == np.round(column))).all():
            return column.astype(np.int64)
    return column


def _arrays_in(path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            if not archive.files:
                raise ValueError("It holds no arrays.")
            return {name: np.asarray(archive[name]) for name in archive.files}
    except (EOFError, ValueError, zipfile.BadZipFile) as error:
        way_out = "Save arrays of numbers or text with numpy.savez."
        raise ValueError(explain(f"{path} cannot be read: {error}", way_out)) from error
