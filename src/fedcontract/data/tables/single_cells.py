"""A table in which the value of a cell does not depend on any other row.

The usual reading guesses from whole columns: which mark is the decimal one, whether a column is
text, and which spelling is the usual one. One row could tip such a guess and so change all others,
which no noise that is made for one row would hide. Here, a table that needs a guess is refused as a
whole. After that, no request for a column can fail because of what the column holds.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from typing import Any

import numpy as np

from fedcontract.data.spellings import find_name
from fedcontract.data.tables.aspects import are_aspects, aspects_of
from fedcontract.data.tables.binding import is_text
from fedcontract.data.tables.columns import Column
from fedcontract.data.tables.offers import Offer
from fedcontract.data.tables.sources import TableSource
from fedcontract.extras import require
from fedcontract.types.algebra import StructType, Type
from fedcontract.types.parts import Array
from fedcontract.types.source import explain

_WHY = "Under a privacy budget, no row may decide how the others are read."
_OPEN_TO_BOTH_MARKS = r"(?:^|[^\d.,])\d{1,3}[.,]\d{3}(?:[^\d.,]|$)"


class SingleCells:
    """The columns on offer, or `only` some of them. Each can be had as numbers or as text."""

    def __init__(self, table: TableSource, offer: Offer, only: Collection[str] | None) -> None:
        # A column without a name is there only if some row has a value in it.
        names = [name for name in table.chosen_names if not name.startswith("Unnamed: ")]
        if offer.is_closed:
            names = []
        elif only is not None:
            found = {find_name(x, names) for name in only for x in (name, name.rpartition(".")[0])}
            names = [name for name in names if name in found]
        self.table, self.offer = table, offer
        # Numbers or text, as each column was found to be.
        self.values = {
            name: offer.recoded[name].values if name in offer.recoded else _checked(table, name)
            for name in dict.fromkeys([*names, *offer.own.values()])
        }

    def fields(self, element: Type) -> dict[str, Any]:
        """The columns that a row's type names. Numbers are float64, with NaN for a gap or text."""
        if not (isinstance(element, StructType) and all(element.field_names)):
            problem = f"The contract takes {element}, which does not name the file's columns."
            raise TypeError(explain(problem, "Give x and y."))
        return {
            str(name): self._field(self.offer.column(str(name), list(self.values)), declared)
            for name, declared in element.items()
        }

    def _field(self, name: str, declared: Type) -> Any:
        if isinstance(declared, StructType) and are_aspects(declared):
            check_aspects(declared)
            column = Column(
                texts_in(self.table, self.offer, name), is_verbatim=self.table.is_verbatim(name)
            )
            return aspects_of(column, declared)
        if is_text(declared):
            return texts_in(self.table, self.offer, name)
        return _numbers_in(self.values[name])


def texts_in(table: TableSource, offer: Offer, name: str) -> Array:
    """A column as it is written, in UTF-8 bytes, with `b""` for a gap."""
    column = offer.recoded.get(name) or table.as_written(name)
    if column.values.dtype == object:
        return column.values
    distinct, codes = np.unique(as_float64(column.values), return_inverse=True)
    texts = (
        "" if np.isnan(x) else str(bool(x) if column.is_flag else x).removesuffix(".0")
        for x in distinct.tolist()
    )
    return np.array([text.encode() for text in texts], object)[codes]


def check_aspects(declared: StructType) -> None:
    """Refuse any aspect but a cell's key. The others follow from its whole column."""
    if declared.field_names != ("key",):
        raise TypeError(f"Under a privacy budget, a column cannot be taken as {declared}.")


def as_float64(values: Array) -> Array:
    """Numbers with no trace of their column's dtype, which decides whether -0 keeps its sign."""
    numbers = values.astype(np.float64) + 0.0
    numbers[np.isnan(numbers)] = np.nan
    return numbers


def _numbers_in(values: Array) -> Array:
    return np.broadcast_to(np.nan, len(values)) if values.dtype == object else as_float64(values)


def _checked(table: TableSource, name: str) -> Array:
    values = table.column(name).values
    if values.dtype != object:
        _check_marks(table, name, numbers := as_float64(values))
        return numbers
    _check_is_text(table, name)
    _check_spellings(table, name, values)
    return values


def _check_marks(table: TableSource, name: str, numbers: Array) -> None:
    """Require that a number such as 1,234 was read as it is without a guess."""
    cells = table.cells_of(name)
    if cells is None or not (doubtful := cells.str.contains(_OPEN_TO_BOTH_MARKS)).any():
        return
    with contextlib.suppress(ValueError):
        fixed = table.with_a_decimal_mark().column(name).values
        if fixed.dtype != object and np.array_equal(as_float64(fixed), numbers, equal_nan=True):
            return
    row = int(doubtful.argmax())
    problem = f"In column {name!r}, {cells.iloc[row]!r:.60} in {table.place(row)} can be read in"
    way_out = 'Pass decimal="." if a point marks the fraction, or decimal="," if a comma does.'
    raise ValueError(explain(f"{problem} two ways. {_WHY}", way_out))


def _check_is_text(table: TableSource, name: str) -> None:
    """Refuse a column that one row may have made text: the first, or one with an odd value."""
    cells = table.cells_of(name)
    if cells is None:
        return
    usual = cells.duplicated(keep=False).to_numpy(bool, copy=True)
    usual[0] = False
    for rows in filter(np.any, (usual, np.arange(len(cells)) > 0)):
        try:
            values = table.of_rows(rows).column(name).values
        except ValueError:
            continue
        if values.dtype != object and not np.isnan(values).all():
            problem = f"Column {name!r} is text in a few rows, and numbers in others. {_WHY}"
            way_out = f"Correct those rows or, if it is text, pass dtype={{{name!r}: str}}."
            raise ValueError(explain(problem, way_out))


def _check_spellings(table: TableSource, name: str, unified: Array) -> None:
    """Refuse text that is spelled in two ways, since a contract would see two values."""
    pandas = require("pandas", "tables")
    pairs = pandas.DataFrame({"own": table.as_written(name).values, "usual": unified})
    pairs = pairs.drop_duplicates()
    if len(twins := pairs[pairs.usual.duplicated(keep=False)]):
        one, other, *_ = (x.decode() for x in twins.own[twins.usual == twins.usual.iloc[0]])
        problem = f"Column {name!r} has both {one!r:.60} and {other!r:.60}. {_WHY}"
        way_out = f"Spell them alike, or pass verbatim=[{name!r}] to keep them apart."
        raise ValueError(explain(problem, way_out))
