"""Elements as `tf.train.Example`s, which keep values but neither dtypes nor shapes."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from fedcontract.types.algebra import TensorType
from fedcontract.types.source import type_error
from fedcontract.types.values import to_array

Specs = Mapping[str, tf.TensorSpec]

# The format's floats are float32. A feature with this suffix has the bytes of those that it rounds.
_EXACT = "/float64"


def check_storable(specs: Any) -> None:
    """Raise a `TypeError` unless elements with these specs can be written and read back."""
    if not isinstance(specs, Mapping) or not specs:
        raise type_error(
            f"An element must be a mapping from names to tensors, but it is {specs}.",
            "Map each element to a flat dict.",
        )
    for name, spec in specs.items():
        if not isinstance(name, str) or not isinstance(spec, tf.TensorSpec):
            raise type_error(f"The field {name!r} is {spec}.", "Map each element to a flat dict.")
        if spec.dtype.is_complex or spec.dtype in (tf.variant, tf.resource):
            raise type_error(f"The field {name!r} is {spec.dtype.name}, which cannot be stored.")
        if spec.shape.rank is None or spec.shape.as_list().count(None) > 1:
            raise type_error(
                f"The field {name!r} has the shape {spec.shape}, which its values cannot tell.",
                "Leave at most one dimension unknown, with tf.ensure_shape.",
            )


def serialize(element: Mapping[str, Any], specs: Specs) -> bytes:
    """An element of arrays as an Example."""
    example = tf.train.Example()
    for name, spec in specs.items():
        feature, stored = example.features.feature[name], _stored_dtype(spec.dtype)
        values = np.asarray(element[name], object if stored == tf.string else None).reshape(-1)
        if stored == tf.string:
            feature.bytes_list.value.extend(values)
        elif stored == tf.int64:
            feature.int64_list.value.extend(values.astype(np.int64).tolist())
        else:
            rounded = to_array(
                values.astype(np.float64), TensorType(np.float32, None), f"in {name}"
            )
            feature.float_list.value.extend(rounded.tolist())
            if not np.array_equal(rounded, values, equal_nan=True):
                exact = example.features.feature[name + _EXACT].bytes_list
                exact.value.append(values.astype("<f8").tobytes())
    serialized: bytes = example.SerializeToString(deterministic=True)
    return serialized


def parse(dataset: tf.data.Dataset, specs: Specs) -> tf.data.Dataset:
    """A dataset of Examples as one of `OrderedDict`s."""
    features = {name: _feature(spec) for name, spec in specs.items()}
    wide = [name for name, spec in specs.items() if spec.dtype == tf.float64]
    features |= {name + _EXACT: tf.io.FixedLenFeature([], tf.string, "") for name in wide}

    def element(serialized: tf.Tensor) -> Mapping[str, tf.Tensor]:
        stored = tf.io.parse_single_example(serialized, features)
        stored |= {name: _unrounded(stored[name], stored[name + _EXACT]) for name in wide}
        return collections.OrderedDict(
            (name, _restored(stored[name], spec, name)) for name, spec in specs.items()
        )

    return dataset.map(tf.autograph.experimental.do_not_convert(element))


def _stored_dtype(dtype: tf.DType) -> tf.DType:
    return tf.string if dtype == tf.string else tf.float32 if dtype.is_floating else tf.int64


def _feature(spec: tf.TensorSpec) -> Any:
    if spec.shape.is_fully_defined():
        return tf.io.FixedLenFeature(spec.shape, _stored_dtype(spec.dtype))
    return tf.io.FixedLenSequenceFeature([], _stored_dtype(spec.dtype), allow_missing=True)


def _unrounded(rounded: tf.Tensor, exact: tf.Tensor) -> tf.Tensor:
    both = [tf.io.decode_raw(exact, tf.float64), tf.cast(tf.reshape(rounded, [-1]), tf.float64)]
    first = tf.reshape(tf.concat(both, 0)[: tf.size(rounded)], tf.shape(rounded))
    return tf.ensure_shape(first, rounded.shape)


def _restored(stored: tf.Tensor, spec: tf.TensorSpec, name: str) -> tf.Tensor:
    if not spec.shape.is_fully_defined():
        stored = tf.reshape(stored, [-1 if size is None else size for size in spec.shape])
    if stored.dtype == spec.dtype or spec.dtype.is_floating:
        return tf.cast(stored, spec.dtype)
    narrowed = tf.cast(stored, spec.dtype)
    fits = tf.raw_ops.Assert(
        condition=tf.reduce_all(tf.equal(tf.cast(narrowed, stored.dtype), stored)),
        data=[f"The field {name!r} holds a number outside the range of {spec.dtype.name}."],
    )
    with tf.control_dependencies([fits]):
        return tf.identity(narrowed)
