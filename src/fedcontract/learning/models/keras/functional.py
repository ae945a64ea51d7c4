"""A Keras model as a `FunctionalModel`, for training loops that are written by hand."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from fedcontract.learning.models import normalization
from fedcontract.learning.models.files import WeightNames
from fedcontract.learning.models.keras import checks, compiling, counting, state
from fedcontract.learning.models.keras.model import KerasModel
from fedcontract.learning.models.keras.naming import weight_names
from fedcontract.learning.models.keras.passes import check_additive
from fedcontract.learning.models.keras.structures import as_keras
from fedcontract.learning.models.tensorflow import passes
from fedcontract.learning.models.tensorflow.interfaces import (
    BatchOutput,
    FunctionalModel,
    split_batch,
)
from fedcontract.learning.models.weights import ModelWeights
from fedcontract.learning.optimizers.loss_scale import LossScale
from fedcontract.tensorflow.specs import spec_of
from fedcontract.types import containers
from fedcontract.types.parts import in_containers, tensor_types
from fedcontract.types.source import type_error

# In a user's `tf.function`, AutoGraph would spend seconds on rewriting what needs no rewriting.
_unconverted = tf.autograph.experimental.do_not_convert


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class KerasFunctions(FunctionalModel):
    """A `FunctionalModel` that knows how `fit` would scale its loss, and Keras name its weights."""

    loss_scale: LossScale
    weight_names: WeightNames


def as_functions(
    model: Any, loss_fn: Any, input_spec: Any, metrics_constructor: Any
) -> FunctionalModel:
    """What `functional_model_from_keras` returns."""
    if callable(model) and not isinstance(model, keras.Model):
        model = model()
    wrapper = KerasModel(model, loss_fn, input_spec)
    variables = ModelWeights.from_model(model)
    if any(variable.constraint is not None for variable in variables.trainable):
        raise _needs_more("a constraint")
    if reason := checks.why_not_trained(variables.trainable):
        raise TypeError(reason)
    if state.recurrent_states(model):
        raise _needs_more("a stateful RNN")
    if checks.overrides(model, "compute_loss"):
        raise _needs_more("a compute_loss of its own")
    loss = model._compile_loss  # The model is the user's, and may be compiled again.

    # Keras hangs masks and logits on the output for the loss, so this cannot be a `tf.function`.
    def call(weights: Any, x: Any, training: bool) -> tuple[Any, state.SeededScope]:
        owners, tensors = map(containers.flatten, (variables, weights))
        # Unlike Keras' generators, TensorFlow's random ops differ by call and client.
        seed = tf.random.uniform([], 0, 2**62, tf.int64)
        scope = state.SeededScope(list(zip(owners, tensors, strict=True)), seed)
        before = list(map(scope.get_current_value, owners))
        with scope, normalization.current_statistics(model):
            output = wrapper.predict_on_batch(x, training)
            if model.losses:
                raise _needs_more("a regulariser or an add_loss term")
        for owner, value in zip(owners, before, strict=True):
            if scope.get_current_value(owner) is not value:
                raise _needs_more(f"a weight that changes when it is called, {owner.path}")
        return output, scope

    def check(*tensors: tf.Tensor) -> None:
        _, scope = call(weights, split_batch(in_containers(wrapper.batch_type, tensors))[0], True)
        if stray := state.stray_state(scope):
            raise _needs_more(f"{stray} that changes when it is called")

    def mean_loss(output: Any, label: Any, sample_weight: Any) -> Any:
        label = checks.checked_labels(model, output, as_keras(label, output))
        with keras.StatelessScope():  # It would count each output's loss in variables.
            return loss(label, output, as_keras(sample_weight, output))

    weights = tuple(map(tuple, passes.values_of(variables)))
    specs = map(spec_of, tensor_types(wrapper.batch_type))
    tf.function(check, autograph=False).get_concrete_function(*specs)
    return KerasFunctions(
        initial_weights=(weights[0], weights[1]),
        predict_on_batch_fn=_unconverted(
            lambda weights, x, training: call(weights, x, training)[0]
        ),
        loss_fn=_unconverted(mean_loss),
        metrics_fns=_metric_functions(_metrics(metrics_constructor)),
        input_spec=input_spec,
        loss_scale=compiling.loss_scale(model),
        weight_names=weight_names(model),
    )


def _needs_more(what: str) -> TypeError:
    return type_error(
        f"A FunctionalModel is only a prediction and a loss, but the model has {what}.",
        "Use learning.models.from_keras_model.",
    )


def _metrics(constructor: Any) -> dict[str, keras.Metric]:
    def made(metric: Any) -> Any:
        return metric() if callable(metric) and not isinstance(metric, keras.Metric) else metric

    given = made(constructor) or {}
    if isinstance(given, Mapping):
        return {name: made(metric) for name, metric in given.items()}
    return {metric.name: metric for metric in map(made, containers.flatten(given))}


def _metric_functions(metrics: dict[str, keras.Metric]) -> Any:
    def for_each(function: Callable[[str, keras.Metric], Any]) -> Any:
        return collections.OrderedDict((name, function(name, x)) for name, x in metrics.items())

    def initialize() -> Any:
        # Tuples, since a loop over a dataset would stack a list into one tensor.
        return for_each(
            lambda _, m: tuple(tf.zeros(x.shape, counting.dtype_of(x)) for x in m.variables)
        )

    def update(totals: Any, labels: Any, output: BatchOutput, sample_weight: Any) -> Any:
        def updated(name: str, metric: keras.Metric) -> tuple[Any, ...]:
            pairs = list(zip(metric.variables, totals[name], strict=True))
            mapping = [(x, counting.value_before(x, total)) for x, total in pairs]
            with keras.StatelessScope(mapping) as scope:
                metric.update_state(labels, output.predictions, sample_weight=sample_weight)
            if not tf.executing_eagerly():
                check_additive({name: metric}, scope)
            return tuple(counting.total_after(*pair, scope) for pair in pairs)

        return for_each(updated)

    def finalize(totals: Any) -> Any:
        return for_each(lambda name, metric: metric.stateless_result(list(totals[name])))

    return tuple(map(_unconverted, (initialize, update, finalize)))
