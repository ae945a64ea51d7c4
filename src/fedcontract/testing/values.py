"""Assertions on nested values, which give the path to the first difference."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fedcontract.types import containers
from fedcontract.types.dtypes import is_float, kind_of
from fedcontract.types.mismatch import field_path
from fedcontract.types.parts import Array
from fedcontract.types.pytorch import from_tensor

__unittest = __tracebackhide__ = True  # A failure's traceback ends at the caller's line.

RTOL, ATOL = 1e-5, 1e-6


def assert_values_equal(actual: Any, expected: Any) -> None:
    """Assert that two nested values have the same structure, shapes and entries.

    Containers and dtypes may differ: fields pair up by name, or else by position, a list may stand
    for an array and a `str` for its `bytes`. NaN equals NaN.

    >>> fc.testing.assert_values_equal({"hits": np.array([1, 2])}, {"hits": [1, 3]})
    Traceback (most recent call last):
    AssertionError: At hits[1]: expected 3 but got 2. 1 of 2 entries differ.
    """
    assert_values_close(actual, expected, rtol=0, atol=0)


def assert_values_close(
    actual: Any, expected: Any, *, rtol: float = RTOL, atol: float = ATOL
) -> None:
    """Like `assert_values_equal`, but floats may be off by `atol + rtol * abs(expected)`."""
    if difference := first_difference(actual, expected, rtol, atol):
        raise AssertionError(difference)


def first_difference(actual: Any, expected: Any, rtol: float, atol: float) -> str | None:
    """A sentence on where two values first differ, or None if they do not."""
    if not (rtol >= 0 and atol >= 0):
        raise ValueError(f"Tolerances cannot be negative, but rtol is {rtol} and atol is {atol}.")
    for path, problem in _differences(actual, expected, "", rtol, atol):
        return f"At {path.lstrip('.')}: expected {problem}" if path else f"Expected {problem}"
    return None


def _differences(
    actual: Any, expected: Any, path: str, rtol: float, atol: float
) -> Iterator[tuple[str, str]]:
    got, wanted = _fields(actual), _fields(expected)
    if got is None or wanted is None:
        yield from _tensor_differences(actual, expected, path, rtol, atol)
        return
    members = containers.members_by_name(got, [key for key, _ in wanted])
    if members is None and len(got) == len(wanted) and all(key is None for key, _ in wanted):
        members = [member for _, member in got]
    if members is None:
        yield path, f"{_outline(expected)} but got {_outline(actual)}."
        return
    for index, ((key, member), other) in enumerate(zip(wanted, members, strict=True)):
        key = got[index][0] if key is None else key
        is_name = key is None or (isinstance(key, str) and key.isidentifier())
        step = field_path(key, index) if is_name else f"[{key!r}]"
        yield from _differences(other, member, path + step, rtol, atol)


def _fields(value: Any) -> list[tuple[Any, Any]] | None:
    # Clients' ids and a table's columns, unlike the names of fields, need not be text.
    if isinstance(value, Mapping) or (hasattr(value, "columns") and hasattr(value, "items")):
        return list(value.items())
    if hasattr(value, "element_spec"):
        return [(None, element) for element in value]
    return containers.fields_of(value)


def _outline(value: Any) -> str:
    fields = _fields(value)
    if fields is None:
        return f"{value!r:.100}"
    keys = [key for key, _ in fields]
    if all(key is None for key in keys):
        return f"{len(keys)} {'member' if len(keys) == 1 else 'members'}"
    return f"the keys {keys!r:.200}"


def _tensor_differences(
    actual: Any, expected: Any, path: str, rtol: float, atol: float
) -> Iterator[tuple[str, str]]:
    got, wanted = _tensor(actual), _tensor(expected)
    if got is None or wanted is None:
        yield path, f"{_outline(expected)} but got {_outline(actual)}."
        return
    if got.shape != wanted.shape:
        yield path, f"the shape {wanted.shape} but got {got.shape}."
        return
    kinds = {kind_of(got.dtype), kind_of(wanted.dtype)}
    if kinds <= set("biufc") and kind_of(got.dtype) in "fc":
        with np.errstate(all="ignore"):
            if not hasattr(expected, "dtype") and is_float(wanted.dtype):
                rounded = wanted.astype(got.dtype)  # 0.1 means the nearest number of that dtype.
                wanted = np.where(np.isinf(rounded) | (rounded == 0), wanted, rounded)
            same = np.isclose(got, wanted, rtol, atol, equal_nan=True)
    else:
        same = np.asarray(got.astype(object) == wanted.astype(object))
    if not same.all():
        first = tuple(np.argwhere(~same)[0].tolist())
        count = f" {np.sum(~same)} of {same.size} entries differ." if first else ""
        left, right = str(wanted[first]), str(got[first])
        if left == right:
            left, right = f"{left} as {wanted.dtype}", f"{right} as {got.dtype}"
        yield path + (str(list(first)) if first else ""), f"{left} but got {right}.{count}"


def _tensor(value: Any) -> Array | None:
    """An array of the value, with text as bytes; or None if it has names or uneven rows."""
    if any(key is not None for key, _ in _fields(value) or ()):
        return None
    try:
        array = np.asarray(from_tensor(value))
    except ValueError:
        return None
    if array.dtype.kind not in "OSUT":
        return array
    array = np.array(value, object)  # NumPy's own strings drop trailing zero bytes.
    for index, item in np.ndenumerate(array):
        array[index] = item.encode() if isinstance(item, str) else item
    return array
