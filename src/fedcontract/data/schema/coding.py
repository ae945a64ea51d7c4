"""One table's columns as a schema declares them, and as the `x` and `y` of a model."""

from __future__ import annotations

import collections
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract.data.schema.columns import DeclaredColumn
from fedcontract.data.schema.declaration import Schema
from fedcontract.data.spellings import MissingColumn, OutsideSchema, value_key
from fedcontract.data.tables.aspects import are_aspects, aspects_of
from fedcontract.data.tables.binding import field_of
from fedcontract.data.tables.cells import NO_NUMBER
from fedcontract.data.tables.columns import Column
from fedcontract.data.tables.offers import Offer
from fedcontract.data.tables.single_cells import as_float64, check_aspects, texts_in
from fedcontract.data.tables.sources import TableSource
from fedcontract.extras import require
from fedcontract.types.algebra import StructType, TensorType, Type
from fedcontract.types.parts import Array
from fedcontract.types.source import explain

_GAP, _OUTSIDE = -1, -2
# No category can be spelled so, since it has no control character.
_OTHER = b"\x01other"
_FLAGS = {"true": 1.0, "yes": 1.0, "1": 1.0, "false": 0.0, "no": 0.0, "0": 0.0}
_EXPECTED = {"number": "a finite number", "integer": "a whole number", "flag": "true or false"}
_MOST_SHOWN = 5

_log = logging.getLogger("fedcontract")


@attrs.frozen(eq=False)
class SchemaTable:
    """A table under a schema. A column is opened only when a type asks for it.

    Under a budget, `settled` has the columns that were read with no regard to any study. No record
    may then decide whether a read fails, or how another record is read. So a value outside the
    schema is only logged: a model does not get its row, and an analysis gets a gap or, in the place
    of a category, a value that is none of the categories. `misfits` counts those in each column.
    """

    schema: Schema
    table: TableSource
    offer: Offer
    settled: Mapping[str, Array] | None = None
    misfits: collections.Counter[str] = attrs.Factory(collections.Counter)

    def arrays_for(self, element: Type) -> Any:
        """The columns that a sequence's elements name, or else `(x, y)`, or `x` alone."""
        names = self.schema.columns_for(element)
        if isinstance(element, StructType) and self.schema.takes_cells(element):
            return {str(name): self._field(str(name), field) for name, field in element.items()}
        return self._examples(names)

    def faults(self, names: Sequence[str], *, for_model: bool = True) -> list[str]:
        """For each of these columns that a site would refuse, the message for its operator."""
        found = []
        trained = (
            self.schema.features + self.schema.labels if for_model and self.schema.labels else ()
        )
        for name in map(self.schema.column_named, names):
            try:
                (self._for_model if name in trained else self._read)(name)
            except (MissingColumn, OutsideSchema) as fault:
                found.append(str(fault))
        return found

    def _field(self, name: str, field: Type) -> Any:
        name = self.schema.column_named(name)
        declared, (values, _) = self.schema.columns[name], self._read(name)
        if declared.is_text:
            texts = [*map(str.encode, declared.categories), _OTHER, b""]
            has_twins = len(set(map(value_key, declared.categories))) < len(declared.categories)
            column = Column(np.array(texts, object)[values], is_verbatim=has_twins)
        else:
            column = Column(values, is_flag=declared.type == "flag")
        if self.settled is None:
            return field_of(name, column, field, self.table.place)
        if not (isinstance(field, StructType) and are_aspects(field)):
            return column.values
        check_aspects(field)
        return aspects_of(column, field)

    def _examples(self, names: Sequence[str]) -> Any:
        x = np.zeros((len(self.table), len(self.schema.feature_names)), np.float32)
        labels, kept, at = [], np.ones(len(x), bool), 0
        for name in names:
            values, fits = self._for_model(name)
            kept &= fits
            if name in self.schema.labels:
                labels.append(np.where(fits, values, 0))
            elif categories := self.schema.columns[name].categories:
                rows = np.flatnonzero(values >= 0)
                x[rows, at + values[rows]] = 1
                at += len(categories)
            else:
                x[:, at] = values
                at += 1
        taken = slice(None) if kept.all() else kept
        if not labels:
            return x[taken]
        _, label = self.schema.input_spec.children()
        assert isinstance(label, TensorType) and label.shape
        y = np.stack(labels, 1) if label.shape[1:] else labels[0]
        return x[taken], y[taken].astype(label.dtype)

    def _for_model(self, name: str) -> tuple[Array, Array]:
        """A column, filled and scaled or as positions among categories, and the rows to keep."""
        declared, (values, outside) = self.schema.columns[name], self._read(name)
        if declared.categories:
            values = values if declared.is_text else _positions(values, declared.categories)
            if declared.fill is not None:
                values = np.where(values == _GAP, declared.categories.index(declared.fill), values)
            gaps = (values == _GAP) & (name in self.schema.labels)
        else:
            if declared.fill is not None:
                values = np.where(np.isnan(values), declared.fill, values)
            gaps = np.isnan(values)
            with np.errstate(over="ignore"):
                values = (values - declared.mean) / declared.scale
            is_label = name in self.schema.labels and declared.type == "integer"
            large = abs(values) > (2**53 if is_label else np.finfo(np.float32).max)
            self._refuse(name, large, "a number that is too large for a model", "Correct it.")
            values, outside = np.where(large, 0, values), outside | large
        way_out = "A model needs a label in each row, so remove those rows."
        if name not in self.schema.labels:
            way_out = "A model needs a number there. Ask the study to give the column a fill."
        self._refuse(name, gaps & ~outside, "a gap", way_out)
        return values, ~(outside | gaps)

    def _read(self, name: str) -> tuple[Array, Array]:
        """A column as float64 or, if it is text, as positions, and a mask of what is outside."""
        declared, own = self.schema.columns[name], self._own(name)
        if declared.is_text:
            position = _matcher(declared.categories, self.table.is_verbatim(own))
            values = _for_each_text(self._texts(name), position, np.int64)
            outside = values == _OUTSIDE
        else:
            values, outside = _numbers(self._typed(name), declared)
        if outside.any():
            texts = [x.decode(errors="backslashreplace") for x in self._texts(name)[outside]]
            found = ", ".join(f"{x!r:.60}" for x in list(dict.fromkeys(texts))[:_MOST_SHOWN])
            expected = _EXPECTED.get(declared.type) or f"one of {list(declared.categories)!r:.300}"
            spelling = {f"{own}={texts[0][:60]}": f"{name}=VALUE"}
            way_out = (
                f"The schema takes {expected}. Correct the file, or say which value is meant: "
                f"under spellings in a site's file, or as aliases={spelling}. "
                "If it marks a gap, pass the reader option na_values."
            )
            self._refuse(name, outside, found, way_out)
        return values, outside

    def _own(self, name: str) -> str:
        columns = self.table.chosen_names if self.settled is None else list(self.settled)
        return self.offer.column(name, columns)

    def _texts(self, name: str) -> Array:
        own = self._own(name)
        return _or_refused(name, lambda: texts_in(self.table, self.offer, own))

    def _typed(self, name: str) -> Array:
        own = self._own(name)
        if self.settled is not None:
            return self.settled[own]
        recoded = self.offer.recoded.get(own)
        return _or_refused(name, lambda: (recoded or self.table.column(own)).values)

    def _refuse(self, name: str, rows: Array, found: str, way_out: str) -> None:
        if not rows.any():
            return
        problem = (
            f"Column {self._own(name)!r} has {found} in {rows.sum():,} of its {len(rows):,} rows, "
            f"first in {self.table.place(int(rows.argmax()))}."
        )
        if self.settled is None:
            raise OutsideSchema.named(name, explain(problem, way_out))
        self.misfits[name] += int(rows.sum())
        _log.warning(
            "%s %s Under a budget the server is not told. Until then a model does not get these "
            "rows, and an analysis counts them as (other) or as gaps.",
            *(problem, way_out),
        )


