"""Federated data from a table that has a column of client ids."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract.data.in_memory import ArrayClientData
from fedcontract.data.spellings import column_named, find_name, listed, usual_spellings, value_key
from fedcontract.data.tables.binding import field_of
from fedcontract.data.tables.codes import Coding, Examples
from fedcontract.data.tables.columns import MOST_CATEGORIES, NO_ANSWER, Column, conformed
from fedcontract.data.tables.sources import TableSource
from fedcontract.extras import require
from fedcontract.types.algebra import StructType, Type
from fedcontract.types.dtypes import is_float
from fedcontract.types.parts import Array
from fedcontract.types.source import explain, type_error


def from_table(frame_or_path: Any, client_column: str, **reader_options: Any) -> Table:
    """One client for each value of `client_column`, whose elements are its rows, as dicts.

    The table is a DataFrame, a Parquet file (`.parquet` or `.pq`), a workbook (`.xlsx`) or a CSV
    file. A file's layout and spellings are found from the file, unless `reader_options`, which
    have pandas's names, say otherwise. What could be read in two ways raises a `ValueError` that
    names the line, the value and the option to pass.
    """
    asked = str(client_column)
    source = TableSource.read(frame_or_path, [asked], reader_options)
    found = column_named(asked, source.all_names)
    ids, owners = source.owners(found)
    own_ids = np.array([client.encode() for client in ids], object)[owners]
    names = source.chosen_names if found in source.chosen_names else [*source.chosen_names, found]
    columns = {
        new: Column(own_ids, is_verbatim=True) if name == found else _worded(source.column(name))
        for name, new in zip(names, _respelled(names, found, asked), strict=True)
    }
    return Table(columns)._dealt(ids, owners)


class Table(ArrayClientData):
    """Clients whose elements are the rows of a table."""

    def __init__(self, columns: Mapping[str, Column], like: Table | None = None) -> None:
        super().__init__({name: column.values for name, column in columns.items()}, like)
        self._named = columns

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
        x, targets = listed(x), listed(y)
        fills = fill if isinstance(fill, Mapping) else dict.fromkeys(x, fill)
        own = {name: column_named(name, list(self._named)) for name in [*x, *targets, *fills]}
        if not x or not targets or {own[name] for name in x} & {own[name] for name in targets}:
            raise ValueError(explain(f"x and y each need a column, and x cannot hold y, {y!r}."))
        columns = {name: self._named[found] for name, found in own.items()}
        fills = {own[name]: value for name, value in fills.items()}
        features = [_features(name, columns[name], fills.get(own[name])) for name in x]
        classes, labels = zip(*(_labels(name, columns[name]) for name in targets), strict=True)
        if len(targets) > 1 and any(classes):
            raise ValueError(explain(f"Several columns in y must all be numeric, unlike {y!r}."))
        pairs = (
            np.concatenate([values for _, values in features], axis=1),
            labels[0] if isinstance(y, str) else np.stack(labels, 1).astype(np.float32),
        )
        coding = Coding(
            features=tuple(entry for entries, _ in features for entry in entries),
            targets=tuple(targets),
            classes=classes[0],
            label_dtype=pairs[1].dtype,
            verbatim=frozenset(name for name, column in columns.items() if column.is_verbatim),
            empty=frozenset(name for name in x if _is_empty(columns[name])),
            fills=tuple(
                (name, value)
                for name in x
                if (value := fills.get(own[name])) is not None and _is_none(columns[name].values)
            ),
        )
        examples = Examples(pairs, coding, like=self)
        examples._deal = self._deal
        return examples

    def _fitted(self, element: Type) -> dict[str, Any]:
        """The columns that the type names, as a site's file would give them."""
        if not isinstance(element, StructType) or not all(element.field_names) or not len(element):
            problem = f"The computation takes {element}, which does not name the table's columns."
            raise type_error(problem, "Name them in its type, or pass table.examples(x, y).")
        if (own := self._last_fitted.get(element)) is None:
            fields = {}
            for name, declared in zip(map(str, element.field_names), element, strict=True):
                column = self._named[column_named(name, list(self._named))]
                fields[name] = field_of(name, column, declared, lambda row: f"row {row + 1}")
            own = ArrayClientData(fields, like=self)._fitted(element)
            self._last_fitted.clear()
            self._last_fitted[element] = own
        return own

    @functools.cached_property
    def _last_fitted(self) -> dict[Type, dict[str, Any]]:
        """The rounds of one analysis ask for the same columns again and again."""
        return {}

    def _like(self, other: Table) -> Table:
        """This table with the other's column names, order, dtypes and spellings, where possible."""
        if other._named is self._named:
            return self
        rest, columns = dict(self._named), {}
        for name, model in other._named.items():
            if (own := find_name(name, rest)) is not None:
                columns[name] = _column_like(rest.pop(own), model)
        return Table(columns | rest, like=self)


