"""Formatting numbers and users' text for display."""

from __future__ import annotations

import html
import unicodedata
from collections.abc import Collection

from fedcontract.escaping import printable


def fitted(text: str, columns: int = 200) -> str:
    """Text on one line, cut to `columns`. Control characters, which XML forbids, are escaped."""
    shown = printable(text[: columns + 1])
    if width(shown) <= columns:
        return shown
    while width(shown) >= columns:
        shown = shown[:-1]
    return shown + "…"


def escaped(text: str, columns: int = 200) -> str:
    """Text that is cut to `columns` and escaped for HTML and SVG."""
    return html.escape(fitted(text, columns))


def folded(summary: str, contents: str, *, is_open: bool = False) -> str:
    """HTML that a click on its summary shows or hides."""
    return (
        f"<details{' open' if is_open else ''}>"
        f'<summary style="display:list-item;cursor:pointer">{summary}</summary>{contents}</details>'
    )


def width(text: str) -> int:
    """The columns that text takes in a monospaced font."""
    return sum(2 if unicodedata.east_asian_width(x) in "WF" else 1 for x in text)


def counted(count: int, noun: str) -> str:
    """A count with its noun.

    >>> counted(1, "step"), counted(1200, "step")
    ('1 step', '1,200 steps')
    """
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def total_size(sizes: Collection[int | None]) -> str:
    """The sum of some numbers of bytes, as far as they are known."""
    known = sum(size for size in sizes if size is not None)
    if None not in sizes:
        return in_units(known)
    return f"≥ {in_units(known)}" if known else "size varies"


def in_units(size: float) -> str:
    """A number of bytes, to three digits.

    >>> in_units(12), in_units(407_080), in_units(999_999)
    ('12 B', '407 kB', '1 MB')
    """
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"
