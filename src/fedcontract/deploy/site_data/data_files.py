"""A client's own file, as the data that a contract asks for."""

from __future__ import annotations

import collections
import copy
import os
import secrets
import zipfile
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedcontract.audit.columns import is_read
from fedcontract.data.batching import as_member, row_count, to_columns
from fedcontract.data.schema import Schema
from fedcontract.data.schema.coding import SchemaTable
from fedcontract.data.spellings import MissingColumn, column_named, find_name, listed
from fedcontract.data.tables.aspects import are_aspects
from fedcontract.data.tables.binding import array_as, field_of, is_text
from fedcontract.data.tables.columns import Column
from fedcontract.data.tables.offers import Offer, entry_of
from fedcontract.data.tables.single_cells import SingleCells, check_aspects
from fedcontract.data.tables.sources import TableSource
from fedcontract.deploy import column_orders
from fedcontract.deploy.failures import TaskRefused
from fedcontract.deploy.file_versions import FileVersion
from fedcontract.deploy.site_data.column_lists import as_agreed, examples_in
from fedcontract.deploy.site_data.lru_cache import LruCache
from fedcontract.types.algebra import SequenceType, StructType, TensorType, Type
from fedcontract.types.dtypes import bfloat16
from fedcontract.types.parts import Array, parts_by_path
from fedcontract.types.source import explain

# Containers of columns for the records of a type, under a study's schema or under none. The
# counter gains the number of values outside the schema in each column.
ColumnsFor = Callable[[Type, Schema | None, collections.Counter[str]], Any]

NO_TABLE = "The study has a schema, and this client's data is no table that could follow it."
_TYPES_KEPT = 8


