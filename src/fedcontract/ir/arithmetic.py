"""Arithmetic on tensors that needs no framework: each operation's type rule and its meaning.

Optimizers and aggregators are written with these, so they join a client's step whatever kind of
leaf the model is. The NumPy function given here is what an operation means.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from fedcontract.ir import seeds, sums
from fedcontract.types.algebra import FederatedType, TensorType, Type, contains
from fedcontract.types.dtypes import STRING, Shape, is_float, kind_of
from fedcontract.types.mismatch import expect, mismatch
from fedcontract.types.parts import Array

_REAL, _NUMERIC, _ANY = "iuf", "iufc", "biufcU"
_KIND_NAMES = {
    "b": "bool",
    "f": "floating-point",
    "i": "signed integer",
    "if": "signed",
    "fc": "floating-point",
    _REAL: "real",
    _NUMERIC: "numeric",
    "b" + _NUMERIC: "numeric or bool",
}


@attrs.frozen
class Arithmetic:
    """An operation on tensors. `integers` holds its axes or shape, `text` a dtype or message."""

    name: str
    integers: tuple[int, ...] = ()
    text: str = ""

    def infer(self, *inputs: Type) -> TensorType:
        """The type of the result."""
        if self.name not in OPERATIONS:
            raise ValueError(f"Unknown arithmetic operation {self.name!r}.")
        operation = OPERATIONS[self.name]
        if len(inputs) != len(operation.operands):
            raise TypeError(f"{self.name} takes {len(operation.operands)} operands.")
        tensors = [self._operand(*pair) for pair in zip(inputs, operation.operands, strict=True)]
        return operation.rule(self, *tensors)

    @np.errstate(all="ignore")  # This costs less than a `with`, which matters for small arrays.
    def evaluate(self, *arrays: Array) -> Array:
        """The result, computed with NumPy."""
        result = OPERATIONS[self.name].evaluate(self, *arrays)
        return np.asarray(result, object if isinstance(result, bytes) else None)

    def _operand(self, given: Type, kinds: str) -> TensorType:
        if not isinstance(given, TensorType):
            way_out = "Apply it to each tensor, with arrays.map_structure or sequence_map."
            if contains(given, FederatedType):
                way_out = "Do it in federated_map, with every placed value among the arguments."
            raise mismatch("of an unplaced tensor", given, f"in {self.name}", way_out)
        if kind_of(given.dtype) not in kinds:
            wanted = f"of a {_KIND_NAMES[kinds]} tensor"
            raise mismatch(wanted, given, f"in {self.name}", "Cast it, or use a tf_computation.")
        return given


def by_name(run: Callable[..., Any]) -> sums.Apply:
    """Wrap `run(op, *operands)` so that it takes an operation's name in place of the op."""
    return lambda name, *operands, text="": run(Arithmetic(name, text=text), *operands)


@attrs.frozen
class Operation:
    """The NumPy kinds that each operand may have, the type rule, and the meaning."""

    operands: tuple[str, ...]
    rule: Callable[..., TensorType]
    evaluate: Callable[..., Any]


def _same_dtype(op: Arithmetic, first: TensorType, *others: TensorType) -> np.dtype[Any]:
    for other in others:
        if other.dtype != first.dtype:
            expect(TensorType(first.dtype, other.shape), other, f"in {op.name}")
    return first.dtype


def _broadcast(op: Arithmetic, *tensors: TensorType) -> Shape:
    shapes = [tensor.shape[::-1] for tensor in tensors if tensor.shape is not None]
    if len(shapes) < len(tensors):
        return None
    sizes: list[int | None] = []
    for column in itertools.zip_longest(*shapes, fillvalue=1):
        known = set(column) - {1, None}
        if len(known) > 1:
            raise mismatch(
                tensors[-2], tensors[-1], f"in {op.name}", "The shapes do not broadcast."
            )
        sizes.append(known.pop() if known else None if None in column else 1)
    return tuple(sizes[::-1])


def _elementwise(op: Arithmetic, *tensors: TensorType) -> TensorType:
    dtype, shaped = _same_dtype(op, *tensors), {x.shape: x for x in tensors if x.shape != ()}
    if len(shaped) > 1:
        return TensorType(dtype, _broadcast(op, *tensors))
    return next(iter(shaped.values()), tensors[0])  # The usual case needs no new type.


def _predicate(op: Arithmetic, *tensors: TensorType) -> TensorType:
    return TensorType(np.bool_, _elementwise(op, *tensors).shape)


def _dimensions(op: Arithmetic, tensor: TensorType, axes: tuple[int, ...]) -> list[int | None]:
    """The dimensions of a tensor that must have the given axes."""
    rank = -1 if tensor.shape is None else len(tensor.shape)
    if rank < 0 or len(set(axes)) < len(axes) or not all(0 <= axis < rank for axis in axes):
        raise mismatch(f"of a tensor with axes {list(axes)}", tensor, f"in {op.name}")
    return list(tensor.shape or ())


