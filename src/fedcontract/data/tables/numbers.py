"""Numbers as people and spreadsheets write them."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from typing import Any

import attrs
import numpy as np

from fedcontract.data.spellings import value_key
from fedcontract.extras import require
from fedcontract.types.parts import Array

_PLAIN_CHARACTERS = {
    **{code + 0xFEE0: code for code in range(0x21, 0x7F)},
    **str.maketrans("\u2212\u2013\u2019\u202f\u2009", "--'  "),
}
_CURRENCY = "[A-Z]{0,2}[$€£¥₹₩₽]"
_EXPONENT = r"(?:[eE][-+]?\d+)?"
_DIGITS = rf"(?:\d+(?:(?:,\d\d)*[,.'_ ]\d{{3}})*(?:[.,]\d*)?|[.,]\d+){_EXPONENT}"
_MAYBE_WHOLE = r"\s*[-+]?(?:\d+|[1-9]\d{0,2}\.\d{3})\s*"
# All that a person would call a number: (1,200.50), $5, 12 %, 3,5 kg, <0.1, '7 or TRUE.
_NUMBER = (
    rf"(?:(?:[-+(<>~'= ]|{_CURRENCY}|[A-Z]{{3}} )*{_DIGITS}"
    rf"(?:[-+)% ]|{_CURRENCY}| [A-Za-z]{{1,3}})*|(?i:true|false))"
)


class Unreadable(Exception):
    """A value that cannot be read faithfully: the value, what is wrong, and the way out."""


@attrs.frozen
class Marks:
    """The decimal and thousands marks that the user gave, and the evidence for guessing them."""

    decimal: str | None
    thousands: str | None
    # Whether 1.234 is a fraction where nothing speaks against it.
    point_is_usual: bool
    # The decimal marks that the file's columns leave no doubt about.
    in_file: Callable[[], set[str]]
    # The values that a workbook stores as numbers. They say nothing of how people type there.
    stored: Collection[str] = ()


def to_numbers(name: str, values: Any, counts: Array, marks: Marks) -> Array | None:
    """The numbers that a column's distinct values spell, or None if the column is text."""
    if (plain := plain_numbers(values, marks)) is not None:
        return plain
    bare = _without_ornaments(name, values)
    decimal = marks.decimal or {".": ",", ",": "."}.get(marks.thousands or "")
    fits = {mark: _fits(bare, mark, marks.thousands) for mark in decimal or ".,"}
    readable = np.logical_or.reduce(list(fits.values()))
    if not readable.all():
        _check_is_text(name, values, counts, readable)
        return None
    if decimal is None:
        typed = ~values.isin(marks.stored).to_numpy(bool)
        fits[","] = fits[","] & typed
        shown = _shown_by({mark: fit[typed] for mark, fit in fits.items()})
        if shown == {","}:
            _check_no_lists(name, values[~fits["."]], marks)
        open_to_both = fits["."] & fits[","] & _matches(bare, ".*[.,].*")
        if open_to_both.any():
            chosen = _decimal_mark(values[open_to_both], bare, shown, marks)
            fits = {mark: fit & (~open_to_both | (mark == chosen)) for mark, fit in fits.items()}
    digits = bare.copy()
    for mark, fit in fits.items():
        if fit.any():
            ungrouped = bare[fit].str.replace(rf"[^-+0-9A-Za-z{mark}]", "", regex=True)
            digits[fit] = ungrouped.str.replace(mark, ".", regex=False)
    return _parsed(digits.str.removeprefix("+"))


def plain_numbers(values: Any, marks: Marks) -> Array | None:
    """Parse numbers written as programs write them. None if any is not, or is ambiguous."""
    if marks.decimal not in (None, ".") or marks.thousands == ".":
        return None
    numbers = _parsed(values)
    if numbers is None or numbers.dtype.kind != "f":
        return numbers
    # Integers pass for floats beside a "+5" or a "NaN", and so does a 1.234 that means 1234.
    return None if _all_match(values, _MAYBE_WHOLE) or np.isnan(numbers).any() else numbers


def decimal_marks(values: Any) -> set[str]:
    """The decimal marks that a column of numbers leaves no doubt about."""
    fits = {mark: _fits(values, mark, None) for mark in ".,"}
    return _shown_by(fits) if (fits["."] | fits[","]).mean() > 0.5 else set()


def is_number(text: str) -> bool:
    """Whether a person would call a cell a number."""
    return bool(re.fullmatch(_NUMBER, text.strip()))


def _parsed(values: Any) -> Array | None:
    """Parse plain numbers, or return None. Integers beyond 64 bits stay Python integers."""
    arrow = require("pyarrow", "tables")
    # Arrow would also read 0x10 as an integer.
    whole = _all_match(values, r"-?\d+")
    # A cast that fails is slow, so the first value must pass.
    if not whole and not re.fullmatch(rf"-?(?:\d*\.?\d*{_EXPONENT}|(?i:inf\w*))", values.iloc[0]):
        return None
    for dtype in ("int64", "uint64") if whole else ("float64",):
        try:
            return np.array(arrow.array(values.array).cast(dtype))
        except arrow.ArrowInvalid:
            continue
    return np.array([int(value) for value in values], object) if whole else None