def _or_refused(name: str, read: Callable[[], Array]) -> Array:
    try:
        return read()
    except ValueError as error:
        raise OutsideSchema.named(name, str(error)) from None


def _matcher(categories: Sequence[str], is_verbatim: bool) -> Callable[[str], int]:
    """From a cell to its category. Its spelling matters only if two categories differ in that."""
    exact = {"": _GAP} | {text: at for at, text in enumerate(categories)}
    uses = collections.Counter(map(value_key, categories))
    loose = {value_key(x): at for x, at in exact.items() if uses[value_key(x)] == 1}
    if is_verbatim:
        return lambda text: exact.get(text, _OUTSIDE)
    return lambda text: exact.get(text.strip(), loose.get(value_key(text), _OUTSIDE))


def _numbers(values: Array, declared: DeclaredColumn) -> tuple[Array, Array]:
    """A column as float64, and a mask of what is outside, which is NaN unless it has categories."""
    if values.dtype == object:
        # A word that is no number goes the way of an infinite one.
        words = dict.fromkeys(["", *NO_NUMBER], np.nan) | (
            _FLAGS if declared.type == "flag" else {}
        )
        values = _for_each_text(values, lambda x: words.get(x.strip().lower(), np.inf), np.float64)
    numbers = as_float64(values)
    outside = np.isinf(numbers)
    numbers[outside] = np.nan
    if declared.categories:
        return numbers, outside | (_positions(numbers, declared.categories) == _OUTSIDE)
    if declared.type != "number":
        fits = (
            numbers == np.round(numbers) if declared.type == "integer" else np.isin(numbers, (0, 1))
        )
        outside |= ~fits & ~np.isnan(numbers)
    return np.where(outside, np.nan, numbers), outside


def _positions(numbers: Array, categories: Sequence[float]) -> Array:
    found = require("pandas", "tables").Index(categories, np.float64).get_indexer(numbers)
    return np.where(found >= 0, found, np.where(np.isnan(numbers), _GAP, _OUTSIDE))


def _for_each_text(texts: Array, convert: Callable[[str], Any], dtype: type[Any]) -> Array:
    codes, distinct = require("pandas", "tables").factorize(texts)
    converted = [convert(text.decode(errors="backslashreplace")) for text in distinct]
    cells: Array = np.array(converted, dtype)[codes]
    return cells
