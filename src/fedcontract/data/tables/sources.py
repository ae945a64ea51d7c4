"""The columns of a DataFrame, a Parquet file, a workbook or a CSV file."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from fedcontract.data.spellings import column_named
from fedcontract.data.tables import csv_files, workbooks
from fedcontract.data.tables.cells import Cells, tidied
from fedcontract.data.tables.columns import Column, each_date_as_text, to_column, to_owners
from fedcontract.data.tables.numbers import Unreadable
from fedcontract.data.tables.options import verbatim_columns
from fedcontract.extras import require
from fedcontract.types.dtypes import is_float
from fedcontract.types.parts import Array
from fedcontract.types.source import explain, type_error

_UNCHANGED: dict[str, Any] = {"verbatim": True, "dates": False, "dayfirst": None}
_FOR_ANY_TABLE = {"dayfirst", "verbatim"}
_FOR_CELLS = _FOR_ANY_TABLE | {
    *("header", "names", "nrows", "on_bad_lines", "skipfooter", "skiprows", "usecols"),
    *("converters", "date_format", "decimal", "dtype", "parse_dates", "thousands"),
    *("false_values", "keep_default_na", "na_filter", "na_values", "true_values"),
    # pandas has these too, and they change no value.
    *("cache_dates", "dtype_backend", "engine", "float_precision", "index_col", "low_memory"),
    *("memory_map", "skip_blank_lines"),
}
_FOR_CSV = _FOR_CELLS | {
    *("comment", "compression", "delimiter", "dialect", "encoding", "encoding_errors"),
    *("lineterminator", "sep", *csv_files.QUOTING_OPTIONS),
}


@attrs.frozen(eq=False, slots=False)
class TableSource:
    """A table that has been read. Each column is converted when it is asked for."""

    # Its index holds the number of each line or row.
    _frame: Any
    _options: Mapping[str, Any]
    _cells: Cells | None = None

    @classmethod
    def read(cls, source: Any, wanted: Sequence[str], options: Mapping[str, Any]) -> TableSource:
        """Read a file or a DataFrame. A file's header is the row with the `wanted` names.

        If no names are wanted, it is the first row below any titles.
        """
        pandas = require("pandas", "tables")
        others = {name: x for name, x in options.items() if name not in _FOR_ANY_TABLE}
        if isinstance(source, pandas.DataFrame):
            _check_options("A DataFrame", options, _FOR_ANY_TABLE)
            table = cls(_numbered(source), options)
        elif not isinstance(source, str | os.PathLike):
            problem = f"Expected a DataFrame or a file's path but got {type(source).__name__}."
            raise type_error(problem)
        elif (suffix := Path(source).suffix.lower()) in (".parquet", ".pq"):
            # Without nullable types, one gap would round a column's integers.
            others = {"dtype_backend": "numpy_nullable", **others}
            table = cls(_numbered(pandas.read_parquet(Path(source), **others)), options)
        elif suffix in (".xls", ".xlsb", ".ods"):
            way_out = "Save it as .xlsx, or read it with pandas.read_excel and pass the DataFrame."
            raise ValueError(explain(f"{source} is a spreadsheet of another format.", way_out))
        elif suffix in (".xlsx", ".xlsm"):
            _check_options("A workbook", options, _FOR_CELLS | {"sheet_name"})
            frame, stored = workbooks.read_cells(Path(source), wanted, options)
            table = cls(frame, options, Cells(frame, options, stored=stored))
        else:
            _check_options("A CSV file", options, _FOR_CSV)
            frame, separator = csv_files.read_cells(Path(source), wanted, options)
            table = cls(frame, options, Cells(frame, options, separator))
        if wanted:
            column_named(wanted[0], table.all_names)
        if table._frame.empty:
            raise ValueError(explain("The table has no rows."))
        return table

    def __len__(self) -> int:
        return len(self._frame)

    @functools.cached_property
    def all_names(self) -> list[str]:
        """The columns' names."""
        return list(self._frame.columns)

    @property
    def chosen_names(self) -> list[str]:
        """The names of the columns that the options keep."""
        return self.all_names if self._cells is None else self._cells.names

    def column(self, name: str, *, as_text: bool = False) -> Column:
        """One column. `as_text` keeps a file's digits from becoming numbers."""
        cells, values, verbatim = self._cells, self._frame[name], name in self._verbatim
        try:
            if cells is not None and not verbatim:
                values = cells.typed(name, as_text=as_text)
                if cells.choice("converters", name):
                    verbatim = require("pandas", "tables").api.types.infer_dtype(values) == "string"
            dates = not verbatim and not (cells is not None and cells.is_declared_text(name))
            dayfirst = self._options.get("dayfirst")
            column = to_column(name, values, verbatim=verbatim, dates=dates, dayfirst=dayfirst)
        except Unreadable as error:
            raise self._refusal(name, *error.args) from None
        if cells is not None and is_float(column.values.dtype) and np.isnan(column.values).all():
            texts = cells.typed(name, as_text=True)
            words = to_column(name, texts, verbatim=False, dates=False, dayfirst=None).values
            if words.dtype == object and words.any():
                return attrs.evolve(column, words=words)
        return column

    def as_written(self, name: str) -> Column:
        """A column with no spelling or date rewritten. A file's cells stay text."""
        values = self._frame[name]
        if self._cells is not None and name not in self._verbatim:
            options = {**self._options, "parse_dates": None}
            values = attrs.evolve(self._cells, options=options).typed(name, as_text=True)
        return to_column(name, each_date_as_text(values), **_UNCHANGED)

    def is_verbatim(self, name: str) -> bool:
        """Whether the options make each spelling in a column a value of its own."""
        return name in self._verbatim

    def cells_of(self, name: str) -> Any:
        """A column's cells as a Series of text, or None if the source has types of its own."""
        return None if self._cells is None else self._frame[name]

    def of_rows(self, rows: Array) -> TableSource:
        """The table that has only the rows in this mask."""
        frame = self._frame[rows]
        cells = self._cells and attrs.evolve(self._cells, frame=frame)
        return TableSource(frame, self._options, cells)

    def with_a_decimal_mark(self) -> TableSource:
        """The table with a point as its decimal mark, unless the options say what the mark is."""
        if self._cells is None or self._options.get("decimal") or self._options.get("thousands"):
            return self
        options = {**self._options, "decimal": "."}
        return TableSource(self._frame, options, attrs.evolve(self._cells, options=options))

    def owners(self, name: str) -> tuple[list[str], Array]:
        """The sorted ids in a client column, and each row's position among them."""
        values, verbatim = self._frame[name], name in self._verbatim
        if self._cells is not None and self._cells.choice("converters", name):
            values, verbatim = self._cells.typed(name, as_text=True), True
        is_text = self._cells is not None and self._cells.is_declared_text(name)
        try:
            return to_owners(name, values, verbatim=verbatim, is_text=is_text)
        except Unreadable as error:
            raise self._refusal(name, *error.args) from None

    def place(self, row: int) -> str:
        """A row's place as an error message gives it, such as "line 7"."""
        return f"{self._frame.index.name} {self._frame.index[row]}"

    @functools.cached_property
    def _verbatim(self) -> set[str]:
        return verbatim_columns(self._options, self.all_names)

    def _refusal(self, name: str, value: str, cause: str, way_out: str) -> ValueError:
        texts = tidied(self._frame[name].astype("string[pyarrow]").fillna(""))
        row = (texts == value.strip()).to_numpy(bool).argmax()
        if self._cells is not None and row == 0 and "na_values" in way_out:
            way_out += f" For a row of units, pass skiprows=[{self._frame.index[0] - 1}]."
        problem = f"In column {name!r}, {value!r:.60} in {self.place(row)} {cause}."
        return ValueError(explain(problem, way_out))


def _check_options(what: str, options: Collection[str], known: Collection[str]) -> None:
    if unknown := [name for name in options if name not in known]:
        raise type_error(f"{what} takes no option {unknown[0]}, so leave it out.")


def _numbered(frame: Any) -> Any:
    """A DataFrame without its empty rows, with a named index as columns and its rows counted."""
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(named) if named else frame
    names = [str(name).strip() for name in frame.columns]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ValueError(explain(f"{names.count(twice)} columns are named {twice!r}."))
    rows = require("pandas", "tables").RangeIndex(1, len(frame) + 1, name="row")
    return frame.set_axis(names, axis="columns").set_axis(rows).dropna(how="all")
