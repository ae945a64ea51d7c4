"""Telling the totals and notes below a table from its last rows."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedcontract.data.tables.numbers import is_number
from fedcontract.extras import require
from fedcontract.types.parts import Array
from fedcontract.types.source import explain

_FOOTER_ROWS = 100
_SUM = r"(?:grand |sub-?)?tota(?:ls?|le|al)|sum|summe|somme|(?:ins)?gesamt(?:summe|ergebnis)?"
_TOTAL = re.compile(rf"(?i)(?:{_SUM})(?: *\(.*\))?:?")
# These are also ordinary values, so only the numbers beside them tell.
_SUMMARY = re.compile(
    rf"(?i)\b(?:{_SUM}|all|overall|average|avg|mean|mittelwert|durchschnitt|moyenne|media)\b"
)
_CAPTION = r"(?i:sources?|notes?|quelle|fuente) *:"
_NOTE = rf"{_CAPTION}|[*†©]|.*\w: "


def ends_in_totals(frame: Any, filled: Array, is_key: Sequence[bool]) -> bool:
    """Whether the last row certainly holds totals. Any other footer raises a `ValueError`.

    `is_key` marks the column that was asked for first, which is that of the clients.
    """

    def may_be_footer(row: int) -> bool:
        cells = _cells(frame, row).values()
        return len(cells) == 1 or any(_SUMMARY.search(x) or re.match(_CAPTION, x) for x in cells)

    counts = filled.sum(axis=1)
    rows = list(itertools.takewhile(may_be_footer, np.flatnonzero(counts)[:0:-1][:_FOOTER_ROWS]))
    for row in reversed(rows):
        cells = _cells(frame, row)
        for at, cell in cells.items():
            # Earlier rows may show that the word is an ordinary value.
            if not _SUMMARY.search(cell) or (frame[at] == frame.iat[row, at]).sum() > 1:
                continue
            others = {other: x for other, x in cells.items() if other != at and re.search(r"\w", x)}
            are_numbers = all(map(is_number, others.values()))
            signs = [_summary(frame[other].iloc[: row + 1]) for other in others]
            fits = bool(signs) and None not in signs
            if fits and row == rows[0] and _TOTAL.fullmatch(cell):
                if sum(filter(None, signs)) >= (2 if is_key[at] else 4):
                    return True
            if fits or (_TOTAL.fullmatch(cell) and (at == min(cells) or are_numbers)):
                raise _footer_error(frame, row, cell)
        if counts.max() > 1 and _is_note(frame, filled, counts, row):
            raise _footer_error(frame, row, cells[min(cells)])
    return False


def _cells(frame: Any, row: int) -> dict[int, str]:
    return {at: cell.strip() for at, cell in frame.iloc[row].items() if cell.strip()}


def _is_note(frame: Any, filled: Array, counts: Array, row: int) -> bool:
    """Whether a row is set apart or worded as a note, unlike one that merely has gaps."""
    at = filled[row].argmax()
    cell, above = frame.iat[row, at].strip(), frame[at].iloc[max(row - 1000, 0) : row].str.strip()
    if re.match(_CAPTION, cell) and not above.str.match(_CAPTION).any():
        return True
    if counts[row:].max() > 1:
        return False
    if not counts[row - 1] and (counts.max() > 2 or not (is_number(cell) or above.eq(cell).any())):
        return True
    if filled[:row, :at].any():
        return False
    if re.match(_NOTE, cell):
        return not above.str.match(_NOTE).any()
    return bool(re.search(" [a-z]{4}", cell) and cell.count(" ") > above.str.count(" ").max() + 1)


def _summary(cells: Any) -> int | None:
    """How strongly the last cell looks like the sum of the others, or None if it is no summary.

    The score counts each addend and each digit of the sum, beyond the first of each. A mean, or a
    rounded sum, scores 0.
    """
    if not is_number(cells.iloc[-1]):
        return None
    found = None
    for mark in ".,":
        digits = cells.str.replace(rf"[^-0-9eE{mark}]", "", regex=True).str.replace(mark, ".")
        numbers = require("pandas", "tables").to_numeric(digits.astype(object), errors="coerce")
        above, last, written = numbers.iloc[:-1].dropna(), numbers.iloc[-1], digits.iloc[-1]
        if np.isclose(above.sum(), last, rtol=1e-9, atol=0):
            addends = np.count_nonzero(above)
            return int(addends + len(written.replace(".", "").strip("-0")) - 2) * int(addends > 1)
        rounding = 0.5 * 10.0 ** -len(written.partition(".")[2]) + 1e-9 * abs(last)
        if min(abs(above.sum() - last), abs(above.mean() - last)) <= rounding:
            found = 0
    return found


def _footer_error(frame: Any, row: int, value: str) -> ValueError:
    where = f"{frame.index.name.title()} {frame.index[row]}"
    way_out = f"Pass skipfooter={len(frame) - row}, or skipfooter=0 to keep it."
    return ValueError(explain(f"{where}, with {value!r:.60}, looks like a footer.", way_out))
