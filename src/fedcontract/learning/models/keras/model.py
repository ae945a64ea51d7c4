"""A Keras 3 model with its loss, its metrics and the type of its batches."""

from __future__ import annotations

import collections
import functools
import inspect
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from fedcontract.learning.models.keras import checks, compiling, defaults, state
from fedcontract.learning.models.keras.checks import overrides
from fedcontract.learning.models.keras.structures import as_keras, symbolic_ends
from fedcontract.learning.models.tensorflow.interfaces import (
    BatchOutput,
    VariableModel,
    split_batch,
)
from fedcontract.learning.models.tensorflow.passes import count_examples
from fedcontract.tensorflow.specs import spec_of
from fedcontract.types.algebra import to_type
from fedcontract.types.parts import in_containers, tensor_types
from fedcontract.types.source import explain, type_error

_DECORATION = re.compile(
    r"\x1b\[\d*m|Exception encountered when calling|Arguments received .*", re.S
)


class KerasModel(VariableModel):
    """What `from_keras_model` returns. Algorithms use `run`, and users' loops `forward_pass`."""

    def __init__(
        self,
        model: keras.Model,
        loss: Any = None,
        input_spec: Any = None,
        loss_weights: Any = None,
        metrics: Any = None,
    ) -> None:
        _check_supported(model)
        compiling.compile_with(model, loss, loss_weights, metrics)
        if not tf.executing_eagerly():
            state.make_global_seed()
        self.keras_model = model
        self.input_spec = defaults.implied_spec(model) if input_spec is None else input_spec
        self.batch_type = to_type(self.input_spec)
        self._counters = (
            keras.metrics.Mean("loss"),
            keras.metrics.Sum("num_examples", "int64"),
            keras.metrics.Sum("num_batches", "int64"),
        )
        self._is_traced = False
        if not all(layer.built for layer in [model, *state.layers_in(model)]):
            self.build()
        self.trainable_variables = [weight.value for weight in model.trainable_weights]
        self.non_trainable_variables = [weight.value for weight in model.non_trainable_weights]

    def build(self) -> None:
        """Make the variables that layers and metrics make on first use. Nothing is run."""
        if self._is_traced:
            return

        def train(*tensors: tf.Tensor) -> None:
            self.run(in_containers(self.batch_type, tensors), training=True)

        specs = map(spec_of, tensor_types(self.batch_type))
        tf.function(train, autograph=False).get_concrete_function(*specs)
        self._is_traced = True

    def run(self, batch: Any, training: bool) -> tuple[BatchOutput, tf.Tensor]:
        """Run a batch and update the metrics. Return the model's output and the loss to report."""
        model = self.keras_model
        x, labels, weight = split_batch(batch)
        count = count_examples(x)
        if rows := state.fixed_rows(model):
            x = checks.checked_rows(x, count, rows)
        try:
            outputs = self.predict_on_batch(x, training)
        except ValueError as error:
            reason = " ".join(_DECORATION.sub("", str(error)).split())
            problem = f"The model cannot take the x of input_spec {self.batch_type}."
            raise ValueError(explain(problem, reason)) from error
        x = as_keras(x, symbolic_ends(model)[0])
        labels, weight = as_keras(labels, outputs), as_keras(weight, outputs)
        labels = checks.checked_labels(model, outputs, labels)
        takes_mode = "training" in inspect.signature(model.compute_loss).parameters
        mode = {"training": training} if takes_mode else {}
        with state.output_losses_by_examples(model, count):
            loss = model.compute_loss(x, labels, outputs, weight, **mode)
        model.compute_metrics(x, labels, outputs, sample_weight=weight)
        return BatchOutput(loss, outputs, count), self._without_penalties(loss)

    def _without_penalties(self, loss: tf.Tensor) -> tf.Tensor:
        model = self.keras_model
        if model.loss is None or overrides(model, "compute_loss"):
            return loss
        for penalty in model.losses:
            loss -= tf.reduce_sum(tf.cast(penalty, loss.dtype))
        return loss

    def own_metrics(self) -> dict[str, keras.Metric]:
        """The model's metrics, apart from the loss, by the names that Keras gives them."""
        self.build()
        listed: list[tuple[str, keras.Metric]] = []
        for metric in self.keras_model.metrics:
            if metric is self.keras_model._compile_metrics:
                listed += zip(metric.result(), metric.metrics, strict=True)
            elif metric.name != "loss":
                listed.append((metric.name, metric))
        named: dict[str, keras.Metric] = {}
        for name, metric in listed:
            stem = _without_serial_number(name, metric)
            choices = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(1)))
            named[next(choice for choice in choices if choice not in named)] = metric
        return named

    def _all_metrics(self) -> dict[str, keras.Metric]:
        return self.own_metrics() | {counter.name: counter for counter in self._counters}

    @functools.cached_property
    def local_variables(self) -> Sequence[Any]:  # type: ignore[override]
        return [x.value for metric in self._all_metrics().values() for x in metric.variables]

    def predict_on_batch(self, x: Any, training: bool = True) -> Any:
        """The model's output."""
        model = self.keras_model
        # As in `fit`, the layers of a model whose `call` does not ask for the mode are not told it.
        mode = {"training": training} if model._call_has_training_arg else {}
        return model(as_keras(x, symbolic_ends(model)[0]), **mode)

    def forward_pass(self, batch_input: Any, training: bool = True) -> BatchOutput:
        if training and (reason := checks.why_not_trained(self.keras_model.trainable_weights)):
            raise TypeError(reason)
        self.build()
        if not tf.executing_eagerly():
            # Unlike Keras' generators, TensorFlow's random ops differ by call and client.
            seed = tf.random.uniform([], 0, 2**62, tf.int64)
            state.reseed(self.keras_model.non_trainable_variables, seed)
        output, loss = self.run(batch_input, training)
        mean_loss, examples, batches = self._counters
        mean_loss.update_state(tf.reduce_mean(loss), output.num_examples)
        examples.update_state(tf.cast(output.num_examples, tf.int64))
        batches.update_state(1)
        return output

    def report_local_outputs(self) -> Mapping[str, Any]:
        return collections.OrderedDict(
            (name, [tf.identity(x.value) for x in metric.variables])
            for name, metric in self._all_metrics().items()
        )

    def metric_finalizers(self) -> Mapping[str, Callable[[Any], Any]]:
        return collections.OrderedDict(
            (name, functools.partial(_result, metric))
            for name, metric in self._all_metrics().items()
        )


def _without_serial_number(name: str, metric: keras.Metric) -> str:
    """A metric's name without the number that Keras adds in later models, as in `auc_1`."""
    stem, _, number = metric.name.rpartition("_")
    is_numbered = number.isdigit() and stem.replace("_", "") == type(metric).__name__.lower()
    return name.removesuffix(f"_{number}") if is_numbered else name


def _result(metric: keras.Metric, totals: Sequence[Any]) -> Any:
    return metric.stateless_result(list(totals))


def _check_supported(model: Any) -> None:
    if not isinstance(model, keras.Model):
        raise type_error(f"Expected a Keras 3 model but got {type(model).__name__}.")
    if overrides(model, "train_step"):
        raise type_error(
            f"{type(model).__name__} overrides train_step, but the algorithm takes the steps.",
            "Move what it computes to compute_loss, or write a learning.models.VariableModel.",
        )
