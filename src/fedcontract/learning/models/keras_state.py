"""The state that Keras keeps beside a model's weights: seeds, losses and copies of statistics."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.random.seed_generator import global_seed_generator

from fedcontract import arrays


def layers_in(model: keras.Layer) -> list[Any]:
    """Every layer of a model, at any depth, also those inside wrappers and custom layers."""
    return list(model._flatten_layers(include_self=False))


def is_seed(variable: Any) -> bool:
    """Whether a Keras or TensorFlow variable is the state of a `keras.random.SeedGenerator`."""
    return "seed_generator_state" in variable.name


def reseed(variables: Iterable[Any], seed: tf.Tensor) -> None:
    """Derive the seeds among some variables from an int64 one.

    Variables start afresh in each call of a computation, so that every client would otherwise draw
    the same masks in every round.
    """
    for position, variable in enumerate(filter(is_seed, variables)):
        variable.assign(_generator_state(seed, position, variable.dtype))


def make_global_seed() -> None:
    """Keras makes its global seed on first use. In a computation, it would die with the graph."""
    with tf.init_scope():
        global_seed_generator()


def _generator_state(seed: tf.Tensor, position: int, dtype: Any) -> tf.Tensor:
    return tf.cast(tf.stack([arrays.mix_seed(seed, position) % 2**31, 0]), dtype)


class SeededScope(keras.StatelessScope):  # type: ignore[misc]
    """A scope in which variables stand for tensors, and all of Keras' seeds flow from one.

    A seed is derived when it is first read. That reaches generators that the model does not list,
    such as the global one, and costs a model without any nothing.
    """

    def __init__(self, mapping: Iterable[tuple[Any, Any]], seed: tf.Tensor) -> None:
        super().__init__(mapping, collect_losses=True)
        self._seed, self._generators = seed, 0

    def get_current_value(self, variable: Any) -> Any:
        if is_seed(variable) and super().get_current_value(variable) is None:
            self._generators += 1
            with self._seed.graph.as_default():  # The read may be inside a loop or a branch.
                state = _generator_state(self._seed, self._generators, variable.dtype)
            self.add_update((variable, state))
        return super().get_current_value(variable)


@contextlib.contextmanager
def output_losses_by_examples(model: keras.Model, num_examples: tf.Tensor) -> Iterator[None]:
    """Weigh a batch by its size in each output's loss, as Keras does only if that is static."""
    means = [] if model.loss is None else list(model._compile_loss.metrics)
    earlier = [[tf.identity(x.value) for x in mean.variables] for mean in means]
    for mean in means:
        mean.reset_state()
    yield
    for mean, totals in zip(means, earlier, strict=True):
        loss = mean.result()
        for variable, total in zip(mean.variables, totals, strict=True):
            variable.assign(total)
        mean.update_state(loss, num_examples)


def refresh_statistics(model: keras.Layer) -> None:
    """Make `Normalization` layers follow their weights, of which they compute with a copy."""
    # A graph's tensors would stay in layers that outlive the graph.
    for layer in _normalizations(model) if tf.executing_eagerly() else ():
        layer.finalize_state()


@contextlib.contextmanager
def current_statistics(model: keras.Layer) -> Iterator[None]:
    """`refresh_statistics` for the length of a trace: the user may hold the same layers."""
    copies = [(layer, layer.mean, layer.variance) for layer in _normalizations(model)]
    try:
        for layer, _, _ in copies:
            layer.finalize_state()
        yield
    finally:
        for layer, mean, variance in copies:
            layer.mean, layer.variance = mean, variance


def _normalizations(model: keras.Layer) -> list[Any]:
    return [x for x in layers_in(model) if isinstance(x, keras.layers.Normalization) and x.built]
