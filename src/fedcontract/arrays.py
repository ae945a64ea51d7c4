"""Array functions that work on traced `Value`s, and on TensorFlow, JAX and NumPy arrays alike.

On a `Value` they are recorded in the IR and need no framework, so code written with them runs
beside any kind of model. Python numbers take the dtype of the other operand, and an integer
tensor meets a float one as a float.

>>> @fc.federated_computation(fc.TensorType(np.float32, [None]))
... def norm(vector):
...     return fc.arrays.sqrt(fc.arrays.sum(vector * vector))
>>> print(norm([3.0, 4.0]))
5.0
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedcontract.fusion.backend import backend_of, backends
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.tracing import value as tracing
from fedcontract.tracing.operands import apply_aligned
from fedcontract.types import containers
from fedcontract.types.algebra import TensorType
from fedcontract.types.dtypes import dtype_name, is_float, to_dtype
from fedcontract.types.mismatch import mismatch
from fedcontract.types.parts import filled, is_static
from fedcontract.types.values import infer_type, to_array

__all__ = [
    "abs",
    "all",
    "arange",
    "argmin",
    "cast",
    "clip",
    "concatenate",
    "cumsum",
    "equal",
    "exp",
    "flatten",
    "floor",
    "full_like",
    "isfinite",
    "length",
    "log",
    "map_structure",
    "max",
    "maximum",
    "min",
    "minimum",
    "mix_seed",
    "random_uniform",
    "require",
    "reshape",
    "round",
    "searchsorted",
    "sign",
    "sort",
    "sqrt",
    "sum",
    "take",
    "transpose",
    "type_of",
    "where",
]


def map_structure(function: Callable[..., Any], *structures: Any) -> Any:
    """Apply a function to the tensors of structs, traced or not, in the first's containers."""
    return containers.map_structure(function, *map(tracing.unpacked, structures))


def flatten(structure: Any) -> list[Any]:
    """The tensors of a struct, traced or not, in order."""
    return containers.flatten(tracing.unpacked(structure))


def type_of(x: Any) -> TensorType:
    """The dtype and shape of a tensor, or of the tensors that a spec describes."""
    found = infer_type(x) if not isinstance(x, TensorType) else x
    if not isinstance(found, TensorType):
        raise mismatch("of a tensor", found)
    return found


def full_like(x: Any, value: float) -> Any:
    """A constant with the dtype and the known shape of a tensor or spec."""
    tensor = type_of(x)
    if not is_static(tensor):
        raise mismatch("with a known shape", tensor, "in full_like")
    return filled(tensor, value)


def cast(x: Any, dtype: Any) -> Any:
    """`x` in another dtype. A float becomes an integer by dropping its fraction."""
    target = to_dtype(dtype)
    if type(x) in (int, float) and is_float(target):
        return np.asarray(x, target)
    return x if type_of(x).dtype == target else _apply("cast", x, text=dtype_name(target))


def where(condition: Any, x: Any, y: Any) -> Any:
    """`x` where the condition holds, and `y` elsewhere."""
    return _apply("where", condition, x, y)


def equal(x: Any, y: Any) -> Any:
    """Elementwise `x == y`."""
    return _apply("equal", x, y)


def minimum(x: Any, y: Any) -> Any:
    """The elementwise lesser."""
    return _apply("minimum", x, y)


def maximum(x: Any, y: Any) -> Any:
    """The elementwise greater."""
    return _apply("maximum", x, y)


def clip(x: Any, low: Any, high: Any) -> Any:
    """`x`, held between two bounds."""
    return minimum(maximum(x, low), high)


def _unary(name: str, doc: str) -> Callable[[Any], Any]:
    def function(x: Any) -> Any:
        return _apply(name, x)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


def _reduction(name: str, doc: str) -> Callable[..., Any]:
    def function(x: Any, axis: int | None = None) -> Any:
        rank = len(type_of(x).shape or ())
        return _apply(name, x, integers=() if axis is None else (axis + rank * (axis < 0),))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"{doc}, over one axis or over all."
    return function


abs = _unary("abs", "The elementwise absolute value.")
sign = _unary("sign", "Elementwise -1, 0 or 1.")
sqrt = _unary("sqrt", "The elementwise square root.")
exp = _unary("exp", "The elementwise exponential.")
log = _unary("log", "The elementwise natural logarithm.")
floor = _unary("floor", "Each float rounded down.")
round = _unary(
    "round", "Each float rounded to the nearest whole number, and a half to an even one."
)
isfinite = _unary("isfinite", "Elementwise, whether a float is neither infinite nor NaN.")
argmin = _unary("argmin", "The int32 position of the least element along the last axis.")
sort = _unary("sort", "The tensor sorted along its first axis.")
cumsum = _unary("cumsum", "The running totals of floats along the first axis.")
length = _unary("length", "The size of the first axis, as int32.")
transpose = _unary("transpose", "A matrix with its axes swapped.")
arange = _unary("arange", "The int32 numbers from 0 up to, and without, an int32 scalar.")
sum = _reduction("sum", "The sum, which fails if integers overflow")
min = _reduction("min", "The least element")
max = _reduction("max", "The greatest element")
all = _reduction("all", "Whether every element is true")


def reshape(x: Any, shape: Sequence[int]) -> Any:
    """The same elements in another shape, of which one size may be -1."""
    return _apply("reshape", x, integers=tuple(shape))


def take(x: Any, indices: Any) -> Any:
    """The rows of `x` at the given positions, which cannot be negative."""
    return _apply("take", x, indices)


def concatenate(x: Any, y: Any) -> Any:
    """The rows of `x`, followed by those of `y`."""
    return _apply("concatenate", x, y)


def searchsorted(ordered: Any, values: Any) -> Any:
    """For each of a vector's values, how many of a sorted vector's are less, as int32."""
    return _apply("searchsorted", ordered, values)


def mix_seed(seed: Any, salt: Any) -> Any:
    """A new int64 seed from an int64 seed and any integer."""
    return _apply("mix_seed", seed, salt)


def random_uniform(seed: Any, shape: Sequence[int]) -> Any:
    """float32 numbers in [0, 1) that depend on an int64 seed alone. They are not for secrets."""
    return _apply("random_uniform", seed, integers=tuple(shape))


def require(condition: Any, x: Any, message: str) -> Any:
    """`x`, if a scalar condition holds; otherwise the step fails with the message."""
    return _apply("require", condition, x, text=message)


def _apply(name: str, *operands: Any, integers: tuple[int, ...] = (), text: str = "") -> Any:
    apply: Callable[..., Any] = _with_numpy
    if any(isinstance(operand, tracing.Value) for operand in operands):
        apply = tracing.apply
    elif kinds := [x.kind for x in backends() if any(map(x.is_tensor, operands))]:
        apply = functools.partial(_with_framework, kinds[0])
    return apply_aligned(apply, Arithmetic(name, integers, text), *operands)


def _with_framework(kind: str, op: Arithmetic, *operands: Any) -> Any:
    types = [type_of(operand) for operand in operands]
    if not any(tensor.shape is None for tensor in types):  # TensorFlow often loses track of ranks.
        op.infer(*types)
    return backend_of(kind).arithmetic(op, *operands)


def _with_numpy(op: Arithmetic, *operands: Any) -> Any:
    types = [type_of(operand) for operand in operands]
    op.infer(*types)
    return op.evaluate(*map(to_array, operands, types))[()]
