"""A DataFrame's columns as arrays that a computation can take."""

from __future__ import annotations

from typing import Any

import numpy as np

from fedcontract.extras import require
from fedcontract.types.parts import Array
from fedcontract.types.source import explain

_LARGEST_EXACT_FLOAT = 2**53
_NUMBERS = {"floating", "mixed-integer-float", "integer-na", "decimal", "empty"}
_TEXT = {"string", "date", "time", "period", "interval"}


def to_column(name: str, column: Any) -> Array:
    """Numbers, with NaN for a gap, or UTF-8 bytes, with none for a gap."""
    column, kind = _plain(column)
    gaps = column.isna().to_numpy()
    if kind in ("integer", "boolean"):
        return _whole_numbers(name, column, gaps)
    if kind in _NUMBERS:
        narrow = getattr(column.dtype, "numpy_dtype", column.dtype) == np.float32
        return np.array(column.to_numpy(np.float32 if narrow else np.float64, na_value=np.nan))
    if kind in ("timedelta", "timedelta64"):
        return np.array(require("pandas", "tables").to_timedelta(column).dt.total_seconds())
    if kind in (*_TEXT, "bytes", "datetime", "datetime64"):
        codes, distinct = column.factorize()
        texts: Array = np.array([*map(_encoded, distinct.tolist()), b""], object)[codes]
        return texts
    found = sorted({type(value).__name__ for value in column.dropna()})
    raise ValueError(
        explain(
            f"Column {name!r} holds values of type {' and '.join(found)}.",
            "A column holds numbers or text, one in each cell. Convert it, or leave it out.",
        )
    )


def to_owners(name: str, column: Any) -> tuple[list[str], Array]:
    """The sorted ids in a client column, and each row's position among them."""
    column, kind = _plain(column)
    missing = column.isna() | column.isin(["", b""] if kind == "bytes" else [""])
    if missing.any():
        row = missing.idxmax()
        where = f"row {row + 1}" if isinstance(row, int | np.integer) else f"the row at {row!r}"
        problem = f"Column {name!r} names no client in {where}. Such rows: {missing.sum()}."
        raise ValueError(explain(problem, "Give each row a client, or remove those rows."))
    if kind == "bytes":
        column = column.map(bytes.decode)
    elif kind == "floating" and (column % 1 == 0).all():
        # One gap, since removed, is enough for pandas to have made 7.0 of the id 7.
        if column.abs().max() > _LARGEST_EXACT_FLOAT:
            problem = f"Column {name!r} holds floats too large to tell one client from the next."
            raise ValueError(explain(problem, "Read the ids as text."))
        column = column.astype(np.int64)
    owners, ids = column.astype(str).factorize(sort=True)
    return ids.tolist(), owners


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
                "Make it text, or floats if rounding does no harm: in a CSV file, "
                f"pass dtype={{{name!r}: str}} or dtype={{{name!r}: float}}.",
            )
        )
    result = np.full(len(column), np.nan)
    result[~gaps] = values
    return result


def _encoded(value: Any) -> bytes:
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, bytes):
        return value
    return (value.isoformat() if hasattr(value, "isoformat") else str(value)).encode()
