"""Mistakes between a Keras model and its labels, named in the user's terms."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from fedcontract.types.source import explain

_SPARSE = (keras.losses.SparseCategoricalCrossentropy, keras.losses.sparse_categorical_crossentropy)


def is_sparse(loss: Any) -> bool:
    """Whether a loss takes class numbers as its labels."""
    resolved = keras.losses.get(loss)
    return isinstance(resolved, _SPARSE[0]) or resolved is _SPARSE[1]


def checked_labels(model: keras.Model, outputs: Any, labels: Any) -> Any:
    """The labels, once their shapes are seen to fit and their classes to exist."""
    checks = []
    for name, loss, output, label in _pairs(model, outputs, labels):
        if _is_built_in(loss):
            _check_shapes(name, output, label, sparse=is_sparse(loss))
        if is_sparse(loss):
            checks += _check_classes(output, label, getattr(loss, "ignore_class", None))
    with tf.control_dependencies(checks):
        return keras.tree.map_structure(tf.identity, labels)


def by_output(model: keras.Model, outputs: Any, given: Any) -> list[Any] | None:
    """The loss or the label of each output, or None if only Keras can tell how they pair up."""
    if not isinstance(given, Mapping | list | tuple):
        return [given] * len(keras.tree.flatten(outputs))
    if isinstance(given, Mapping):
        names = output_names(model, outputs)
        return [given[name] for name in names] if set(names) <= set(given) else None
    return list(given) if len(given) == len(keras.tree.flatten(outputs)) else None


def output_names(model: keras.Model, outputs: Any) -> list[str]:
    """The name of each output, in the order of `keras.tree.flatten`."""
    if isinstance(outputs, Mapping):
        return [str(path[0]) for path, _ in keras.tree.flatten_with_path(outputs)]
    positions = range(len(keras.tree.flatten(outputs)))
    return list(getattr(model, "output_names", None) or map(str, positions))


def _pairs(model: keras.Model, outputs: Any, labels: Any) -> list[tuple[str, Any, Any, Any]]:
    flat, names = keras.tree.flatten(outputs), output_names(model, outputs)
    losses, targets = by_output(model, outputs, model.loss), by_output(model, outputs, labels)
    if losses is None or targets is None:
        return []
    shown = [f" {name!r}" * (len(flat) > 1) for name in names]
    pairs = zip(shown, losses, flat, targets, strict=True)
    return [pair for pair in pairs if pair[1] is not None and tf.is_tensor(pair[3])]


def _is_built_in(loss: Any) -> bool:
    """A loss of the user's may take labels of any shape, and so may CTC and Circle."""
    resolved = keras.losses.get(loss)
    name = getattr(resolved, "__name__", type(resolved).__name__).lower()
    return resolved.__module__.startswith("keras.") and name not in ("ctc", "circle")


def _check_shapes(name: str, output: tf.Tensor, label: tf.Tensor, *, sparse: bool) -> None:
    if output.shape.rank is None or label.shape.rank is None:
        return
    wanted = output.shape[:-1] if sparse else output.shape
    # Keras adds or drops a last axis of size 1. Any other broadcast would train on nonsense.
    fitting = [wanted, wanted.concatenate([1]), *([wanted[:-1]] if wanted[-1:] == [1] else [])]
    if not any(shape.is_compatible_with(label.shape) for shape in fitting):
        kind = (
            "A sparse loss takes a class for each row of scores"
            if sparse
            else "The loss compares them one to one"
        )
        raise ValueError(
            explain(
                f"The model's output{name} has shape {output.shape}, "
                f"which does not fit the label shape {label.shape}.",
                f"{kind}, so the labels need shape {wanted}. Change the last layers, the loss or input_spec.",
            )
        )


def _check_classes(output: tf.Tensor, label: tf.Tensor, ignored: int | None) -> list[Any]:
    classes = output.shape[-1]
    if classes is None or not (label.dtype.is_integer or label.dtype.is_floating):
        return []
    # This runs for every batch, so it takes as few ops as it can.
    label = tf.cast(label, tf.int32) if label.dtype.is_integer and label.dtype.size < 4 else label
    if ignored is not None:
        label = tf.where(tf.equal(label, ignored), tf.zeros_like(label), label)
    low, high = tf.reduce_min(label), tf.reduce_max(label)
    outside = f"A label is outside the model's {classes} classes, 0 to {classes - 1}:"
    checks = [_assert(low >= 0, outside, low), _assert(high < classes, outside, high)]
    if label.dtype.is_floating:
        fractional = tf.boolean_mask(label, tf.not_equal(tf.floor(label), label))
        message = "A sparse loss needs whole labels, but these are fractional:"
        checks.append(_assert(tf.equal(tf.size(fractional), 0), message, fractional))
    return checks


def _assert(condition: tf.Tensor, message: str, culprit: tf.Tensor) -> Any:
    return tf.raw_ops.Assert(condition=condition, data=[message, culprit], summarize=3)
