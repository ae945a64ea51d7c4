"""Noticing numbers that a CSV reader took for text, or for other numbers."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from fedcontract.types.source import explain

_SPACES = " \u00a0\u202f\u2009"
_GROUP_MARKS = f",.'\u2019_{_SPACES}"
_CURRENCY = "[A-Z]{0,2}[$€£¥₹₩₽]"
_SIGN = "[-+\u2212\u2013]"
_DIGITS = rf"(?:\d+(?:(?:,\d\d)*[{_GROUP_MARKS}]\d{{3}})*(?:[.,]\d*)?|[.,]\d+)(?:[eE][-+]?\d+)?"
_PLAIN = r"\s*[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?\s*"
# A number as people and spreadsheets write it: (1,200.50), $5, 12 %, 3,5 kg, <0.1, '7 or TRUE.
_NUMBER = (
    rf"(?:[(<>~'={_SPACES}]|{_SIGN}|{_CURRENCY}|[A-Z]{{3}}[{_SPACES}])*{_DIGITS}"
    rf"(?:[)%{_SPACES}]|{_SIGN}|{_CURRENCY}|[{_SPACES}][A-Za-z]{{1,3}})*|(?i:true|false) *"
)


def check_is_text(name: Any, values: Any) -> None:
    """Refuse a column of text in which half of the values, or of the distinct ones, are numbers."""
    counts = values.value_counts(sort=False)
    distinct = counts.index.to_series()
    numeric = distinct.str.fullmatch(f"(?:{_NUMBER})").to_numpy(bool)
    if not numeric.any() or (numeric.mean() < 0.5 and counts[numeric].sum() < len(values) / 2):
        return
    odd = distinct[numeric & ~distinct.str.fullmatch(f"(?:{_PLAIN}|(?i:true|false))")]
    value = next(iter([*odd[:1], *distinct[~numeric][:1], *distinct[:1]]))
    if len(odd):
        way_out = _way_to_read(name, odd)
    elif not numeric.all():
        way_out = f"If it marks a gap, pass na_values={[value]!r}."
    else:
        way_out = "The column's numbers are too long, or do not match decimal and thousands."
    raise ValueError(
        explain(
            f"Column {name!r} holds numbers, but {_cell(values, value)} would turn it into text.",
            f"{way_out} If the column is text, pass dtype={{{name!r}: str}}.",
        )
    )


def check_marks(name: Any, written: Any, options: Mapping[str, Any]) -> None:
    """Refuse numbers whose point or comma may not mean what the reader took it to."""
    if mark := options.get("thousands"):
        # pandas drops the mark wherever it stands, and so reads 1,5 as 15.
        marked = written[written.str.contains(mark, regex=False)]
        group, point = re.escape(mark), re.escape(options.get("decimal", "."))
        grouped = rf"[-+]?[1-9]\d{{0,2}}(?:{group}\d{{2,3}})*{group}\d{{3}}(?:{point}\d*)? *"
        if len(wrong := marked[~marked.str.fullmatch(grouped)]):
            problem = f"In column {name!r}, {_cell(wrong, wrong.iloc[0])} is not in thousands."
            raise ValueError(explain(problem, "Check the options thousands and decimal."))
    elif options.get("sep") == ";" and "decimal" not in options:
        marked = written[written.str.contains(".", regex=False)]
        if len(marked) and marked.str.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}").all():
            raise ValueError(
                explain(
                    f"In column {name!r}, {_cell(marked, marked.iloc[0])} can be read in two ways.",
                    'Pass decimal=".", or else decimal="," and thousands=".".',
                )
            )


def _way_to_read(name: Any, numbers: Any) -> str:
    def all_like(pattern: str) -> bool:
        return bool(numbers.str.fullmatch(f"[-+]?{pattern}").all())

    if all_like(r"[1-9]\d{0,2},\d{3}"):
        return 'Pass thousands=",", or decimal="," if that is a decimal comma.'
    if all_like(r"\d*,\d+(?:[eE][-+]?\d+)?"):
        return 'For decimal commas, pass decimal=",".'
    for mark in ",.' ":
        point = "," if mark == "." or (mark != "," and numbers.str.contains(",").any()) else "."
        if all_like(rf"[\d{mark}]+(?:[{point}]\d+)?"):
            return f'Pass thousands="{mark}" and decimal="{point}".'
    return f"For a currency, a unit or another sign, pass converters={{{name!r}: your_function}}."


def _cell(values: Any, value: str) -> str:
    return f"{value!r:.60} in row {(values == value).idxmax() + 1}"
