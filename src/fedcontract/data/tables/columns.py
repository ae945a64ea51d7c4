"""A DataFrame's columns as arrays that a computation can take."""

from __future__ import annotations

from typing import Any

import attrs
import numpy as np

from fedcontract.data.spellings import usual_spellings, value_key
from fedcontract.data.tables.cells import tidied
from fedcontract.data.tables.dates import in_iso
from fedcontract.data.tables.numbers import Unreadable
from fedcontract.extras import require
from fedcontract.types.dtypes import finfo, is_float, kind_of
from fedcontract.types.parts import Array
from fedcontract.types.source import explain

MOST_CATEGORIES = 1000
# "None" is a category like "Mild", unless its column has numbers in this table or another.
NO_ANSWER = (b"", b"None", b"none", b"NONE")
_LARGEST_EXACT_FLOAT = 2**53
_NUMBERS = {"floating", "mixed-integer-float", "integer-na", "decimal", "empty"}
_TEXT = {"string", "date", "datetime", "datetime64", "time", "period", "interval"}


@attrs.frozen(eq=False)
class Column:
    """A column of numbers, with NaN for a gap, or of UTF-8 bytes, with `b""` for a gap."""

    values: Array
    # Truth values are floats, so that a gap does not change their dtype.
    is_flag: bool = False
    is_verbatim: bool = False
    # The text of a column that has only gaps such as "NA", which may be words in another table.
    words: Array | None = None


def to_column(
    name: str, column: Any, *, verbatim: bool, dates: bool, dayfirst: bool | None
) -> Column:
    """Convert a Series to a `Column`. With `dates`, dates in its text are rewritten in ISO 8601."""
    pandas = require("pandas", "tables")
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iu":
        return Column(column.to_numpy(copy=True))
    column, kind = _plain(column)
    if kind == "integer":
        return Column(_whole_numbers(name, column, column.isna().to_numpy()))
    if kind in (*_NUMBERS, "boolean"):
        narrow = getattr(column.dtype, "numpy_dtype", column.dtype) == np.float32
        numbers = column.to_numpy(np.float32 if narrow else np.float64, na_value=np.nan)
        return Column(np.array(numbers), is_flag=kind == "boolean")
    if kind in ("timedelta", "timedelta64"):
        return Column(np.array(pandas.to_timedelta(column).dt.total_seconds()))
    if kind in (*_TEXT, "bytes"):
        codes, distinct = column.factorize()
        if kind == "bytes":
            return Column(np.array([*distinct, b""], object)[codes], is_verbatim=verbatim)
        texts = pandas.Series(distinct.astype(str), dtype="string[pyarrow]")
        if dates and (texts != "").any():
            texts[texts != ""] = in_iso(texts[texts != ""], dayfirst)
        if not verbatim:
            texts = _unified(texts, np.bincount(codes[codes >= 0]))
        encoded = np.array([*map(str.encode, texts.tolist()), b""], object)
        return Column(encoded[codes], is_verbatim=verbatim)
    found = sorted({type(value).__name__ for value in column.dropna()})
    raise ValueError(
        explain(
            f"Column {name!r} holds values of type {' and '.join(found)}.",
            "A column holds numbers or text, one in each cell. Convert it, or leave it out.",
        )
    )


def each_date_as_text(column: Any) -> Any:
    """A Series with each date spelled by itself. pandas leaves out a time that no row needs."""
    column, kind = _plain(column)
    return column.map(str, na_action="ignore") if kind in _TEXT - {"string"} else column


def to_owners(name: str, column: Any, *, verbatim: bool, is_text: bool) -> tuple[list[str], Array]:
    """The sorted ids in a client column, and each row's position among them."""
    column, kind = _plain(column)
    codes, distinct = column.factorize()
    ids = require("pandas", "tables").Series(distinct)
    if kind == "bytes":
        ids = ids.map(bytes.decode)
    elif kind == "floating" and (ids % 1 == 0).all():
        # One gap, since removed, is enough for pandas to have made 7.0 of the id 7.
        if ids.abs().max() > _LARGEST_EXACT_FLOAT:
            problem = f"Column {name!r} holds floats too large to tell one client from the next."
            raise ValueError(explain(problem, "Read the ids as text."))
        ids = ids.astype(np.int64)
    ids = ids.astype(str).astype("string[pyarrow]")
    if not verbatim:
        ids = tidied(ids)
        if not is_text and ids.str.fullmatch(r"\d+(?:\.0)?").all():
            ids = ids.str.removesuffix(".0")
    if (missing := np.append((ids == "").to_numpy(bool), True)[codes]).any():
        where = f"{column.index.name} {column.index[missing.argmax()]}"
        problem = f"Column {name!r} names no client in {where}. Such rows: {missing.sum()}."
        way_out = "Give each row a client, or remove those rows: in a file, with skiprows."
        raise ValueError(explain(problem, way_out))
    owners, ids = ids.factorize(sort=True)
    if not verbatim and kind in ("string", "bytes"):
        _refuse_lookalike_ids(name, ids, np.bincount(owners[codes]))
    return ids.tolist(), owners[codes]


