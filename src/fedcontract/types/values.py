"""The types of Python values, and Python values as tensors of a declared type."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from fedcontract.types import containers, limits
from fedcontract.types.algebra import SequenceType, StructType, TensorType, Type
from fedcontract.types.dtypes import STRING, is_float, kind_of, shape_covers
from fedcontract.types.mismatch import mismatch
from fedcontract.types.parts import Array, part_types
from fedcontract.types.pytorch import from_tensor, is_torch_tensor
from fedcontract.types.source import type_error

FIT_THE_DATA = "Make the data fit, or declare what it holds: for a model, that is its input_spec."


def infer_type(value: Any) -> Type:
    """The type of a Python value. An `int` is int32 if it fits, and a `float` is float32.

    >>> print(infer_type({"count": 3, "scores": np.zeros(2)}))
    <count=int32,scores=float64[2]>
    """
    limits.check_value(value)
    return _inferred(value)


def _inferred(value: Any) -> Type:
    declared = getattr(value, "type_signature", None)
    if isinstance(declared, Type):
        return declared
    if hasattr(value, "element_spec"):
        return SequenceType(value.element_spec)
    fields = containers.fields_of(value)
    if fields is not None:
        members = [(name, _inferred(member)) for name, member in fields]
        return StructType(members, containers.container_of(value))
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        shape = value.shape
        if hasattr(value, "weak_type") or is_torch_tensor(value):  # An unknown size is a symbol.
            shape = [size if isinstance(size, int) else None for size in shape]
        return TensorType(value.dtype, shape)
    if type(value) is int and not -(2**31) <= value < 2**31:
        return TensorType(np.int64)
    for scalar in (bool, int, float, str, bytes):
        if isinstance(value, scalar):
            return TensorType(scalar)
    if isinstance(value, complex):
        return TensorType(np.complex128)
    raise type_error(
        f"Cannot infer a type for {value!r:.100}.",
        "Use numbers, strings, arrays and datasets, or tuples, dicts and records of them.",
    )


def describe(value: Any) -> Type | str:
    """A value's type for an error message, or its class if it has none."""
    try:
        found = infer_type(value)
    except (TypeError, ValueError):
        return type(value).__name__
    return found if len(str(found)) < 400 else f"a {type(value).__name__}"


