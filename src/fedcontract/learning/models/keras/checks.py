"""Mistakes in a Keras model, or between it and its batches, named in the user's terms."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from fedcontract.learning.models.keras.structures import by_output, output_names
from fedcontract.types import containers
from fedcontract.types.source import explain, type_error


def overrides(model: keras.Model, method: str) -> bool:
    """Whether a model has a method of its own in place of Keras'."""
    return getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method)


def why_not_trained(trainable: Iterable[Any]) -> str:
    """The error message for a weight that `fit` overwrites with its gradient, or else ""."""
    for weight in trainable:
        if isinstance(weight, keras.Variable) and weight.overwrite_with_gradient:
            return explain(
                f"The weight {weight.path} has overwrite_with_gradient, as the scales of float8 "
                "layers do. It holds a statistic, which a mean of updates would ruin.",
                "Train in float32 or mixed precision, and quantize the result.",
            )
    return ""


def checked_rows(x: Any, count: tf.Tensor, rows: int) -> Any:
    """Check that a stateful model's batch has a row for each state, and return the inputs."""
    message = (
        f"A stateful RNN needs {rows} examples in every batch, so drop the remainder. This one has:"
    )
    with tf.control_dependencies([_assert(tf.equal(count, rows), message, count)]):
        return containers.map_structure(tf.identity, x)


def is_sparse(loss: Any) -> bool:
    """Whether a loss takes class numbers as its labels."""
    return _built_in_name(loss) == "sparsecategoricalcrossentropy"


def checked_labels(model: keras.Model, outputs: Any, labels: Any) -> Any:
    """Check that the labels' shapes fit and that their classes exist, and return the labels."""
    if labels is None and model.loss is not None:
        raise type_error("The model has a loss, but input_spec has no labels.", "Make it (x, y).")
    names = output_names(model, outputs)
    losses, targets = by_output(model, outputs, model.loss), by_output(model, outputs, labels)
    checks = []
    for name, output, loss, label in zip(
        names, keras.tree.flatten(outputs), losses, targets, strict=True
    ):
        # A loss of the user's may take labels of any shape, and so may CTC and Circle.
        if label is None or _built_in_name(loss) in ("", "ctc", "circle"):
            continue
        options = loss.get_config() if isinstance(loss, keras.Loss) else {}
        if is_sparse(loss) and options.get("axis", -1) != -1:
            continue
        _check_shapes(f" {name!r}" * (len(names) > 1), output, label, sparse=is_sparse(loss))
        if is_sparse(loss):
            checks += _check_classes(output, label, options.get("ignore_class"))
    if not checks:
        return labels
    with tf.control_dependencies(checks):
        return keras.tree.map_structure(tf.identity, labels)


def _built_in_name(loss: Any) -> str:
    """The name of a Keras loss, given as a string, a function or an object. It is "" for others."""
    if loss is None or loss in ("crossentropy", "ce"):  # Keras chooses these by the labels' shape.
        return ""
    resolved = keras.losses.get(loss)
    name = getattr(resolved, "__name__", type(resolved).__name__)
    is_built_in = resolved.__module__.startswith("keras.") and name != "LossFunctionWrapper"
    return name.lower().replace("_", "") if is_built_in else ""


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
                f"{kind}, so the labels need shape {wanted}. "
                "Change the last layers, the loss or input_spec.",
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
    outside = f"A label is outside the {classes} classes of the model, 0 to {classes - 1}:"
    checks = [_assert(low >= 0, outside, low), _assert(high < classes, outside, high)]
    if label.dtype.is_floating:
        # No shape here depends on the values, so the check can be mapped over examples.
        is_whole = tf.equal(tf.floor(label), label)
        message = "A sparse loss needs whole labels, but this one is fractional:"
        culprit = tf.reduce_max(tf.where(is_whole, low, label))
        checks.append(_assert(tf.reduce_all(is_whole), message, culprit))
    return checks


def _assert(condition: tf.Tensor, message: str, culprit: tf.Tensor) -> Any:
    return tf.raw_ops.Assert(condition=condition, data=[message, culprit], summarize=3)
