"""Text from a file or from another party, made safe to show."""

from __future__ import annotations


def printable(text: str) -> str:
    """Text with no character that could move a terminal's cursor or forge a line."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)