def converts(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    """Whether arrays are converted between these dtypes: integer to integer, or float to float."""
    return any(kind_of(source) in kinds and kind_of(target) in kinds for kinds in ("iu", "f", "c"))


def _changes_kind(source: np.dtype[Any], target: TensorType) -> bool:
    """Whether a batch needs a cast between booleans, integers and floats, as `fit` allows."""
    if source == target.dtype:  # The usual case, which every batch of every client meets.
        return False
    is_real = kind_of(source) in "biuf" and kind_of(target.dtype) in "biuf"
    return is_real and target.shape != () and not converts(source, target.dtype)


@functools.lru_cache(maxsize=256)
def _column_order(expected: Type, given: Type) -> tuple[int, ...] | None:
    if isinstance(expected, TensorType) and isinstance(given, TensorType):
        same = given.dtype == expected.dtype or converts(given.dtype, expected.dtype)
        same = same or _changes_kind(given.dtype, expected)
        return (0,) if same and shape_covers(expected.shape, given.shape) else None
    if not isinstance(expected, StructType) or not isinstance(given, StructType):
        return None
    starts = itertools.accumulate((len(part_types(member)) for member in given), initial=0)
    fields = list(zip(given.field_names, zip(given, starts, strict=False), strict=True))
    members = containers.members_by_name(fields, expected.field_names)
    if members is None:
        return None
    order: list[int] = []
    for wanted, (member, start) in zip(expected, members, strict=True):
        inner = _column_order(wanted, member)
        if inner is None:
            return None
        order += [start + index for index in inner]
    return tuple(order)


def column_order(expected: SequenceType, element: Type, where: str) -> tuple[int, ...]:
    """For each part of the expected element, which part of the given element supplies it."""
    order = _column_order(expected.element, element)
    if order is None:
        way_out = _missing_axis(expected.element, element) + FIT_THE_DATA
        raise mismatch(expected, SequenceType(element), where, way_out)
    return order


def _missing_axis(expected: Type, given: Type) -> str:
    """A line of advice, if the data only lacks the axis of its batches or of its labels."""
    wanted, found = (
        [getattr(part, "shape", None) for part in part_types(each)] for each in (expected, given)
    )
    if None in wanted or None in found or not found:
        return ""
    # Named fields may come in any order.
    if Counter(shape[1:] for shape in wanted if shape) == Counter(found):
        return "These are single examples. Batch them, or pass batch_size to train.\n  "
    if wanted == [*found[:-1], (None, 1)] and found[-1] == (None,):
        return 'The labels need an axis: y[:, None], or for a table y=["name"].\n  '
    return ""


def to_array(value: Any, expected: TensorType, where: str = "") -> Array:
    """A value as an array of the expected type, if nothing but rounding is lost on the way.

    Strings become an object array of `bytes`. The result may share the caller's memory.
    """
    if isinstance(value, np.ma.MaskedArray) and np.any(value.mask):
        raise mismatch(expected, "an array with masked entries", where, "Fill or drop them.")
    value = _from_framework(value)
    try:
        array = _to_strings(value) if expected.dtype == STRING else _to_numbers(value, expected)
    except OverflowError:
        problem = f"a number outside the range of {expected.dtype}"
        raise mismatch(expected, problem, where, "Declare a wider dtype.") from None
    if array is None:
        raise mismatch(expected, describe(value), where)
    if not shape_covers(expected.shape, array.shape):
        raise mismatch(expected, TensorType(expected.dtype, array.shape), where)
    return array


def to_batch(value: Any, expected: TensorType, where: str = "") -> Array:
    """Like `to_array` for part of a sequence, but also casts among bools, integers and floats."""
    value = _from_framework(value)
    if hasattr(value, "dtype") and _changes_kind((array := np.asanyarray(value)).dtype, expected):
        with np.errstate(over="ignore", invalid="ignore"):
            value = array.astype(expected.dtype)
            lost = _lost(array, value)
        if np.any(lost):
            found = f"{array[lost][0]}, which {expected.dtype} cannot hold,"
            raise mismatch(expected, found, where, "Cast the data yourself, or declare its dtype.")
    return to_array(value, expected, where)


def _from_framework(value: Any) -> Any:
    if not hasattr(type(value), "numpy"):
        return value
    return from_tensor(value) if is_torch_tensor(value) else value.numpy()


def _lost(array: Array, converted: Array) -> Any:
    """A mask of the entries that a cast changed by more than rounding to a float."""
    if is_float(converted.dtype):
        return np.isinf(converted)
    lost = (converted.astype(array.dtype) != array) | ~np.isfinite(array)
    # A cast from beyond an integer's range may give anything, even the number itself.
    if converted.dtype.kind in "iu":
        lost |= array >= np.float64(np.iinfo(converted.dtype).max + 1)
    return lost


def _to_strings(value: Any) -> Array | None:
    array = np.array(value, dtype=object)
    if not all(isinstance(item, str | bytes) for item in array.flat):
        return None
    encoded = [item.encode() if isinstance(item, str) else bytes(item) for item in array.flat]
    return np.array(encoded, dtype=object).reshape(array.shape)


def _to_numbers(value: Any, expected: TensorType) -> Array | None:
    try:
        array = np.asarray(value)
    except ValueError:  # The rows have different lengths.
        return None
    source, target = array.dtype, expected.dtype
    if source == target:
        return array
    from_python = not hasattr(value, "dtype")
    if source.kind == "O" and array.size and all(type(item) is int for item in array.flat):
        return array.astype(target) if kind_of(target) in "iufc" else None
    widens = from_python and kind_of(source) in "iuf" and kind_of(target) in "fc"
    if not (converts(source, target) or widens or (from_python and array.size == 0)):
        return None
    with np.errstate(over="ignore"):
        converted = array.astype(target)
    lost = np.isinf(converted) & ~np.isinf(array) if kind_of(target) in "fc" else converted != array
    if np.any(lost):
        raise OverflowError
    return converted


def to_result(array: Any) -> Any:
    """A tensor as the user gets it: a NumPy scalar, `bytes`, or a fresh copy of the array."""
    array = np.array(array, dtype=object if isinstance(array, bytes) else None)
    return array if array.ndim else array[()]


def paired_parts(value: Any, declared: Type) -> Iterator[tuple[Any, Type]]:
    """What a value has for each part of a type, as it is, with that part's type."""
    if isinstance(declared, StructType):
        for member, wanted in zip(struct_members(value, declared), declared, strict=True):
            yield from paired_parts(member, wanted)
    else:
        yield value, declared


def struct_members(value: Any, expected: StructType, where: str = "") -> list[Any]:
    """The members of a Python container, in the order of a struct type's fields."""
    fields = containers.fields_of(value)
    if fields and len(fields) == len(expected) and not any(expected.field_names):
        return [member for _, member in fields]
    members = None if fields is None else containers.members_by_name(fields, expected.field_names)
    if members is None:
        raise mismatch(expected, describe(value), where)
    return members
