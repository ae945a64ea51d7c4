"""Types and arrays in TensorFlow's terms."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np
import tensorflow as tf

from fedcontract.fingerprints.arrays import is_sealed
from fedcontract.tensorflow import grappler
from fedcontract.types.algebra import TensorType, Type
from fedcontract.types.dtypes import STRING
from fedcontract.types.parts import Array, is_bulky

# Building graphs is not safe from several threads at once.
BUILDING = threading.RLock()


def spec_of(part: Type) -> tf.TensorSpec:
    """The tensor that holds a part in a graph. A sequence is a dataset's variant tensor."""
    if isinstance(part, TensorType):
        return tf.TensorSpec(part.shape, tf.string if part.dtype == STRING else part.dtype)
    return tf.TensorSpec([], tf.variant)


def to_tensor(array: Array) -> tf.Tensor:
    """An array as a tensor. On a CPU, an eager one shares the memory of a sealed array."""
    if array.dtype == object:
        return tf.constant(array, tf.string)
    return tf.constant(_Uncopied(array) if is_sealed(array) and tf.executing_eagerly() else array)


def borrowed(array: Array) -> tf.Tensor:
    """An eager tensor for one call. It shares the memory of a large array, if that is aligned."""
    return tf.constant(_Uncopied(array)) if is_bulky(array) else to_tensor(array)


class _Uncopied:
    """An array in disguise. TensorFlow copies each `ndarray`, for fear that it may change."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self._array


def to_numpy(tensor: tf.Tensor) -> Array:
    """An eager tensor as an array, also if it is a scalar."""
    return np.asarray(tensor.numpy(), object if tensor.dtype == tf.string else None)


def viewed(tensor: tf.Tensor) -> Array:
    """Like `to_numpy`, but on a CPU the array shares the tensor's memory, so do not write to it."""
    return np.asarray(tensor._numpy(), object if tensor.dtype == tf.string else None)


def shaped(tensor: tf.Tensor, shape: Any) -> tf.Tensor:
    """Tell TensorFlow the shape that a type guarantees, if it has lost track of it."""
    known = tensor.shape.is_subtype_of(tf.TensorShape(shape))
    return tensor if known else tf.ensure_shape(tensor, shape)


def concrete(function: Any, specs: Any, *, jit_compile: bool | None = None) -> Any:
    """Trace one of the library's own functions, outside any graph that is being built."""
    with tf.init_scope():
        traced = tf.function(function, autograph=False, jit_compile=jit_compile)
        return traced.get_concrete_function(*specs)


def call(function: Any, tensors: list[tf.Tensor]) -> Any:
    """Call a `concrete` function directly. Binding arguments by type costs more than a client."""
    with grappler.calling_with(grappler.options()):
        return function._call_flat(tensors, function.captured_inputs)
