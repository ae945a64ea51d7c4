"""What a contract can ask of a table's cell, if it does not know what the column holds.

Arithmetic cannot look into text, and sites spell a category in their own ways. So a column may be
declared as a struct with some of the fields below, each of which is a number.
"""

from __future__ import annotations

import enum
import hashlib
from collections.abc import Callable

import numpy as np

from fedcontract.data.spellings import usual_spellings, value_key
from fedcontract.data.tables.columns import NO_ANSWER, Column, conformed
from fedcontract.extras import require
from fedcontract.types.algebra import StructType, TensorType, Type
from fedcontract.types.parts import Array

_FIELDS = {
    "kind": TensorType(np.int32),
    "number": TensorType(np.float64),
    # The same for every spelling of a category, and 0 for a gap.
    "key": TensorType(np.int64),
    # The cell's text in UTF-8, cut or filled with zeros to the declared size, and its digest.
    "spelling": TensorType(np.uint8, [None]),
    "digest": TensorType(np.int64),
}
DIGEST_BITS = 32


class Kind(enum.IntEnum):
    """What a cell holds."""

    GAP = 0
    INTEGER = 1
    WHOLE_FLOAT = 2
    FRACTION = 3
    INFINITE = 4
    FLAG = 5
    TEXT = 6
    VERBATIM = 7


def are_aspects(declared: Type) -> bool:
    """Whether a column's type asks for aspects of its cells."""
    return (
        isinstance(declared, StructType)
        and len(declared) > 0
        and all(
            name in _FIELDS and _FIELDS[name].is_assignable_from(member)
            for name, member in declared.items()
        )
    )


def takes_text(declared: StructType) -> bool:
    """Whether these aspects read a column as text, even where it looks like numbers."""
    return {"kind", "number"}.isdisjoint(declared.field_names)


def aspects_of(column: Column, declared: StructType) -> dict[str, Array]:
    """An array for each field of the type."""
    values = column.values
    if not takes_text(declared):
        values = conformed(values, np.dtype(np.float64))
    elif column.words is not None:
        values = column.words
    is_word = column.is_flag and takes_text(declared)

    def aspect(name: str | None, member: Type) -> Array:
        if name == "kind":
            return _kinds(column)
        if name == "number":
            return values
        codes, texts = _texts(values, is_word=is_word)
        if name == "key":
            return _each(texts, lambda x: key_of(x, verbatim=column.is_verbatim))[codes]
        if values.dtype == object and not column.is_verbatim:
            usual = usual_spellings(texts, np.bincount(codes, minlength=len(texts)))
            texts = [usual[value_key(text)] for text in texts]
        if name == "digest":
            return _each(texts, digest_of)[codes]
        assert isinstance(member, TensorType) and member.shape
        width = member.shape[0] or 1
        spelled = np.array([text.encode() for text in texts], f"S{width}")
        return spelled.view(np.uint8).reshape(-1, width)[codes]

    return {str(name): aspect(name, member) for name, member in declared.items()}


def key_of(text: str, *, verbatim: bool) -> int:
    """The key of a cell with this text."""
    return _hashed(f"={text}" if verbatim else f"~{value_key(text)}", 8)


def digest_of(text: str) -> int:
    """The digest of a cell with this spelling: a number above 0, of `DIGEST_BITS` bits."""
    return _hashed(text, DIGEST_BITS // 8) % 2**DIGEST_BITS or 1


def _hashed(text: str, size: int) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:size], "big", signed=True)


def _each(texts: list[str], number: Callable[[str], int]) -> Array:
    return np.array([number(text) if text.strip() else 0 for text in texts], np.int64)


def _kinds(column: Column) -> Array:
    values = column.values
    if values.dtype == object:
        codes, distinct = require("pandas", "tables").factorize(values)
        # "None" fits among numbers as well as among words, so it does not decide.
        gaps = np.array([text in NO_ANSWER for text in distinct], bool)[codes]
        kinds = np.where(gaps, Kind.GAP, Kind.VERBATIM if column.is_verbatim else Kind.TEXT)
    else:
        usual = Kind.FLAG if column.is_flag else Kind.WHOLE_FLOAT
        usual = Kind.INTEGER if values.dtype.kind in "iu" else usual
        tests = np.isnan(values), np.isinf(values), values != np.floor(values)
        kinds = np.select(tests, [Kind.GAP, Kind.INFINITE, Kind.FRACTION], usual)
    return kinds.astype(np.int32)


def _texts(values: Array, *, is_word: bool) -> tuple[Array, list[str]]:
    """Each cell's position among the distinct texts, and those texts. A gap's is empty."""
    factorize = require("pandas", "tables").factorize
    codes, distinct = factorize(values, use_na_sentinel=values.dtype == object)  # Text has no NaN.

    def text(value: bytes | float) -> str:
        if isinstance(value, bytes):
            return value.decode(errors="backslashreplace")
        if np.isnan(value):
            return ""
        return str(bool(value)) if is_word else repr(value + 0).removesuffix(".0")

    return codes, list(map(text, distinct.tolist()))
