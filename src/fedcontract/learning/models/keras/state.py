"""The state that Keras keeps beside a model's weights: seeds, RNN states, losses and statistics."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.random.seed_generator import global_seed_generator

from fedcontract import arrays
from fedcontract.learning.models.keras.structures import symbolic_ends
from fedcontract.tensorflow.stored import graphs


def layers_in(model: keras.Layer) -> list[Any]:
    """Every layer of a model, at any depth, also those inside wrappers and custom layers."""
    return list(model._flatten_layers(include_self=False))


def recurrent_states(model: keras.Layer) -> list[Any]:
    """The variables that stateful RNNs carry from batch to batch. Keras lists them nowhere."""
    recurrent = [x for x in layers_in(model) if isinstance(x, keras.layers.RNN) and x.states]
    return list(keras.tree.flatten([list(layer.states) for layer in recurrent]))


def fixed_rows(model: keras.Model) -> int | None:
    """The size that a stateful model's batches must have, or None for any other model."""
    if not (states := recurrent_states(model)):
        return None
    inputs, _ = symbolic_ends(model)
    rows: int | None = (states if inputs is None else keras.tree.flatten(inputs))[0].shape[0]
    return rows


def is_seed(variable: Any) -> bool:
    """Whether a Keras or TensorFlow variable is the state of a `keras.random.SeedGenerator`."""
    return "seed_generator_state" in variable.name


def reseed(variables: Iterable[Any], seed: tf.Tensor) -> None:
    """Set each seed generator among the variables from one int64 seed.

    Variables start afresh in each call of a computation, so that every client would otherwise draw
    the same masks in every round.
    """
    for position, variable in enumerate(filter(is_seed, variables)):
        variable.assign(_generator_state(seed, position, variable.dtype))


def make_global_seed() -> None:
    """Create Keras' global seed outside any graph, so that it outlives the first computation."""
    with tf.init_scope():
        state = global_seed_generator().state
    if not (is_seed(state) and is_seed(state.value)):
        raise RuntimeError(
            f"Keras {keras.__version__} calls a seed {state.name!r}, so seeds cannot be told from "
            "other variables. Upgrade fedcontract, or use an earlier Keras."
        )


def _generator_state(seed: tf.Tensor, position: int, dtype: Any) -> tf.Tensor:
    # Both words, since a server could search through 31 bits for a client's secret draws.
    words = [arrays.mix_seed(seed, position) % 2**31, arrays.mix_seed(seed, -1 - position) % 2**30]
    return tf.cast(tf.stack(words), dtype)


class SeededScope(keras.StatelessScope):  # type: ignore[misc]
    """A scope in which tensors replace variables, and all of Keras' seeds derive from one seed.

    A seed is derived when it is first read. That reaches generators that the model does not list,
    such as the global one, and costs a model without any nothing.
    """

    def __init__(self, mapping: Iterable[tuple[Any, Any]], seed: tf.Tensor) -> None:
        super().__init__(mapping, collect_losses=True)
        self._seed, self._generators = seed, 0
        self.strays: list[Any] = []

    def add_update(self, update: tuple[Any, Any]) -> None:
        """Record an assignment, and note the variable if the scope has no tensor for it."""
        if super().get_current_value(update[0]) is None and not is_seed(update[0]):
            self.strays.append(update[0])
        super().add_update(update)

    def get_current_value(self, variable: Any) -> Any:
        if is_seed(variable) and super().get_current_value(variable) is None:
            self._generators += 1
            is_traced = tf.is_symbolic_tensor(self._seed)  # The read may be in a loop or a branch.
            with self._seed.graph.as_default() if is_traced else contextlib.nullcontext():
                state = _generator_state(self._seed, self._generators, variable.dtype)
            self.add_update((variable, state))
        return super().get_current_value(variable)


def stray_state(scope: SeededScope) -> str:
    """A variable that a traced model has changed though it is no weight, or "" if there is none."""
    if scope.strays:
        return f"the variable {scope.strays[0].path}"
    nodes = graphs.all_nodes(tf.compat.v1.get_default_graph().as_graph_def())
    assigns = any(node.op.startswith(("Assign", "ResourceScatter")) for node in nodes)
    return "a tf.Variable" if assigns else ""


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