def _respelled(names: Sequence[str], found: str, asked: str) -> list[str]:
    """The columns' names, changed to the letter case in which the client column was requested."""
    for change in (str, str.lower, str.upper, str.title):
        if change(found) == asked and len(set(map(change, names))) == len(names):
            return list(map(change, names))
    return [asked if name == found else name for name in names]


def _worded(column: Column) -> Column:
    return Column(column.words) if column.words is not None and _is_none(column.words) else column


def _is_none(values: Array) -> bool:
    return values.dtype == object and all(value in NO_ANSWER for value in values)


def _column_like(column: Column, model: Column) -> Column:
    if column.words is not None and model.values.dtype == object:
        column = Column(column.words)
    values = conformed(column.values, model.values.dtype)
    if values.dtype == model.values.dtype == object and not model.is_verbatim:
        factorize = require("pandas", "tables").factorize
        (codes, own), (_, theirs) = factorize(values), factorize(model.values)
        if len(theirs) <= MOST_CATEGORIES:
            exact, spellings = set(theirs), {value_key(_decoded(text)): text for text in theirs}
            own = [x if x in exact else spellings.get(value_key(_decoded(x)), x) for x in own]
            values = np.array(own, object)[codes]
    return attrs.evolve(column, values=values)


def _features(
    name: str, column: Column, fill: float | None
) -> tuple[list[tuple[str, str | None]], Array]:
    if column.values.dtype == object:
        categories, codes = _categories(column)
        if len(categories) > MOST_CATEGORIES:
            problem = f"Column {name!r} is text with {len(categories)} different values."
            way_out = f"At most {MOST_CATEGORIES} are one-hot encoded. Turn it into numbers first."
            raise ValueError(explain(problem, way_out))
        one_hot = codes[:, None] == np.arange(len(categories))
        return [(name, category) for category in categories], one_hot.astype(np.float32)
    values = _float32(name, column.values)
    if (gaps := np.isnan(values)).any():
        if fill is None:
            problem = f"Column {name!r} has a gap in {gaps.sum()} of its {len(gaps)} rows."
            raise ValueError(explain(problem, f"Pass fill=0, or fill={{{name!r}: value}}."))
        values[gaps] = fill
    return [(name, None)], values[:, None]


def _labels(name: str, column: Column) -> tuple[tuple[str, ...] | None, Array]:
    values = column.values
    classes, codes = _categories(column) if values.dtype == object else (None, values)
    if (gaps := np.isnan(values) if classes is None else codes < 0).any():
        problem = f"Column {name!r} has no label in {gaps.sum()} of its {len(gaps)} rows."
        raise ValueError(explain(problem, "Remove those rows from the table."))
    if is_float(values.dtype) and not column.is_flag:
        return None, _float32(name, values)
    return classes, codes.astype(np.int64)


def _categories(column: Column) -> tuple[tuple[str, ...], Array]:
    """The values of a text column, and each row's position among them: -1 for a gap.

    Their order takes no account of how a table happens to spell them.
    """
    codes, distinct = require("pandas", "tables").factorize(column.values)
    texts = [_decoded(value) for value in distinct]
    if not column.is_verbatim:
        usual = usual_spellings(texts, np.bincount(codes))
        texts = [usual[value_key(text)] for text in texts]
    names = sorted(set(texts) - {""}, key=lambda text: (value_key(text), text))
    places = {name: at for at, name in enumerate(names)}
    return tuple(names), np.array([places.get(text, -1) for text in texts])[codes]


def _decoded(text: bytes) -> str:
    return text.decode(errors="backslashreplace")


def _is_empty(column: Column) -> bool:
    values = column.values
    gaps = values == b"" if values.dtype == object else np.isnan(values)
    return column.words is None and bool(gaps.all())


def _float32(name: str, column: Array) -> Array:
    with np.errstate(over="ignore"):
        values = column.astype(np.float32)
    if (infinite := np.isinf(values)).any():
        problem = f"Column {name!r} holds {column[infinite][0]}, which is not a finite float32."
        raise ValueError(explain(problem))
    return values