def conformed(values: Array, dtype: np.dtype[Any]) -> Array:
    """A column converted to the kind of dtype that another table or a contract has, if possible.

    The same column may hold only whole numbers or only gaps at one site, and not at another.
    """
    if values.dtype == object:
        is_empty = is_float(dtype) and all(value in NO_ANSWER for value in values)
        return np.full(len(values), np.nan, dtype) if is_empty else values
    if kind_of(values.dtype) not in "biuf":
        return values
    if is_float(dtype):
        return values if is_float(values.dtype) else values.astype(dtype)
    gaps = np.isnan(values)
    whole = np.where(gaps, 0, values)
    if is_float(values.dtype):
        exact_below = 2.0 ** min(finfo(values.dtype).nmant, 52)
        if not ((abs(whole) < exact_below) & (whole == np.round(whole))).all():
            return values
        whole = whole.astype(np.int64)
    if dtype.kind in "OSUT":
        return np.where(gaps, b"", whole.astype(bytes)).astype(object)
    if gaps.any() or (dtype.kind == "b" and not np.isin(whole, (0, 1)).all()):
        return values
    return whole.astype(bool) if dtype.kind == "b" else whole


def _unified(texts: Any, counts: Array) -> Any:
    """Replace each category by its most frequent spelling.

    Case may matter in free text, which seldom repeats, and in an id such as aB3, so those are left.
    """
    if len(texts) > 2 * MOST_CATEGORIES:
        return texts
    usual = usual_spellings(texts.tolist(), counts)
    if len(usual) > min(MOST_CATEGORIES, counts.sum() / 2):
        return texts
    ids = texts[texts.str.fullmatch(r"\S*\d\S*")].tolist()
    kept = {value_key(x) for x in ids if x not in (x.lower(), x.upper(), x.capitalize())}
    return texts.map(lambda text: text if value_key(text) in kept else usual[value_key(text)])


def _refuse_lookalike_ids(name: str, ids: Any, counts: Array) -> None:
    """Refuse ids that differ only in spelling. A wrong guess could void a privacy guarantee."""
    keys = require("pandas", "tables").Series(ids).str.lower().str.removesuffix(".")
    # That is the whole key of most ids, and a million of them must be quick.
    if (exotic := keys.str.contains("[^ -~]|  ").to_numpy(bool)).any():
        keys[exotic] = list(map(value_key, keys[exotic]))
    if (repeated := keys.duplicated()).any():
        twins = np.flatnonzero(keys == keys[repeated].iloc[0])
        rare, *_, usual = sorted(twins, key=counts.__getitem__)
        raise Unreadable(
            ids[rare],
            f"may be the client {ids[usual]!r}, or another",
            f"Spell them alike, as converters={{{name!r}: str.lower}} does in a file, "
            f"or pass verbatim=[{name!r}] to keep them apart.",
        )


def _plain(column: Any) -> tuple[Any, str]:
    """The column with categories replaced by their values, and pandas's word for what it holds."""
    infer = require("pandas", "tables").api.types.infer_dtype
    if infer(column) in ("categorical", "unknown-array"):
        column = column.astype(object)
    if column.dtype == object:
        return column, infer(column.dropna())
    return column, infer(column)


def _whole_numbers(name: str, column: Any, gaps: Array) -> Array:
    known = column.dropna()
    values = np.array(known.tolist() if known.dtype == object else known.to_numpy())
    largest = max(-int(values.min(initial=0)), int(values.max(initial=0)))
    if values.dtype.kind in "biu" and not gaps.any():
        return values
    if largest > _LARGEST_EXACT_FLOAT:
        cause = "and gaps" if gaps.any() else "beyond 64 bits"
        raise ValueError(
            explain(
                f"Column {name!r} has large integers {cause}, and a float would round {largest}.",
                "Make it text, or floats if rounding does no harm: in a file, "
                f"pass dtype={{{name!r}: str}} or dtype={{{name!r}: float}}.",
            )
        )
    result = np.full(len(column), np.nan)
    result[~gaps] = values
    return result
