"""The element types and shapes of tensors."""

from __future__ import annotations

import functools
import numbers
import operator
from typing import Any

import numpy as np

from fedcontract.types.source import type_error

Shape = tuple[int | None, ...] | None

STRING = np.dtype(np.str_)
DTYPE_NAMES = (
    *("str", "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
)
_OF_NUMPY = {name: np.dtype(name) for name in DTYPE_NAMES if name != "bfloat16"}
_NAMES = {dtype: name for name, dtype in _OF_NUMPY.items()}
_PYTHON = {bool: "bool", int: "int32", float: "float32", str: "str", bytes: "str"}


@functools.cache
def bfloat16() -> np.dtype[Any]:
    """The one dtype that NumPy lacks. Its package takes longer to import than this library."""
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    """Whether this is `bfloat16()`. It is known by name, so that nothing is imported."""
    return dtype.type.__name__ == "bfloat16"


def is_dtype(spec: object) -> bool:
    """Whether this is a NumPy, TensorFlow or PyTorch dtype, or a class of scalars."""
    if isinstance(spec, type):
        is_from_jax = spec.__module__ == "jax.numpy" and hasattr(spec, "dtype")
        return spec in _PYTHON or issubclass(spec, np.generic) or is_from_jax
    return isinstance(spec, np.dtype) or hasattr(type(spec), "as_numpy_dtype") or _is_torch(spec)


def _is_torch(spec: object) -> bool:
    """Whether this is a `torch.dtype`. It is known by name, so that PyTorch is not imported."""
    return (type(spec).__module__, type(spec).__name__) == ("torch", "dtype")


def to_dtype(spec: Any) -> np.dtype[Any]:
    """The NumPy dtype that stands for `spec`. All kinds of string are `STRING`."""
    if isinstance(spec, np.dtype) and (spec in _NAMES or is_bfloat16(spec)):
        return spec
    if isinstance(spec, str):
        name = "str" if spec == "string" else spec
    elif not is_dtype(spec):
        raise type_error(f"Expected a dtype, such as np.float32, but got {spec!r}.")
    elif isinstance(spec, type) and spec in _PYTHON:
        name = _PYTHON[spec]
    elif _is_torch(spec):
        name = str(spec).removeprefix("torch.")
    elif hasattr(spec, "as_numpy_dtype"):
        name = "str" if spec.name == "string" else spec.name
    else:
        dtype = np.dtype(spec)  # NumPy works its `name` out anew each time.
        name = "str" if dtype.kind in "OSUT" else _NAMES.get(dtype) or dtype.name
    if name not in DTYPE_NAMES:
        raise type_error(f"Unsupported dtype {name}.", f"Use one of {', '.join(DTYPE_NAMES)}.")
    return bfloat16() if name == "bfloat16" else _OF_NUMPY[name]


def dtype_name(dtype: np.dtype[Any]) -> str:
    """A dtype's name in the type notation."""
    return "bfloat16" if is_bfloat16(dtype) else _NAMES[dtype]


def kind_of(dtype: np.dtype[Any]) -> str:
    """NumPy's letter for the kind of a dtype, but "f" for bfloat16, which NumPy calls "V"."""
    return "f" if is_bfloat16(dtype) else dtype.kind


def is_float(dtype: np.dtype[Any]) -> bool:
    """Whether this is a real floating-point dtype."""
    return kind_of(dtype) == "f"


def is_real_number(value: object) -> bool:
    """Whether this is a real scalar of Python or NumPy. A bfloat16 is no `numbers.Real`."""
    if isinstance(value, np.generic) and is_bfloat16(value.dtype):
        return True
    return isinstance(value, numbers.Real)


def finfo(dtype: np.dtype[Any]) -> np.finfo[Any]:
    """The precision and the range of a floating-point dtype."""
    if not is_bfloat16(dtype):
        return np.finfo(dtype)
    import ml_dtypes

    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def is_shape(spec: object) -> bool:
    """Whether this is a list of dimensions or a `tf.TensorShape`."""
    if isinstance(spec, list | tuple):
        return all(size is None or isinstance(size, int | np.integer) for size in spec)
    return hasattr(type(spec), "as_list")


def to_shape(spec: Any) -> Shape:
    """A tuple of dimensions, each None if unknown; or None if the rank is unknown."""
    if spec is None or getattr(spec, "rank", 0) is None:
        return None
    if type(spec) is int:
        spec = [spec]
    if not is_shape(spec):
        raise type_error(f"Expected a shape, such as [None, 3], but got {spec!r}.")
    shape = tuple(None if size is None else operator.index(size) for size in spec)
    if any(size is not None and size < 0 for size in shape):
        raise ValueError(f"The shape {shape} has a negative size; write None for an unknown one.")
    return shape


def shape_covers(general: Shape, specific: Shape) -> bool:
    """Whether every tensor of the second shape also has the first."""
    if general is None or general == specific:
        return True
    if specific is None or len(general) != len(specific):
        return False
    return all(size is None or size == other for size, other in zip(general, specific, strict=True))