def _matches(values: Any, pattern: str) -> Array:
    matches: Array = values.str.fullmatch(f"(?:{pattern})").to_numpy(bool)
    return matches


def _all_match(values: Any, pattern: str) -> bool:
    compute = require("pyarrow.compute", "tables")
    texts = require("pyarrow", "tables").array(values.array)
    # The first few values usually settle it.
    return all(
        compute.all(compute.match_substring_regex(some, f"^(?:{pattern})$")).as_py()
        for some in (texts[:100], texts)
    )


def _fits(values: Any, decimal: str, thousands: str | None) -> Array:
    point = re.escape(decimal)
    groups = "|".join(map(re.escape, thousands or ",.' ".replace(decimal, "")))
    lakhs = r",\d\d|" if decimal == "." else ""
    whole = rf"\d+|[1-9]\d{{0,2}}(?:{lakhs}(?:{groups})\d{{3}})*(?:{groups})\d{{3}}"
    number = rf"(?:(?:{whole})(?:{point}\d*)?|{point}\d+){_EXPONENT}"
    return _matches(values, rf"[-+]?(?:{number}|(?i:inf|infinity))")


def _shown_by(fits: dict[str, Array]) -> set[str]:
    return {mark for mark, other in (".,", ",.") if (fits[mark] & ~fits[other]).any()}


def _decimal_mark(doubtful: Any, column: Any, in_column: set[str], marks: Marks) -> str:
    """Which mark is the decimal one in values such as 1.234 and 1,234."""
    shown = in_column or marks.in_file()
    if marks.point_is_usual and doubtful.str.contains(".", regex=False).any():
        # A program's 1.234 may stand beside a 2,5 that somebody typed, but not beside 1.234,5.
        if not column.str.contains(r"\.\d{3}[.,]").any():
            shown = shown | {"."}
    if len(shown) != 1:
        raise Unreadable(
            doubtful.iloc[0],
            "can be read in two ways",
            'Pass decimal="." if a point marks the fraction, or decimal="," if a comma does.',
        )
    return shown.pop()


def _check_no_lists(name: str, with_commas: Any, marks: Marks) -> None:
    """Refuse 1,2 in a file whose fractions have points, for it may be the answers 1 and 2."""
    if marks.point_is_usual and _all_match(with_commas, r"\d+,\d+") and "." in marks.in_file():
        raise Unreadable(
            with_commas.iloc[0],
            "may be a list or a fraction, since other columns have decimal points",
            f"Pass dtype={{{name!r}: str}} for text, or converters={{{name!r}: your_function}}.",
        )


def _without_ornaments(name: str, values: Any) -> Any:
    """The values with plain signs, and without a currency or unit that they all share."""
    values = values.copy()
    if (exotic := _matches(values, "[^A-Za-z]*[^ -~][^A-Za-z]*")).any():
        values[exotic] = [value.translate(_PLAIN_CHARACTERS) for value in values[exotic]]
    if not _matches(values[:1], r"[^\d]{0,5}\d.*").all():
        return values
    if sign := _currency_or_unit(name, values.iloc[0]):
        # A unit may hold a digit, as m2 does, so it is taken off the end alone.
        values = values.str.replace(rf"^([-(]?){re.escape(sign)} ?", r"\1", regex=True)
        values = values.str.replace(rf" ?{re.escape(sign)}(\)?)$", r"\1", regex=True)
    # An account's 2.50- is negative, but 2- may be a grade.
    negative = _matches(values, r"\([\d.,' ]+\)|[\d.,' ]+[.,]\d\d+-")
    # Brackets around every number are no sign.
    if negative.any() and not negative.all():
        values[negative] = "-" + values[negative].str.strip("()-")
    return values


def _currency_or_unit(name: str, value: str) -> str:
    """The currency beside a number, or its unit if the column's name has that too, or ""."""
    if currency := re.search(_CURRENCY, value):
        return currency[0]
    unit = re.sub(r"^[-+\d.,' ]*", "", value)
    words = re.split(r"[ _()\[\]]", value_key(name))
    # 5 % may be 5 or, as a workbook stores it, 0.05.
    return unit if value_key(unit) in words[1:] and unit != "%" else ""


def _check_is_text(name: str, values: Any, counts: Array, readable: Array) -> None:
    """Refuse a column in which half of the values, or of the distinct ones, are numbers."""
    numeric = readable | _matches(values, _NUMBER)
    if numeric.mean() < 0.5 and counts[numeric].sum() < counts.sum() / 2:
        return
    odd = ~readable & ~_matches(values, "(?i:true|false)")
    at = (odd if odd.any() else ~readable).argmax()
    value = values.iloc[at]
    way_out = (
        f"Check decimal and thousands, or pass converters={{{name!r}: your_function}}."
        if numeric[at]
        else f"If it marks a gap, pass na_values={[value]!r}."
    )
    raise Unreadable(
        value,
        "is no plain number, in a column of numbers",
        f"{way_out} If the column is text, pass dtype={{{name!r}: str}}.",
    )
