"""Keras 3 models: wrapped with a loss and metrics, or completed from what a bare one implies."""

from __future__ import annotations

import collections
import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from fedcontract.learning.models import keras_checks
from fedcontract.learning.models.interfaces import BatchOutput, VariableModel, split_batch
from fedcontract.types import containers
from fedcontract.types.algebra import StructType, TensorType, Type, to_type
from fedcontract.types.dtypes import dtype_name
from fedcontract.types.parts import in_containers, tensor_types
from fedcontract.types.source import explain, type_error

_log = logging.getLogger("fedcontract")
_IMPLIED_LOSSES = {"softmax": "sparse_categorical_crossentropy", "sigmoid": "binary_crossentropy"}


class KerasModel(VariableModel):
    """A compiled and built Keras model, with the type of its batches."""

    def __init__(
        self, model: keras.Model, loss: Any, input_spec: Any, loss_weights: Any, metrics: Any
    ) -> None:
        if not isinstance(model, keras.Model):
            raise type_error(f"Expected a Keras 3 model but got {type(model).__name__}.")
        if keras.backend.backend() != "tensorflow":
            raise type_error(
                "Keras models need Keras' TensorFlow backend.", "Set KERAS_BACKEND=tensorflow."
            )
        if loss is not None or not model.compiled:
            model.compile(None, loss or _implied_loss(model), loss_weights, _instances(metrics))
        elif metrics is not None or loss_weights is not None:
            model.compile(None, model.loss, loss_weights, _instances(metrics))
        self.keras_model = model
        self._input_spec = _implied_spec(model) if input_spec is None else input_spec
        self.batch_type = to_type(self._input_spec)
        self._build(self.batch_like(_symbolic))

    def batch_like(self, make: Callable[[TensorType], Any]) -> Any:
        """A batch with what `make` gives for the type of each tensor."""
        return in_containers(self.batch_type, map(make, tensor_types(self.batch_type)))

    def _build(self, batch: Any) -> None:
        """Build the model for a symbolic batch, or say why it cannot take it."""
        x = as_keras(split_batch(batch)[0])
        try:
            self.keras_model(x)
        except (ValueError, TypeError) as error:
            reason = str(error).partition("Arguments received by")[0].strip()
            problem = f"The model cannot take the x of input_spec {self.batch_type}: {reason}"
            raise ValueError(explain(problem)) from error

    @property
    def input_spec(self) -> Any:
        return self._input_spec

    @property
    def trainable_variables(self) -> Sequence[Any]:
        return [weight.value for weight in self.keras_model.trainable_weights]

    @property
    def non_trainable_variables(self) -> Sequence[Any]:
        return [weight.value for weight in self.keras_model.non_trainable_weights]

    @property
    def local_variables(self) -> Sequence[Any]:
        return [variable.value for variable in self.metric_variables()]

    def metric_variables(self) -> list[Any]:
        """The Keras variables of every metric but the loss, which is counted outside the model."""
        metrics = [metric for metric in self.keras_model.metrics if metric.name != "loss"]
        return list({id(x): x for metric in metrics for x in metric.variables}.values())

    def predict_on_batch(self, x: Any, training: bool = True) -> Any:
        """The model's output."""
        return self.keras_model(as_keras(x), training=training)

    def forward_pass(self, batch_input: Any, training: bool = True) -> BatchOutput:
        model = self.keras_model
        x, labels, weight = map(as_keras, split_batch(batch_input))
        outputs = model(x, training=training)
        labels = keras_checks.checked_labels(model, outputs, labels)
        takes_mode = "training" in inspect.signature(model.compute_loss).parameters
        mode = {"training": training} if takes_mode else {}
        loss = model.compute_loss(x=x, y=labels, y_pred=outputs, sample_weight=weight, **mode)
        model.compute_metrics(x, labels, outputs, weight)
        return BatchOutput(loss, outputs, tf.shape(keras.tree.flatten(x)[0])[0])

    def report_local_outputs(self) -> Mapping[str, Any]:
        """The value of each metric so far."""
        results = self.keras_model.get_metrics_result()
        return collections.OrderedDict(item for item in results.items() if item[0] != "loss")


def as_keras(structure: Any) -> Any:
    """The same tensors in the plain lists and dicts that Keras compares structures by."""
    fields = containers.fields_of(structure)
    if fields is None:
        return structure
    if fields and all(name is not None for name, _ in fields):
        return {name: as_keras(member) for name, member in fields}
    return [as_keras(member) for _, member in fields]


def _symbolic(tensor: TensorType) -> keras.KerasTensor:
    if tensor.shape is None:
        raise type_error(f"input_spec has a tensor of unknown rank: {tensor}.", "Give its shape.")
    name = dtype_name(tensor.dtype)
    return keras.KerasTensor(tensor.shape, "string" if name == "str" else name)


def _instances(metrics: Any) -> Any:
    """Metrics, with each function of no arguments replaced by the metric that it makes."""

    def instance(metric: Any) -> Any:
        if not callable(metric) or isinstance(metric, keras.metrics.Metric):
            return metric
        try:
            inspect.signature(metric).bind()
        except TypeError:
            return metric
        return metric()

    return keras.tree.map_structure(instance, metrics) if metrics else None


def _symbolic_ends(model: keras.Model, missing: str) -> tuple[Any, Any]:
    """The inputs and outputs of a model that knows them."""
    try:
        inputs, outputs = model.inputs, model.outputs
    except (AttributeError, ValueError):
        raise type_error(
            f"The model has no keras.Input, so its {missing} cannot be inferred.",
            "Return learning.models.from_keras_model(model, loss, input_spec) from model_fn.",
        ) from None
    if isinstance(model, keras.Sequential):
        return inputs[0], outputs[0]
    return model.input, model.output


def _implied_loss(model: keras.Model) -> str:
    last = model.layers[-1] if model.layers else None
    while isinstance(last, keras.Model | keras.layers.TimeDistributed):
        last = last.layers[-1] if isinstance(last, keras.Model) else last.layer
    activation = getattr(getattr(last, "activation", None), "__name__", None)
    if isinstance(last, keras.layers.Softmax):
        activation = "softmax"
    is_graph = isinstance(model, keras.Sequential) or len(getattr(model, "outputs", ())) == 1
    if activation not in _IMPLIED_LOSSES or not is_graph:
        raise type_error(
            "The model has no loss, and does not end in one softmax or sigmoid that would imply one.",
            "Compile it with a loss, or give one to learning.models.from_keras_model.",
        )
    _log.warning(
        "The model is not compiled; for its %s, the loss is %s.",
        activation,
        _IMPLIED_LOSSES[activation],
    )
    return _IMPLIED_LOSSES[activation]


def _implied_spec(model: keras.Model) -> Type:
    inputs, outputs = _symbolic_ends(model, "input_spec")
    losses = keras_checks.by_output(model, outputs, model.loss)
    if losses is None or None in losses:
        raise type_error("Cannot infer the labels of each output.", "Give an input_spec.")
    labels = [
        TensorType("int32", (None, *output.shape[1:-1]))
        if keras_checks.is_sparse(loss)
        else TensorType("float32", (None, *output.shape[1:]))
        for output, loss in zip(keras.tree.flatten(outputs), losses, strict=True)
    ]
    x = keras.tree.map_structure(
        lambda x: TensorType(tf.as_dtype(x.dtype), (None, *x.shape[1:])), inputs
    )
    y = keras.tree.pack_sequence_as(outputs, labels)
    return StructType({"x": x, "y": y}, collections.OrderedDict)
