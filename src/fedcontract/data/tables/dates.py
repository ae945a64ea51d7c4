"""Dates as people and spreadsheets write them, in one spelling: ISO 8601."""

from __future__ import annotations

import datetime
import re
from typing import Any

import numpy as np

from fedcontract.data.tables.numbers import Unreadable
from fedcontract.extras import require

_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[A-Za-z]*\.?"
_YEAR = r"(?:1[89]|2[01])\d\d"
_YEAR_LAST = rf"(\d\d?)([-/.])(\d\d?)[-/.]{_YEAR}"
_DAY = (
    rf"{_YEAR}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]{_YEAR}"
    rf"|\d\d?\.?[- ]?{_MONTH}[- ]?{_YEAR}|{_MONTH} \d\d?,? {_YEAR}"
)
_DAY_OR_MONTH = r"(?:0?[1-9]|[12]\d|3[01])"
_MOMENT = (
    rf"^ *(?P<day>{_DAY})(?:(?:T|,? +)(?P<minute>(?:[01]?\d|2[0-3]):[0-5]\d)(?P<second>:[0-5]\d)?"
    r"(?P<fraction>\.\d+)? ?(?P<half>[AaPp][Mm])? ?(?P<zone>Z|UTC|[-+][01]\d(?::?[0-5]\d)?)?)? *$"
)
_USUAL = r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d)?(?:Z|\+00:00)?)?"


def in_iso(values: Any, dayfirst: bool | None) -> Any:
    """Rewrite the dates among a column's distinct texts, unless most texts are other codes.

    Midnight is left out, and a time with an offset is moved to UTC.
    """
    if values.str.fullmatch(_USUAL).all():
        # What programs write needs no parsing.
        moments = values.str.replace(" ", "T", regex=False)
        local = moments.str.removesuffix("Z").str.removesuffix("+00:00")
        is_utc = local != moments
        if (no_seconds := local.str.len() == len("2024-01-31T12:00")).any():
            local = local.mask(no_seconds, local + ":00")
        return local.str.removesuffix("T00:00:00").mask(is_utc, local + "+00:00")
    written, values = values, _with_centuries(values, dayfirst)
    dated = values.str.match(f" *(?:{_DAY})").sum()
    if not dated or dated < values.str.contains(r"\d").sum() / 2:
        return written
    arrow, compute = require("pyarrow", "tables"), require("pyarrow.compute", "tables")
    found = compute.extract_regex(arrow.array(values), _MOMENT)
    is_date = np.array(found.is_valid())
    fields = arrow.table({"parts": found.drop_null()}).flatten().columns
    day, minute, second, fraction, half, zone = (
        type(values)(field, dtype=values.dtype) for field in fields
    )
    orders = {dayfirst} if dayfirst is not None else _orders(day.unique())
    try:
        start = (
            _each(day, lambda text: _day(text, orders), "M8[m]")
            + _each(minute + half, _minutes, "m8[m]")
            - _each(zone, _offset, "m8[m]")
        )
    except Unreadable as error:
        part, *explanation = error.args
        whole = written[values.str.contains(part, regex=False)]
        raise Unreadable(whole.iloc[0], *explanation) from None
    moments = type(values)(arrow.array(start.astype("M8[s]")).cast("string"), dtype=values.dtype)
    moments = (
        moments.str.removesuffix(":00").str.replace(" ", "T", regex=False)
        + second.where(second != "", ":00")
        + fraction.str.rstrip("0").str.rstrip(".")
        + zone.where(zone == "", "+00:00")
    )
    values = written.copy()
    # What only looks like a date, as 2024-02-30 does, stays as it is.
    is_date[is_date] = moments.notna()
    values[is_date] = moments.dropna().str.removesuffix("T00:00:00").array
    return values


def _with_centuries(values: Any, dayfirst: bool | None) -> Any:
    """Expand two-digit years as Excel does, to the years from 1930 to 2029."""
    if not values.str.match(r" *\d\d?[-/. ]").any():
        return values
    is_dated = dayfirst is not None or values.str.match(f" *(?:{_DAY})").any()
    # Among no other dates, 1.2.10 and 10-12-14 are more likely codes, as is all beside 50/60/70.
    if not is_dated and values.str.match(r" *(?:\d\d?/)?(?:3[2-9]|[4-9]\d|00?)/").any():
        return values
    marks = "-/." if is_dated else "/"
    starts = [rf"{_DAY_OR_MONTH}\{mark}{_DAY_OR_MONTH}\{mark}" for mark in marks]
    for mark, start in zip(marks, starts, strict=True):
        short = values.str.fullmatch(rf" *{start}\d\d(?:,? .*)?")
        if dayfirst is None and short.any() and values.str.match(rf" *{_YEAR}\{mark}").any():
            way_out = "Write the whole year or, if it comes last, pass dayfirst=True or False."
            raise Unreadable(values[short].iloc[0], "may begin or end with its year", way_out)
    start = "|".join([*starts, rf"\d\d?[- ]{_MONTH}[- ]"])
    for century, year in (("20", r"[0-2]\d"), ("19", r"[3-9]\d")):
        short_year = rf"^( *(?:{start}))({year}(?:,? .*)?)$"
        # The bar keeps the century's digits out of the group's number.
        values = values.str.replace(short_year, rf"\1|{century}\2", regex=True)
    return values.str.replace("|", "", regex=False)


def _each(texts: Any, function: Any, dtype: str) -> Any:
    """Apply a function to each text, calling it once for each distinct text."""
    codes, distinct = texts.factorize()
    return np.array([function(text) for text in distinct], dtype)[codes]


def _orders(days: Any) -> set[bool]:
    """The values of `dayfirst` that dates with a number above 12 prove."""
    matches = filter(None, (re.fullmatch(_YEAR_LAST, day) for day in days))
    pairs = [(int(match[1]), int(match[3])) for match in matches]
    return {first > 12 for first, second in pairs if max(first, second) > 12}


def _day(text: str, orders: set[bool]) -> datetime.date | None:
    dayfirst = False
    if match := re.fullmatch(_YEAR_LAST, text):
        first, second = int(match[1]), int(match[3])
        # Nobody who writes dots puts the month first.
        orders = orders or ({True} if match[2] == "." else orders)
        if len(orders) != 1 and first != second and max(first, second) <= 12:
            way_out = "Pass dayfirst=True if the day comes first, or dayfirst=False."
            raise Unreadable(text, "can be read as two dates", way_out)
        dayfirst = True in orders
    try:
        day: datetime.date = require("dateutil.parser", "tables").parse(text, dayfirst=dayfirst)
    except ValueError:
        return None
    return day


def _minutes(clock: str) -> int:
    hour, minute = map(int, re.findall(r"\d+", clock) or (0, 0))
    if clock.lower().endswith("m"):
        hour = hour % 12 + 12 * clock.lower().endswith("pm")
    return hour * 60 + minute


def _offset(zone: str) -> int:
    digits = re.sub(r"\D", "", zone).ljust(4, "0")
    return (int(digits[:2]) * 60 + int(digits[2:])) * (-1 if zone.startswith("-") else 1)
