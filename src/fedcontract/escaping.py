"""Text from a file or from another party, made safe to show."""

from __future__ import annotations

import re

_LONGEST_WORD = 60
# The four Hangul fillers count as letters, and look like spaces.
_WORD = re.compile(r"(?:[^\W\u115f\u1160\u3164\uffa0]|[-./:])+")


def printable(text: str) -> str:
    """Text with no character that could move a terminal's cursor or forge a line."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)


def as_word(name: str) -> str:
    """A name as one word of bounded length, or else in quotes, so that it cannot pass for prose.

    >>> print(as_word("loss"), as_word("is safe"))
    loss 'is safe'
    """
    short = name[:_LONGEST_WORD]
    word = short if _WORD.fullmatch(short) else ascii(short)
    return word if short == name else f"{word}..."
