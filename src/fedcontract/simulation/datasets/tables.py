"""Federated data from a table that has a column of client ids."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from fedcontract.extras import require
from fedcontract.simulation.datasets.csv_files import read_csv
from fedcontract.simulation.datasets.in_memory import ArrayClientData
from fedcontract.simulation.datasets.table_columns import to_column, to_owners
from fedcontract.types.parts import Array
from fedcontract.types.source import explain, type_error

_MOST_CATEGORIES = 1000


def from_table(frame_or_path: Any, client_column: str, **reader_options: Any) -> Table:
    """One client for each value of `client_column`, whose elements are its rows, as dicts.

    The table is a DataFrame, a Parquet file (`.parquet` or `.pq`) or a CSV file, and
    `reader_options` go to `pandas.read_parquet` or `pandas.read_csv`. What cannot be read
    faithfully raises a `ValueError` that names the option to pass.
    """
    frame = _checked_frame(frame_or_path, client_column, reader_options, holds_ids=True)
    ids, owners = to_owners(str(client_column), frame[str(client_column)])
    own_ids = np.array([client.encode() for client in ids], object)[owners]
    columns = {
        name: own_ids if name == str(client_column) else to_column(name, frame[name])
        for name in frame.columns
    }
    offsets = np.r_[0, np.cumsum(np.bincount(owners))]
    return Table(ids, columns, offsets, np.argsort(owners, kind="stable"))


def columns_of(
    frame_or_path: Any, needed: str, text: Sequence[str], options: Mapping[str, Any]
) -> dict[str, Array]:
    """The columns of one client's own table.

    In a CSV file, `needed` shows where the header is, and the columns in `text` stay as written.
    """
    is_path = isinstance(frame_or_path, str | os.PathLike)
    chosen = options.get("dtype", {})
    if is_path and not _is_parquet(Path(frame_or_path)) and isinstance(chosen, Mapping):
        options = {**options, "dtype": {**dict.fromkeys(text, str), **chosen}}
    frame = _checked_frame(frame_or_path, needed, options, holds_ids=False)
    return {name: to_column(name, frame[name]) for name in frame.columns}


class Examples(ArrayClientData):
    """Pairs `(x, y)`. `feature_names` names the entries of `x`, and `class_names` a coded `y`."""

    feature_names: tuple[str, ...]
    class_names: tuple[str, ...] | None

    def _only(self, client_ids: list[str]) -> Examples:
        rows = cast(ArrayClientData, super()._only(client_ids))
        part = Examples(client_ids, self._columns, rows._offsets, rows._order)
        part.feature_names, part.class_names = self.feature_names, self.class_names
        return part


class Table(ArrayClientData):
    """Clients whose elements are the rows of a table."""

    def examples(
        self,
        x: Sequence[str],
        y: str | Sequence[str],
        *,
        fill: float | Mapping[str, float] | None = None,
    ) -> Examples:
        """The same clients with an `(x, y)` pair for each row, ready for `simulation.train`.

        `x` is a float32 vector, with an entry for each numeric column and a one-hot entry for each
        value of a text column. A gap in a numeric feature needs `fill`: a number, or one for each
        column. `y` is a column's name, for a scalar label, or a list of names, for a float32
        vector. Text in it becomes its position in `class_names`, and a gap is refused.
        """
        x, targets = ([names] if isinstance(names, str) else list(names) for names in (x, y))
        fills = fill if isinstance(fill, Mapping) else dict.fromkeys(x, fill)
        check_columns([*x, *targets, *fills], list(self._columns))
        if not x or not targets or set(x) & set(targets):
            raise ValueError(explain(f"x and y each need a column, and x cannot hold y, {y!r}."))
        features = [_features(name, self._columns[name], fills.get(name)) for name in x]
        classes, columns = zip(
            *(_labels(name, self._columns[name]) for name in targets), strict=True
        )
        if len(targets) > 1 and any(classes):
            raise ValueError(explain(f"Several columns in y must all be numeric, unlike {y!r}."))
        labels = columns[0] if isinstance(y, str) else np.stack(columns, 1).astype(np.float32)
        pairs = np.concatenate([values for _, values in features], axis=1), labels
        examples = Examples(self.client_ids, pairs, self._offsets, self._order)
        examples.feature_names = tuple(name for names, _ in features for name in names)
        examples.class_names = classes[0]
        return examples

    def _only(self, client_ids: list[str]) -> Table:
        part = cast(ArrayClientData, super()._only(client_ids))
        return Table(client_ids, self._columns, part._offsets, part._order)


def _checked_frame(source: Any, needed: str, options: Mapping[str, Any], *, holds_ids: bool) -> Any:
    frame = _frame(source, needed, options, holds_ids).dropna(how="all")
    names = [str(name) for name in frame.columns]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ValueError(explain(f"{names.count(twice)} columns are named {twice!r}."))
    check_columns([str(needed)], names)
    if frame.empty:
        raise ValueError(explain("The table has no rows."))
    return frame.set_axis(names, axis="columns")


def _frame(source: Any, needed: str, options: Mapping[str, Any], holds_ids: bool) -> Any:
    pandas = require("pandas", "tables")
    if isinstance(source, pandas.DataFrame):
        if options:
            raise type_error(f"A DataFrame is read already, so leave out {', '.join(options)}.")
        frame = source
    elif not isinstance(source, str | os.PathLike):
        raise type_error(f"Expected a DataFrame or a file's path but got {type(source).__name__}.")
    elif _is_parquet(path := Path(source)):
        # Without nullable types, one gap would round a column's integers.
        frame = pandas.read_parquet(path, **{"dtype_backend": "numpy_nullable", **options})
    elif path.suffix.lower() in (".xls", ".xlsx", ".ods"):
        way_out = "Read it with pandas.read_excel, and pass the DataFrame."
        raise ValueError(explain(f"{path} is a spreadsheet, not CSV or Parquet.", way_out))
    else:
        return read_csv(path, needed, options, holds_ids=holds_ids)
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return (frame.reset_index(named) if named else frame).reset_index(drop=True)


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def check_columns(wanted: Sequence[str], names: Sequence[str]) -> None:
    """Refuse a name that the table lacks."""
    for name in wanted:
        if name not in names:
            raise ValueError(explain(f"There is no column {name!r} among {names!r:.300}."))


def _features(name: str, column: Array, fill: float | None) -> tuple[list[str], Array]:
    if column.dtype == object:
        categories, codes = _categories(column)
        if len(categories) > _MOST_CATEGORIES:
            problem = f"Column {name!r} is text with {len(categories)} different values."
            way_out = f"At most {_MOST_CATEGORIES} are one-hot encoded. Turn it into numbers first."
            raise ValueError(explain(problem, way_out))
        one_hot = codes[:, None] == np.arange(len(categories))
        return [f"{name}={category}" for category in categories], one_hot.astype(np.float32)
    values = _float32(name, column)
    if (gaps := np.isnan(values)).any():
        if fill is None:
            problem = f"Column {name!r} has a gap in {gaps.sum()} of its {len(gaps)} rows."
            raise ValueError(explain(problem, f"Pass fill=0, or fill={{{name!r}: value}}."))
        values[gaps] = fill
    return [name], values[:, None]


def _labels(name: str, column: Array) -> tuple[tuple[str, ...] | None, Array]:
    gaps = column == b"" if column.dtype == object else np.isnan(column)
    if gaps.any():
        problem = f"Column {name!r} has no label in {gaps.sum()} of its {len(gaps)} rows."
        raise ValueError(explain(problem, "Remove those rows from the table."))
    if column.dtype == object:
        return _categories(column)
    return None, _float32(name, column) if column.dtype.kind == "f" else column.astype(np.int64)


def _categories(column: Array) -> tuple[tuple[str, ...], Array]:
    """The sorted values of a text column, and each row's position among them: -1 for a gap."""
    codes, values = require("pandas", "tables").factorize(column, sort=True)
    if values[0] == b"":
        codes, values = codes - 1, values[1:]
    return tuple(value.decode(errors="backslashreplace") for value in values), codes


def _float32(name: str, column: Array) -> Array:
    with np.errstate(over="ignore"):
        values = column.astype(np.float32)
    if (infinite := np.isinf(values)).any():
        problem = f"Column {name!r} holds {column[infinite][0]}, which is not a finite float32."
        raise ValueError(explain(problem))
    return values
