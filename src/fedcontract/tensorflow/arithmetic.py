"""The IR's arithmetic in TensorFlow ops. Each agrees with its NumPy meaning in `ir.arithmetic`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from fedcontract.ir import seeds, sums
from fedcontract.ir.arithmetic import Arithmetic, by_name
from fedcontract.tensorflow.specs import to_tensor


def apply(op: Arithmetic, *operands: Any) -> tf.Tensor:
    """The result of an operation on tensors or arrays."""
    tensors = [
        to_tensor(x) if isinstance(x, np.ndarray) else tf.convert_to_tensor(x) for x in operands
    ]
    if op.name in _WITH_OPTIONS:
        return _WITH_OPTIONS[op.name](op, *tensors)
    return (_OTHER_NAMES.get(op.name) or getattr(tf.math, op.name))(*tensors)


def add_up(op: Arithmetic, tensor: tf.Tensor, run: Callable[..., tf.Tensor] = apply) -> tf.Tensor:
    """The operation `sum`, whose steps before and after adding go through `run`."""
    wide = sums.over_axes(np.dtype(tensor.dtype.as_numpy_dtype), op.integers)
    partial = [tf.reduce_sum(x, op.integers or None) for x in wide.widened(by_name(run), tensor)]
    return wide.narrowed(by_name(run), partial)


def mix(seed: tf.Tensor, salt: Any) -> tf.Tensor:
    """As `ir.seeds.mix`."""
    seed, salt = (tf.bitcast(tf.cast(part, tf.int64), tf.uint64) for part in (seed, salt))
    bits = seed + (salt + _unsigned(1)) * _unsigned(seeds.STEP)
    for shift, factor in seeds.ROUNDS:
        shifted = tf.bitwise.right_shift(bits, _unsigned(shift))
        bits = tf.bitwise.bitwise_xor(bits, shifted) * _unsigned(factor)
    return tf.bitcast(bits, tf.int64)


def _unsigned(number: int) -> tf.Tensor:
    return tf.constant(np.uint64(number))


def _uniform(op: Arithmetic, seed: tf.Tensor) -> tf.Tensor:
    bits = tf.bitcast(mix(seed, tf.range(math.prod(op.integers), dtype=tf.int64)), tf.uint64)
    top = tf.bitcast(tf.bitwise.right_shift(bits, _unsigned(40)), tf.int64)
    return tf.reshape(tf.cast(top, tf.float32) * 2.0**-24, tf.constant(op.integers, tf.int64))


def _require(op: Arithmetic, condition: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    with tf.control_dependencies([tf.raw_ops.Assert(condition=condition, data=[op.text])]):
        return tf.identity(value)


def _floor_divide(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    # A half float's quotient would often be rounded up to a whole number before its floor is taken.
    wide = tf.float32 if x.dtype in (tf.float16, tf.bfloat16) else x.dtype
    return tf.cast(tf.raw_ops.FloorDiv(x=tf.cast(x, wide), y=tf.cast(y, wide)), x.dtype)


def _searchsorted(ordered: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    if not ordered.dtype.is_floating:
        return tf.searchsorted(tf.cast(ordered, tf.int64), tf.cast(values, tf.int64))
    ordered, values = tf.cast(ordered, tf.float64), tf.cast(values, tf.float64)
    numbers = tf.math.count_nonzero(~tf.math.is_nan(ordered), dtype=tf.int32)  # NaN sorts last.
    return tf.where(tf.math.is_nan(values), numbers, tf.searchsorted(ordered, values))


def _reducer(reduce: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    return lambda op, tensor: reduce(tensor, op.integers or None)


# An operation that is in neither table is the function of its name in `tf.math`.
_OTHER_NAMES: dict[str, Callable[..., tf.Tensor]] = {
    "divide": tf.realdiv,
    "floor_divide": _floor_divide,
    "remainder": tf.math.floormod,
    "power": tf.pow,
    "isfinite": tf.math.is_finite,
    "where": tf.where,
    "argmin": lambda tensor: tf.argmin(tensor, -1, tf.int32),
    "sort": lambda tensor: tf.sort(tensor, axis=0),
    "cumsum": lambda tensor: tf.cast(tf.cumsum(tf.cast(tensor, tf.float64)), tensor.dtype),
    "searchsorted": _searchsorted,
    "length": lambda tensor: tf.shape(tensor, tf.int32)[0],
    "take": lambda tensor, indices: tf.gather(tensor, tf.cast(indices, tf.int64)),
    "concatenate": lambda *both: tf.concat(both, 0),
    "matmul": tf.matmul,
    "transpose": tf.transpose,
    "arange": lambda count: tf.range(tf.maximum(count, 0)),
    "mix_seed": mix,
}
_WITH_OPTIONS: dict[str, Callable[..., tf.Tensor]] = {
    "cast": lambda op, tensor: tf.cast(tensor, op.text),
    "sum": add_up,
    "min": _reducer(tf.reduce_min),
    "max": _reducer(tf.reduce_max),
    "all": _reducer(tf.reduce_all),
    "reshape": lambda op, tensor: tf.reshape(tensor, tf.constant(op.integers, tf.int64)),
    "random_uniform": _uniform,
    "require": _require,
}
