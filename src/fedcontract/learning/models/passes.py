"""What the passes over a batch have in common, for every kind of TensorFlow model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedcontract import arrays
from fedcontract.learning.models.local import BatchResult
from fedcontract.learning.models.weights import ModelWeights
from fedcontract.tensorflow import computation
from fedcontract.types import containers
from fedcontract.types.algebra import Type
from fedcontract.types.source import explain
from fedcontract.types.values import infer_type, to_array


def values_of(structure: Any) -> Any:
    """A copy of variables, tensors or numbers, as arrays."""

    def value(x: Any) -> Any:
        x = x.numpy() if hasattr(x, "numpy") else x
        return np.array(to_array(x, arrays.type_of(x)))

    return containers.map_structure(value, structure)


def traced_passes(
    run: Callable[..., BatchResult], weights: ModelWeights, totals: Any, batch_type: Type
) -> dict[str, Any]:
    """The `LocalModel` fields that follow from `run(weights, totals, batch, seed, training)`."""
    types = infer_type(weights), infer_type(totals), batch_type, np.int64

    def train(weights: Any, totals: Any, batch: Any, seed: Any) -> BatchResult:
        return run(weights, totals, batch, seed, True)

    def evaluate(weights: Any, totals: Any, batch: Any, seed: Any) -> BatchResult:
        return run(weights, totals, batch, seed, False)

    return {
        "initial_weights": weights,
        "batch_type": batch_type,
        "zero_totals": totals,
        "train": computation(train, *types),
        "evaluate": computation(evaluate, *types),
    }


def dense_gradients(tape: tf.GradientTape, loss: tf.Tensor, weights: Sequence[Any]) -> list[Any]:
    """A gradient of each weight's shape, also for an embedding or a weight that is not used."""
    gradients = tape.gradient(loss, list(weights))
    if weights and all(gradient is None for gradient in gradients):
        raise ValueError(explain("The loss depends on none of the model's trainable weights."))
    return [
        tf.zeros_like(weight) if gradient is None else tf.ensure_shape(gradient, weight.shape)
        for weight, gradient in zip(weights, gradients, strict=True)
    ]


def batch_result(loss: Any, num_examples: Any, totals: Any) -> BatchResult:
    """A result whose loss and count are scalars of the dtypes that algorithms expect."""
    count = tf.ensure_shape(tf.cast(num_examples, tf.int64), [])
    return BatchResult(tf.reduce_mean(tf.cast(loss, tf.float32)), count, totals)


def count_examples(batch: Any) -> tf.Tensor:
    """The length of a batch's first tensor."""
    return tf.shape(containers.flatten(batch)[0])[0]
