"""What the passes over a batch have in common, for every kind of TensorFlow model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedcontract import arrays
from fedcontract.fingerprints.arrays import lent
from fedcontract.learning.models.examples import example_type
from fedcontract.learning.models.local import BatchResult
from fedcontract.learning.models.weights import ModelWeights
from fedcontract.learning.optimizers.loss_scale import LossScale
from fedcontract.tensorflow import arithmetic, computation
from fedcontract.tensorflow.specs import viewed
from fedcontract.tensorflow.stored import graphs
from fedcontract.tracing.computation import Computation
from fedcontract.types import containers
from fedcontract.types.algebra import Type
from fedcontract.types.source import explain
from fedcontract.types.values import infer_type, to_array

Differentiate = Callable[[tf.GradientTape, tf.Tensor, Sequence[Any]], list[Any]]

# Below this, float16 rounds the loss's own gradient to zero.
_LEAST_SCALE = 2.0**-24


def values_of(structure: Any) -> Any:
    """A copy of variables, tensors or numbers, as arrays."""

    def value(x: Any) -> Any:
        x = x.numpy() if hasattr(x, "numpy") else x
        return np.array(to_array(x, arrays.type_of(x)))

    return containers.map_structure(value, structure)


def lent_values(variables: Any) -> Any:
    """The present values of variables, with no copy on a CPU.

    That is safe, because TensorFlow copies a variable's memory before a write if a tensor holds it.
    """
    return containers.map_structure(lambda x: lent(viewed(tf.convert_to_tensor(x))), variables)


def traced_passes(
    run: Callable[..., BatchResult],
    weights: ModelWeights,
    totals: Any,
    batch_type: Type,
    loss_scale: LossScale,
) -> dict[str, Any]:
    """The `LocalModel` fields that follow from `run(weights, totals, batch, seed, differentiate)`.

    `differentiate` is None in evaluation. `loss_scale` is used if the model computes in float16.
    """
    types = infer_type(weights), infer_type(totals), batch_type, np.int64
    idle: list[int] = []

    def differentiate(tape: tf.GradientTape, loss: Any, sources: Any, scale: Any = None) -> Any:
        gradients = tape.gradient(
            loss,
            list(sources),
            None if scale is None else tf.cast(scale, loss.dtype) * tf.ones_like(loss),
        )
        idle[:] = [at for at, gradient in enumerate(gradients) if gradient is None]
        if sources and len(idle) == len(sources):
            raise ValueError(explain("The loss depends on none of the model's trainable weights."))
        return [_dense(*pair, scale) for pair in zip(gradients, sources, strict=True)]

    def train(weights: Any, totals: Any, batch: Any, seed: Any) -> BatchResult:
        return run(weights, totals, batch, seed, differentiate)

    def train_scaled(weights: Any, totals: Any, batch: Any, seed: Any, scale: Any) -> BatchResult:
        scaled = functools.partial(differentiate, scale=scale)
        return run(weights, totals, batch, seed, scaled)._replace(scale=scale)

    def evaluate(weights: Any, totals: Any, batch: Any, seed: Any) -> BatchResult:
        return run(weights, totals, batch, seed, None)

    evaluation = computation(evaluate, *types)
    is_mixed = _narrows_to_float16(evaluation)
    if is_mixed:
        training = _until_finite(computation(train_scaled, *types, np.float32))
    else:
        training = computation(train, *types)

    def example_gradient(weights: Any, example: Any) -> Any:
        batch = containers.map_structure(lambda x: tf.expand_dims(x, 0), example)
        start = containers.map_structure(tf.constant, totals)
        seed = tf.random.uniform([], 0, 2**62, tf.int64)  # The runtime gives each record its own.
        if is_mixed:
            return training(weights, start, batch, seed, loss_scale.first_state()[0]).gradients
        return train(weights, start, batch, seed).gradients

    return {
        "initial_weights": weights,
        "batch_type": batch_type,
        "zero_totals": totals,
        "train": training,
        "evaluate": evaluation,
        "example_gradient": lambda: computation(
            example_gradient, types[0], example_type(batch_type)
        ),
        "differentiate": _gradient_of,
        "idle": tuple(idle),
        "loss_scale": loss_scale if is_mixed else None,
    }


def _gradient_of(term: Callable[..., Any], *types: Type) -> Computation:
    def loss_term_gradient(weights: Any, inputs: Any) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(weights)
            value = tf.convert_to_tensor(term(arithmetic.apply, weights, inputs))
        return [
            _dense(*pair, None) for pair in zip(tape.gradient(value, weights), weights, strict=True)
        ]

    gradient: Computation = computation(loss_term_gradient, *types)
    return gradient


def _dense(gradient: Any, weight: Any, scale: tf.Tensor | None) -> tf.Tensor:
    """A gradient of the weight's shape, also for an embedding or a weight that is not used."""
    if gradient is None:
        return tf.zeros_like(weight)
    gradient = tf.ensure_shape(gradient, weight.shape)
    if scale is None:
        return gradient
    wide = tf.float32 if gradient.dtype in (tf.float16, tf.bfloat16) else gradient.dtype
    return tf.cast(tf.cast(gradient, wide) / tf.cast(scale, wide), gradient.dtype)


def _narrows_to_float16(leaf: Any) -> bool:
    return any(
        node.op == "Cast" and node.attr["DstT"].type == tf.float16.as_datatype_enum
        for node in graphs.all_nodes(graphs.GraphDef.FromString(leaf.body.payload))
    )


def _until_finite(attempt: Any) -> Computation:
    """A training pass that halves the loss's scale until the gradients do not overflow."""

    def train(weights: Any, totals: Any, batch: Any, seed: Any, scale: Any) -> BatchResult:
        first: BatchResult = attempt(weights, totals, batch, seed, scale)

        def overflows(gradients: Any, scale: Any) -> Any:
            is_finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(x)) for x in gradients])
            return ~is_finite & tf.math.is_finite(first.loss) & (scale > _LEAST_SCALE)

        def halve(_: Any, scale: Any) -> Any:
            return attempt(weights, totals, batch, seed, scale / 2).gradients, scale / 2

        gradients, used = tf.while_loop(overflows, halve, (first.gradients, scale))
        # What no scale mends is no overflow, and must reach the weights so that it is reported.
        return first._replace(gradients=gradients, scale=tf.where(used > _LEAST_SCALE, used, scale))

    training: Computation = computation(train, *attempt.type_signature.parameter)
    return training


def batch_result(loss: Any, num_examples: Any, totals: Any) -> BatchResult:
    """A result whose loss and count are scalars of the dtypes that algorithms expect."""
    count = tf.ensure_shape(tf.cast(num_examples, tf.int64), [])
    return BatchResult(tf.reduce_mean(tf.cast(loss, tf.float32)), count, totals)


def count_examples(batch: Any) -> tf.Tensor:
    """The length of a batch's first tensor."""
    return tf.shape(containers.flatten(batch)[0])[0]