def _reduction(op: Arithmetic, tensor: TensorType) -> TensorType:
    if not op.integers:
        return TensorType(tensor.dtype)
    sizes = enumerate(_dimensions(op, tensor, op.integers))
    return TensorType(tensor.dtype, [size for axis, size in sizes if axis not in op.integers])


def _argmin(op: Arithmetic, tensor: TensorType) -> TensorType:
    return TensorType(np.int32, _dimensions(op, tensor, (0,))[:-1])


def _along_rows(op: Arithmetic, tensor: TensorType) -> TensorType:
    return TensorType(tensor.dtype, _dimensions(op, tensor, (0,)))


def _searchsorted(op: Arithmetic, ordered: TensorType, values: TensorType) -> TensorType:
    for vector in ordered, values:
        expect(TensorType(ordered.dtype, [None]), vector, "in searchsorted")
    return TensorType(np.int32, values.shape)


def _length(op: Arithmetic, tensor: TensorType) -> TensorType:
    _dimensions(op, tensor, (0,))
    return TensorType(np.int32)


def _reshape(op: Arithmetic, tensor: TensorType) -> TensorType:
    shape = [None if size == -1 else size for size in op.integers]
    known = math.prod(size for size in op.integers if size != -1)
    fits = shape.count(None) == 0 or (shape.count(None) == 1 and known > 0)
    if fits and tensor.shape is not None and None not in tensor.shape:
        total = math.prod(size or 0 for size in tensor.shape)
        shape = [total // known if size is None else size for size in shape]
        fits = math.prod(size or 0 for size in shape) == total
    if not fits:
        raise mismatch(f"that fits the shape {list(op.integers)}", tensor, "in reshape")
    return TensorType(tensor.dtype, shape)


def _take(op: Arithmetic, tensor: TensorType, indices: TensorType) -> TensorType:
    rows = _dimensions(op, indices, ()) + _dimensions(op, tensor, (0,))[1:]
    return TensorType(tensor.dtype, rows)


def _concatenate(op: Arithmetic, first: TensorType, second: TensorType) -> TensorType:
    (count, *row), more = _dimensions(op, first, (0,)), _dimensions(op, second, (0,))[0]
    expect(TensorType(first.dtype, [None, *row]), second, "in concatenate")
    return TensorType(first.dtype, [None if count is None or more is None else count + more, *row])


def _matmul(op: Arithmetic, left: TensorType, right: TensorType) -> TensorType:
    (rows, inner), (other, columns) = _matrix(op, left), _matrix(op, right)
    if None not in (inner, other) and inner != other:
        raise mismatch(TensorType(left.dtype, [inner, None]), right, "in matmul")
    return TensorType(_same_dtype(op, left, right), [rows, columns])


def _matrix(op: Arithmetic, tensor: TensorType) -> list[int | None]:
    expect(TensorType(tensor.dtype, [None, None]), tensor, f"in {op.name}")
    return _dimensions(op, tensor, ())


def _cast(op: Arithmetic, tensor: TensorType) -> TensorType:
    result = TensorType(op.text, tensor.shape)
    if result.dtype == STRING:
        raise mismatch("of a number", result, "as the target of cast")
    if tensor.dtype.kind == "c" and result.dtype.kind != "c":
        raise mismatch("of a real or bool tensor", tensor, "in cast", "Use a tf_computation.")
    return result


def _from_scalar(dtype: Any, result: Callable[..., TensorType]) -> Callable[..., TensorType]:
    def rule(op: Arithmetic, scalar: TensorType, *others: TensorType) -> TensorType:
        expect(TensorType(dtype), scalar, f"in {op.name}")
        return result(op, *others)

    return rule


def _ufunc(
    function: np.ufunc, kinds: str, rule: Callable[..., TensorType] = _elementwise
) -> Operation:
    return Operation((kinds,) * function.nin, rule, lambda _, *arrays: function(*arrays))


def _integer_division(function: np.ufunc) -> Operation:
    def evaluate(_: Arithmetic, dividend: Array, divisor: Array) -> Any:
        if not is_float(divisor.dtype) and not divisor.all():
            raise ZeroDivisionError("Integer division by zero")
        return function(dividend, divisor)

    return Operation((_REAL, _REAL), _elementwise, evaluate)


def extremes(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """The least and the greatest value of a real dtype."""
    return (-np.inf, np.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _reducer(function: np.ufunc, kinds: str, initial: Callable[[np.dtype[Any]], Any]) -> Operation:
    def evaluate(op: Arithmetic, array: Array) -> Any:
        axes = op.integers or None
        return function.reduce(array, axes, array.dtype, initial=initial(array.dtype))

    return Operation((kinds,), _reduction, evaluate)


def _sum(op: Arithmetic, array: Array) -> Any:
    wide, apply = sums.over_axes(array.dtype, op.integers), by_name(Arithmetic.evaluate)
    partial = [np.asarray(x.sum(op.integers or None)) for x in wide.widened(apply, array)]
    return wide.narrowed(apply, partial)


def _take_rows(_: Arithmetic, array: Array, indices: Array) -> Any:
    if np.any(indices < 0):
        raise IndexError(f"index {indices.min()} is negative")
    return array[indices]


def _count_below(_: Arithmetic, ordered: Array, values: Array) -> Any:
    wide = np.float64 if is_float(ordered.dtype) else np.int64  # bfloat16 has no order for NaN.
    return np.searchsorted(np.asarray(ordered, wide), np.asarray(values, wide)).astype(np.int32)


def _require(op: Arithmetic, condition: Array, value: Array) -> Array:
    if not condition:
        raise ValueError(op.text)
    return value


OPERATIONS: dict[str, Operation] = {
    "add": _ufunc(np.add, _NUMERIC),
    "subtract": _ufunc(np.subtract, _NUMERIC),
    "multiply": _ufunc(np.multiply, _NUMERIC),
    "divide": _ufunc(np.divide, "fc"),
    "floor_divide": _integer_division(np.floor_divide),
    "remainder": _integer_division(np.remainder),
    "power": _ufunc(np.power, "if"),
    "minimum": _ufunc(np.minimum, _REAL),
    "maximum": _ufunc(np.maximum, _REAL),
    "negative": _ufunc(np.negative, "if"),
    "abs": _ufunc(np.abs, "if"),
    "sign": _ufunc(np.sign, "if"),
    "sqrt": _ufunc(np.sqrt, "f"),
    "exp": _ufunc(np.exp, "f"),
    "log": _ufunc(np.log, "f"),
    "floor": _ufunc(np.floor, "f"),
    "round": _ufunc(np.rint, "f"),
    "isfinite": _ufunc(np.isfinite, "f", _predicate),
    "less": _ufunc(np.less, _REAL, _predicate),
    "less_equal": _ufunc(np.less_equal, _REAL, _predicate),
    "equal": _ufunc(np.equal, _ANY, _predicate),
    "logical_and": _ufunc(np.logical_and, "b"),
    "logical_or": _ufunc(np.logical_or, "b"),
    "logical_not": _ufunc(np.logical_not, "b"),
    "where": Operation(
        ("b", _ANY, _ANY),
        lambda op, test, *both: TensorType(_same_dtype(op, *both), _broadcast(op, test, *both)),
        lambda _, *arrays: np.where(*arrays),
    ),
    "cast": Operation(("b" + _NUMERIC,), _cast, lambda op, array: array.astype(op.text)),
    "sum": Operation((_NUMERIC,), _reduction, _sum),
    "min": _reducer(np.minimum, _REAL, lambda dtype: extremes(dtype)[1]),
    "max": _reducer(np.maximum, _REAL, lambda dtype: extremes(dtype)[0]),
    "all": _reducer(np.logical_and, "b", lambda _: True),
    "argmin": Operation((_REAL,), _argmin, lambda _, array: array.argmin(-1).astype(np.int32)),
    "sort": Operation(("if",), _along_rows, lambda _, array: np.sort(array, axis=0)),
    "cumsum": Operation(
        ("f",), _along_rows, lambda _, array: array.cumsum(0, np.float64).astype(array.dtype)
    ),
    "searchsorted": Operation(("if", "if"), _searchsorted, _count_below),
    "length": Operation((_ANY,), _length, lambda _, array: np.int32(len(array))),
    "reshape": Operation((_ANY,), _reshape, lambda op, array: array.reshape(op.integers)),
    "take": Operation((_ANY, "i"), _take, _take_rows),
    "concatenate": Operation((_ANY, _ANY), _concatenate, lambda _, *both: np.concatenate(both)),
    # NumPy gives the product of two bfloat16 matrices as float32.
    "matmul": Operation(("f", "f"), _matmul, lambda _, x, y: (x @ y).astype(x.dtype, copy=False)),
    "transpose": Operation(
        (_ANY,),
        lambda op, matrix: TensorType(matrix.dtype, _matrix(op, matrix)[::-1]),
        lambda _, matrix: matrix.T,
    ),
    "arange": Operation(
        ("i",),
        _from_scalar(np.int32, lambda _: TensorType(np.int32, [None])),
        lambda _, count: np.arange(count, dtype=np.int32),
    ),
    "mix_seed": Operation(
        ("i", "i"),
        _from_scalar(np.int64, lambda _, salt: TensorType(np.int64, salt.shape)),
        lambda _, seed, salt: seeds.mix(seed, salt),
    ),
    "random_uniform": Operation(
        ("i",),
        _from_scalar(np.int64, lambda op: TensorType(np.float32, op.integers)),
        lambda op, seed: seeds.uniform(seed, op.integers),
    ),
    "require": Operation(("b", _ANY), _from_scalar(np.bool_, lambda _, value: value), _require),
}
# The operations that treat each element by itself, and broadcast their operands.
ELEMENTWISE = frozenset(
    [
        "where",
        "cast",
        *(x for x, how in OPERATIONS.items() if how.rule in (_elementwise, _predicate)),
    ]
)
