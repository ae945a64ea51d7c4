"""A file's cells, which are text, as columns of numbers, truth values or text."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract.data.tables.dates import in_iso
from fedcontract.data.tables.formula_errors import FORMULA_ERRORS
from fedcontract.data.tables.numbers import (
    Marks,
    Unreadable,
    decimal_marks,
    plain_numbers,
    to_numbers,
)
from fedcontract.data.tables.options import chosen_columns, has_usual_gaps
from fedcontract.extras import require
from fedcontract.types.dtypes import is_float
from fedcontract.types.parts import Array

_GAPS = ["#N/A", "#NA", "<NA>", "N/A", "NA", "NULL", "NaN", "None", "n/a", "nan", "null"]
# Among numbers, a word's case and a formula's failure leave no doubt that the value is missing.
NO_NUMBER = [
    *map(str.lower, [*_GAPS, *FORMULA_ERRORS]),
    *("-nan", "#n/a n/a", "1.#ind", "-1.#ind", "1.#qnan", "-1.#qnan"),
]
_RETYPING_OPTIONS = {"dtype", "false_values", "parse_dates", "true_values"}


@attrs.frozen(eq=False, slots=False)
class Cells:
    """A DataFrame of text, and the reader options that say how to understand it."""

    frame: Any
    options: Mapping[str, Any]
    separator: str = ","
    # For each column of a workbook, the texts that stand for stored numbers.
    stored: Mapping[str, Collection[str]] = attrs.Factory(dict)

    @functools.cached_property
    def names(self) -> list[str]:
        """The columns that `usecols` keeps, without those that have neither name nor value."""
        chosen = self.options.get("usecols")
        kept = self.frame.columns if chosen is None else self._named(chosen)
        index = self.options.get("index_col")
        index = self._named([index] if type(index) is int else [])
        return [
            name
            for name in self.frame
            if name in kept
            and not (
                name.startswith("Unnamed: ")
                and (name in index or self.frame[name].str.strip().eq("").all())
            )
        ]

    def choice(self, option: str, name: str) -> Any:
        """An option's value for one column, whether it was given for all columns or by column."""
        chosen = self.options.get(option)
        return self._by_column[option].get(name) if isinstance(chosen, Mapping) else chosen

    def is_declared_text(self, name: str) -> bool:
        """Whether `dtype` makes a column text."""
        dtype = self.choice("dtype", name)
        parse = require("pandas", "tables").api.types.pandas_dtype
        return dtype is not None and parse(dtype).kind in "OSU"

    def typed(self, name: str, *, as_text: bool) -> Any:
        """A column as a Series of the type that its cells, or the options, give it."""
        pandas, written = require("pandas", "tables"), self.frame[name]
        if convert := self.choice("converters", name):
            return written.astype(object).map(convert)
        declared = self._declared_gaps(name)
        if not (as_text or declared or self.options.keys() & _RETYPING_OPTIONS):
            if (numbers := plain_numbers(written, self._marks)) is not None:
                return pandas.Series(numbers, written.index, copy=False)
        codes, distinct = written.factorize()
        values = tidied(pandas.Series(distinct))
        gaps = values.isin(["", *map(str, declared)]).to_numpy(bool)
        if self._is_parsed_as_dates(name):
            gaps = gaps | values.isin(_GAPS).to_numpy(bool)
            dates = self._dates(name, values.mask(gaps, ""))
            return pandas.Series(dates.array.take(codes), written.index)
        if not as_text and not self.is_declared_text(name):
            column = self._numbers(name, values, np.bincount(codes), gaps, declared)
            if column is not None:
                return pandas.Series(column.take(codes), written.index)
        if declared and has_usual_gaps(self.options):
            gaps = gaps | values.isin(_GAPS).to_numpy(bool)
        return pandas.Series(values.mask(gaps, "").array.take(codes), written.index)

    def _numbers(
        self, name: str, values: Any, counts: Array, gaps: Array, declared: Sequence[Any]
    ) -> Any:
        """A column's distinct values as a pandas array, or None if they are text."""
        pandas, lower = require("pandas", "tables"), values.str.lower()
        known = ~(gaps | (lower.isin(NO_NUMBER).to_numpy(bool) & has_usual_gaps(self.options)))
        true, false = (
            (lower.eq(word) | values.isin(self.options.get(f"{word}_values") or [])).to_numpy(bool)
            for word in ("true", "false")
        )
        if not known.any():
            return pandas.array(np.full(len(values), np.nan))
        if (true | false)[known].all():
            return pandas.arrays.BooleanArray(true, ~known)
        marks = attrs.evolve(self._marks, stored=self.stored.get(name, ()))
        numbers = to_numbers(name, values[known], counts[known], marks)
        if (dtype := self.choice("dtype", name)) is not None:
            numbers = _as_type(values[known], numbers, dtype)
        if numbers is None:
            return None
        # The gap 0 is also the gap 0.0.
        placeholders = pandas.to_numeric(pandas.Series(declared, dtype=object), errors="coerce")
        places = np.where(np.isin(numbers, placeholders), -1, np.arange(len(numbers)))
        everywhere = np.full(len(values), -1)
        everywhere[known] = places
        exact = pandas.array(numbers, object if numbers.dtype == object else None)
        return exact.take(everywhere, allow_fill=True)

    def _is_parsed_as_dates(self, name: str) -> bool:
        chosen = self.options.get("parse_dates")
        return isinstance(chosen, Iterable) and name in self._named(chosen)

    def _dates(self, name: str, values: Any) -> Any:
        """The values, with each date that pandas can parse rewritten in ISO 8601."""
        form, dayfirst = self.choice("date_format", name), self.options.get("dayfirst")
        rest = values != ""
        if form in (None, "mixed") and rest.any():
            # pandas would guess the order for each value, and swap even that of 2024-04-03.
            values[rest] = in_iso(values[rest], dayfirst)
            rest &= ~values.str.match(r"\d{4}-\d\d-\d\d")
        year_first = values.str.match(r"\d{4}[-/. ]|(?:19|20)\d\d[01]\d[0-3]\d") & (
            form in (None, "mixed")
        )
        parse = require("pandas", "tables").to_datetime
        for some, swap in ((rest & year_first, False), (rest & ~year_first, bool(dayfirst))):
            with contextlib.suppress(ValueError):
                dates = parse(values[some].astype(object), format=form, dayfirst=swap)
                values[some] = dates.astype(str).where(dates.notna(), "")
        return values

    def _declared_gaps(self, name: str) -> list[Any]:
        chosen = self.choice("na_values", name)
        if chosen is None or not self.options.get("na_filter", True):
            return []
        return [chosen] if np.isscalar(chosen) else list(chosen)

    @functools.cached_property
    def _by_column(self) -> dict[str, dict[str | None, Any]]:
        return {
            option: {name: value for key, value in chosen.items() for name in self._named([key])}
            for option, chosen in self.options.items()
            if isinstance(chosen, Mapping)
        }

    @functools.cached_property
    def _marks(self) -> Marks:
        @functools.cache
        def in_file() -> set[str]:
            names = (name for name in self.names if not self.is_declared_text(name))
            cells = ((name, self.frame[name].drop_duplicates().str.strip()) for name in names)
            typed = (x[~x.isin(["", *self.stored.get(name, ())])] for name, x in cells)
            return set().union(*(decimal_marks(x) for x in typed if len(x)))

        decimal, thousands = self.options.get("decimal"), self.options.get("thousands")
        return Marks(decimal, thousands, self.separator != ";", in_file)

    def _named(self, chosen: Any) -> Collection[str | None]:
        return chosen_columns(chosen, list(self.frame.columns))


def tidied(texts: Any) -> Any:
    """Strip texts, and normalise their accents and non-breaking spaces."""
    texts = texts.str.strip()
    if (exotic := texts.str.contains("[^\t-~]").to_numpy(bool)).any():
        composed = texts[exotic].astype(object).str.normalize("NFC")
        texts[exotic] = composed.str.replace("\u00a0", " ").str.strip(" \0").tolist()
    return texts


def _as_type(values: Any, numbers: Array | None, dtype: Any) -> Array:
    """Numbers in the dtype that the user gave, which must hold them."""
    dtype = require("pandas", "tables").api.types.pandas_dtype(dtype)
    dtype = getattr(dtype, "numpy_dtype", dtype)
    fits = np.zeros(len(values), bool)
    if numbers is not None:
        with np.errstate(all="ignore"):
            cast = numbers.astype(float if numbers.dtype == object else numbers.dtype).astype(dtype)
        if is_float(dtype) or (fits := cast == numbers).all():
            return cast
    raise Unreadable(values.iloc[fits.argmin()], f"is no {dtype}", "Pass another dtype.")