class DataFile:
    """A client's data in a file: a table, read as `from_table` reads it, or an `.npz` file.

    If a study has a `Schema`, that says how the table is coded, and `x` and `y` are not needed.
    With `x` and `y`, each row is a pair as in `Table.examples`. So that all sites code text alike,
    `x` names each one-hot entry, as in `"pain=dull"`, and `classes` lists the values of `y`: they
    are a simulation's `feature_names` and `class_names`. Without `x` and `y`, the contract gets the
    columns or arrays that its type names, and no others. If it takes batches they have
    `batch_size` rows, shuffled anew for each round. A change to the file takes effect when the
    client starts again.

    All sites must list the same `x`, `y` and `classes`. For an `.npz` file, the three lists say
    what its arrays x and y hold, so that they are compared too. An analysis can ask a table for
    the columns of `x` and `y` by name, and for no others.

    `aliases` maps a name that this file spells in its own way to the study's: a column's, a
    class's, or a value's, as in `{"Geschlecht=m": "sex=Male"}`.
    """

    def __init__(
        self,
        source: Any,
        *,
        x: Sequence[str] | None = None,
        y: str | Sequence[str] | None = None,
        classes: Sequence[str] | None = None,
        aliases: Mapping[str, str] | None = None,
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
        if classes is not None and y is None:
            raise ValueError(explain("classes lists the values of y, so give x and y."))
        is_npz = is_path and Path(source).suffix.lower() == ".npz"
        if is_npz and (fill is not None or reader_options):
            raise ValueError(explain("An .npz file takes no fill or reader options."))
        if is_npz and aliases and x is None:
            raise ValueError(explain("An .npz file's aliases are for x and y, so give those."))
        # A DataFrame may be changed later as well.
        self._source = (
            FileVersion(Path(source), is_read_later=not is_npz)
            if is_path
            else copy.deepcopy(source)
        )
        self._options, self._aliases = reader_options, sorted((aliases or {}).items())
        self._batch_size, self._shuffle = batch_size, shuffle
        self._arrays: Mapping[str, Array] | None = None
        self._schema: Schema | None = None
        # Every study's view shares these: the parsed table, and the arrays for some types.
        self._parsed, self._made = LruCache(1), LruCache(_TYPES_KEPT)
        self._pairs: tuple[Array, Array] | None = None
        self._offer = Offer()
        self._order = ""
        self._listed = [] if x is None or y is None else _wanted(listed(x), listed(y))
        if is_npz:
            self._arrays = self._source.read(_arrays_in)
        if x is not None and y is not None:
            lists = [listed(x), listed(y), () if classes is None else classes]
            *columns, labels = as_agreed(lists, aliases or {})
            # The classes 0, 1, 2 and so on code a label as no classes do.
            is_plain = labels == list(map(str, range(len(labels))))
            self._order = column_orders.declared(*columns, [] if is_plain else labels)
            if self._arrays is None:
                table = self._table(self._listed)
                self._pairs = examples_in(table, listed(x), y, classes, fill)
                entries = [entry_of(name, table.chosen_names) for name in listed(x)]
                entries += [(name, None) for name in listed(y)]
                entries += [(listed(y)[0], str(value)) for value in lists[2]]
                agreed = [*columns[0], *columns[1], *(f"{columns[1][0]}={z}" for z in labels)]
                self._offer = Offer.of(table, zip(entries, agreed, strict=True), closed=True)
            else:
                _check_named(self._arrays, listed(x))
        elif aliases:
            self._offer = Offer.with_aliases(self._table_with([]), aliases)

    def for_study(
        self,
        schema: Schema | None = None,
        batch_size: int | None = None,
        shuffle: bool | None = None,
    ) -> DataFile:
        """This file as one study reads it. None keeps a setting, and the file is not read again."""
        view = copy.copy(self)
        view._schema, view._batch_size = schema or self._schema, batch_size or self._batch_size
        view._shuffle = self._shuffle if shuffle is None else shuffle
        return view

    def check(
        self, schema: Schema, columns: Iterable[str] | None = None, *, for_model: bool = True
    ) -> list[str]:
        """A message for each of a schema's columns, or of these, that the file does not fit.

        A gap is a fault only `for_model`. The messages quote the file, so they are for its owner.
        """
        if self._arrays is not None:
            return [NO_TABLE]
        names = list(schema.columns if columns is None else columns)
        try:
            return self._under(schema, names).faults(names, for_model=for_model)
        except MissingColumn:  # The names did not show the header, so take the usual one.
            return self._under(schema, []).faults(names, for_model=for_model)

    def own_columns(self, names: Iterable[str]) -> dict[str, str]:
        """The file's name for each of a study's columns that has an alias."""
        return {name: own for name in names if (own := self._offer.spelled(name)) != name}

    @property
    def _version(self) -> str:
        """Text that differs if the file or the way to read it does. A DataFrame has none."""
        if not isinstance(self._source, FileVersion):
            return ""
        return repr((self._source.sha256, sorted(self._options.items()), self._aliases))

    def _check(self) -> None:
        if isinstance(self._source, FileVersion):
            self._source.check()

    def _settled(self, only: Collection[str] | None) -> ColumnsFor:
        """Read the file with no regard to a study. The result gives the columns for a type.

        That function cannot fail because of a value.
        """
        if self._arrays is not None:
            row_count(arrays := to_columns(self._arrays))
            return without_schema(lambda element: _with_keys(_chosen(arrays, element), element))
        # If a contract's names showed where the header is, it could search the rows for a name.
        cells = SingleCells(self._table(self._listed), self._offer, only)
        # A label's dtype follows from its whole column, and decides whether -0 keeps its sign.
        pairs = [column.astype(np.float32) + 0 for column in self._pairs or ()]

        def columns_for(
            element: Type, schema: Schema | None, misfits: collections.Counter[str]
        ) -> Any:
            if schema is not None:
                table = SchemaTable(schema, cells.table, cells.offer, cells.values, misfits)
                if not isinstance(arrays := table.arrays_for(element), tuple):
                    return arrays
            elif not (arrays := pairs) or _is_a_row_of_cells(element):
                return cells.fields(element)
            return _chosen(dict(zip("xy", arrays, strict=True)), element)

        return columns_for

    def _bound_to(self, expected: Type, read: tuple[str, ...] | None) -> Any:
        self._check()
        element = expected.element if isinstance(expected, SequenceType) else expected
        if self._schema is not None and not isinstance(expected, SequenceType):
            raise TaskRefused(
                f"Under a schema, data is one sequence. The contract takes {expected!s:.300}."
            )
        arrays = self._made.get(
            (self._schema, element, read), lambda: self._arrays_for(element, read)
        )
        seed = secrets.randbits(64) if self._shuffle else None
        return as_member(arrays, expected, self._batch_size, seed)

    def _arrays_for(self, element: Type, read: tuple[str, ...] | None) -> Any:
        names = element.field_names if isinstance(element, StructType) else ()
        if (schema := self._schema) is not None:
            arrays = self._under(schema, schema.columns_for(element)).arrays_for(element)
            return _pair(arrays[0], arrays[1], element) if isinstance(arrays, tuple) else arrays
        if self._pairs is not None and not _is_a_row_of_cells(element):
            return _pair(*self._pairs, element)
        if names and all(names):
            return self._columns(dict(zip(map(str, names), element.children(), strict=True)), read)
        return _chosen(self._arrays or {}, element)

    def _columns(self, fields: Mapping[str, Type], read: tuple[str, ...] | None) -> dict[str, Any]:
        """A column that is not `read` is blank, since a failure would tell of its values."""
        opened = [
            name
            for name, field in fields.items()
            if any(is_read(path, read) for path, _ in parts_by_path(field, (name,)))
        ]
        if self._arrays is not None:
            found = {name: self._arrays[column_named(name, list(self._arrays))] for name in fields}
            return {
                name: array_as(x if name in opened else _blank(x.shape, fields[name]), fields[name])
                for name, x in found.items()
            }
        table, offer, columns = self._table_with(opened), self._offer, {}
        for name, field in fields.items():
            if name in opened:
                own = offer.column(name, table.chosen_names)
                column = offer.recoded.get(own) or table.column(own, as_text=is_text(field))
            else:
                column = Column(_blank((len(table),), field))
            columns[name] = field_of(name, column, field, table.place)
        return columns

    def _under(self, schema: Schema, names: Iterable[str]) -> SchemaTable:
        if self._arrays is not None:
            raise TaskRefused(NO_TABLE)
        return SchemaTable(schema, self._table_with(names), self._offer)

    def _table_with(self, names: Iterable[str]) -> TableSource:
        """The parsed table. The names that a contract asks for show where its header is."""
        wanted = self._listed or list(map(self._offer.spelled, names))
        return self._parsed.get(
            None,
            lambda: self._table(wanted),
            lambda x: self._offer.is_closed or _has_all(x, wanted),
        )

    def _table(self, wanted: Sequence[str]) -> TableSource:
        if isinstance(self._source, FileVersion):
            return self._source.read(lambda path: TableSource.read(path, wanted, self._options))
        return TableSource.read(self._source, wanted, self._options)


def for_study(
    data: Any, schema: Schema | None, batch_size: int | None, shuffle: bool | None
) -> Any:
    """A client's data as one study reads it. Only a table can be read under a schema."""
    if schema is not None and is_data_frame(data):
        data = DataFile(data)
    if hasattr(data, "for_study"):
        return data.for_study(schema, batch_size, shuffle)
    if callable(data):
        return lambda: for_study(data(), schema, batch_size, shuffle)
    if schema is not None and data is not None:
        raise TaskRefused(NO_TABLE)
    return data


def for_a_round(data: Any, expected: Type, read: tuple[str, ...] | None = None) -> Any:
    """One round's data of this type, from a `DataFile`, a loader function or a plain value.

    Of a file, only the columns that the contract is known to `read` are opened.
    """
    data = data() if callable(data) else data
    return data._bound_to(expected, read) if isinstance(data, DataFile) else data


def without_schema(columns_for: Callable[[Type], Any]) -> ColumnsFor:
    """The columns of data that is no table."""

    def checked(element: Type, schema: Schema | None, _: collections.Counter[str]) -> Any:
        if schema is not None:
            raise TaskRefused(NO_TABLE)
        return columns_for(element)

    return checked


def is_data_frame(data: Any) -> bool:
    """Whether this is a DataFrame, without importing pandas."""
    return hasattr(data, "iloc") and hasattr(data, "columns")


def _is_a_row_of_cells(element: Type) -> bool:
    """Whether a type names single cells, as an analysis does. In a pair, x is a vector."""
    return (
        isinstance(element, StructType)
        and all(element.field_names)
        and all(are_aspects(x) or (isinstance(x, TensorType) and x.shape == ()) for x in element)
    )


def _blank(shape: tuple[int, ...], declared: Type) -> Array:
    return np.full(shape, b"", object) if is_text(declared) else np.zeros(shape, np.int64)


def _has_all(table: TableSource, names: Sequence[str]) -> bool:
    return all(find_name(name, table.chosen_names) for name in names)


def _wanted(x: Sequence[str], y: Sequence[str]) -> list[str]:
    """The names that may be columns, since an entry of x may be one or stand for a value of one."""
    return [*y, *x, *(name.partition("=")[0] for name in x)] or [""]


def _chosen(arrays: Mapping[str, Array], element: Type) -> Any:
    """The arrays that a type names, or else the only one, or else x and y."""
    names = element.field_names if isinstance(element, StructType) else ()
    if names and all(names):
        if len(names) != 2 or arrays.keys() != {"x", "y"} or set(names) == {"x", "y"}:
            return {name: arrays[column_named(name, list(arrays))] for name in names}
    elif len(arrays) == 1 and not names:
        return next(iter(arrays.values()))
    if arrays.keys() == {"x", "y"}:
        return arrays["x"], arrays["y"]
    problem = f"The contract takes {element}, which does not name the file's columns."
    way_out = "For a table, give x and y. In an .npz file, name the two arrays x and y."
    raise TypeError(explain(problem, way_out))


def _with_keys(arrays: Any, element: Type) -> Any:
    """The arrays, with keys in the place of those that the type takes as keys."""
    if isinstance(arrays, dict) and isinstance(element, StructType):
        for name, field in element.items():
            if isinstance(field, StructType) and are_aspects(field):
                check_aspects(field)
                arrays = arrays | {name: array_as(arrays[name], field)}
    return arrays


def _check_named(arrays: Mapping[str, Array], x: Sequence[str]) -> None:
    if arrays.keys() != {"x", "y"} or arrays["x"].shape[1:] != (len(x),):
        shapes = {name: array.shape for name, array in arrays.items()}
        problem = f"x names {len(x)} columns, but the .npz file holds {shapes!r:.200}."
        raise ValueError(explain(problem, "It needs an array x with these columns, and one y."))


def _pair(x: Array, y: Array, element: Type) -> Any:
    """Features and labels, in the order of the element's fields if those are named x and y."""
    if not isinstance(element, StructType) or len(element) != 2:
        return x, y
    if set(element.field_names) != {"x", "y"}:
        return x, _label(y, element[0], element[1])
    label = _label(y, element["x"], element["y"])
    return {name: x if name == "x" else label for name in element.field_names}


def _label(y: Array, features: Type, declared: Type) -> Array:
    """Give a single label column an axis if the label, like the features, is declared a vector."""
    match features, declared:
        case TensorType(shape=(*rows, _)), TensorType(shape=(*same, 1)) if len(rows) == len(same):
            y = y[:, None] if y.ndim == 1 else y
    label: Array = array_as(y, declared)
    return label


def _arrays_in(path: Path) -> dict[str, Array]:
    bf16 = bfloat16()  # First, since the file may name it.
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            if not archive.files:
                raise ValueError("It holds no arrays.")
            arrays = {name: np.asarray(archive[name]) for name in archive.files}
        # NumPy loads the bfloat16 that it saved as pairs of raw bytes.
        return {name: x.view(bf16) if x.dtype == "V2" else x for name, x in arrays.items()}
    except (EOFError, ValueError, zipfile.BadZipFile) as error:
        way_out = "Save arrays of numbers or text with numpy.savez."
        raise ValueError(explain(f"{path} cannot be read: {error}", way_out)) from error
