"""Deciding whether two spellings mean the same value, or the same column."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Self

from fedcontract.types.source import explain

_TYPED_MARKS = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")


class ColumnFault(ValueError):
    """A fault in the column `name`. The message may quote the table, but the name does not."""

    name = ""
    _told = "{}"

    @classmethod
    def named(cls, name: object, message: str) -> Self:
        """The error for one name."""
        error = cls(message)
        error.name = str(name)
        return error

    @property
    def for_server(self) -> str:
        """All that a server may learn of the fault."""
        return self._told.format(f"{self.name!r:.200}")


class MissingColumn(ColumnFault):
    """A table lacks a column."""

    _told = "Its data has no column {}."


class OutsideSchema(ColumnFault):
    """A column has a value that the study's schema does not allow."""

    _told = (
        "Its column {} has a value outside the schema, or a gap with no fill. "
        "The client's own log has the value."
    )


def value_key(text: str) -> str:
    """A value without its case, stray spaces, typographic marks and final full stop."""
    plain = unicodedata.normalize("NFKC", text).translate(_TYPED_MARKS).casefold()
    return " ".join(plain.split()).removesuffix(".") or plain.strip()


def name_key(name: object) -> str:
    """Like `value_key` for a column's name, so that "Blood Pressure" matches blood_pressure."""
    return re.sub(r"(?<=\w)[ _-]+(?=[\w(])", "", value_key(str(name)))


def find_name(name: object, names: Iterable[str]) -> str | None:
    """The column with exactly this name, or else the one that differs only in spelling, or None."""
    names = list(names)
    if str(name) in names:
        return str(name)
    key = name_key(name)
    found = [other for other in names if name_key(other) == key]
    if len(found) > 1:
        problem = f"{name!r} may mean the column {found[0]!r} or {found[1]!r}."
        raise ValueError(explain(problem, "Spell it as one of them."))
    return found[0] if found else None


def column_named(name: object, names: Sequence[str]) -> str:
    """As `find_name`, but a name that the table lacks is refused."""
    if (found := find_name(name, names)) is None:
        problem = f"There is no column {name!r} among {list(names)!r:.300}."
        raise MissingColumn.named(name, explain(problem))
    return found


def listed(names: str | Iterable[str]) -> list[str]:
    """One name or several, as a list."""
    return [names] if isinstance(names, str) else list(names)


def usual_spellings(texts: Sequence[str], counts: Iterable[int]) -> dict[str, str]:
    """The most frequent spelling under each `value_key`, without spaces around it."""
    ranked = sorted(
        zip(texts, counts, strict=True),
        key=lambda item: (-item[1], item[0].isupper(), item[0].strip()),
    )
    return {value_key(text): text.strip() for text, _ in reversed(ranked)}
