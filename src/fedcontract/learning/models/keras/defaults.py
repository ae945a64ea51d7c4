"""The loss and the type of batch that a bare Keras model implies."""

from __future__ import annotations

import collections
import functools
import logging

import keras
import tensorflow as tf

from fedcontract.learning.models.keras.checks import is_sparse
from fedcontract.learning.models.keras.structures import by_output, symbolic_ends
from fedcontract.types.source import type_error

_log = logging.getLogger("fedcontract")
_LOSSES = {"softmax": "sparse_categorical_crossentropy", "sigmoid": "binary_crossentropy"}
_GIVE_SPEC = "Return learning.models.from_keras_model(model, loss, input_spec) from model_fn."


def implied_loss(model: keras.Model) -> str:
    """The loss that goes with a model's last activation. The choice is logged once."""
    activation = _last_activation(model)
    if activation not in _LOSSES:
        raise type_error(
            "The model has no loss, and no single last softmax or sigmoid to imply one.",
            "Compile it with a loss, or give one to learning.models.from_keras_model.",
        )
    _announce(activation)
    return _LOSSES[activation]


@functools.cache  # A model is built several times, for training and again for evaluation.
def _announce(activation: str) -> None:
    loss = _LOSSES[activation]
    _log.warning("The model is not compiled; for its %s, the loss is %s.", activation, loss)


def implied_spec(model: keras.Model) -> collections.OrderedDict[str, object]:
    """The specs of a batch: `x` from the model's inputs, and `y` from its outputs and losses."""
    inputs, outputs = symbolic_ends(model)
    if inputs is None:
        problem = "The model has no keras.Input, so its input_spec cannot be inferred."
        raise type_error(problem, _GIVE_SPEC)
    losses = by_output(model, outputs, model.loss)
    if None in losses:
        problem = "Not every output has a loss of its own, so input_spec cannot be inferred."
        raise type_error(problem, _GIVE_SPEC)
    labels = [
        tf.TensorSpec((None, *output.shape[1:-1]), tf.int32)
        if is_sparse(loss)
        else tf.TensorSpec((None, *output.shape[1:]), tf.float32)
        for output, loss in zip(keras.tree.flatten(outputs), losses, strict=True)
    ]
    x = keras.tree.map_structure(lambda x: tf.TensorSpec((None, *x.shape[1:]), x.dtype), inputs)
    y = keras.tree.pack_sequence_as(outputs, labels)
    return collections.OrderedDict(x=_without_lone_list(x), y=_without_lone_list(y))


def _without_lone_list(specs: object) -> object:
    return specs[0] if isinstance(specs, list | tuple) and len(specs) == 1 else specs


def _last_activation(layer: keras.Layer) -> str:
    if isinstance(layer, keras.Sequential):
        return _last_activation(layer.layers[-1]) if layer.layers else ""
    if isinstance(layer, keras.Function):
        return _last_activation(layer.operations[-1]) if len(layer.outputs) == 1 else ""
    if isinstance(layer, keras.layers.TimeDistributed):
        return _last_activation(layer.layer)
    if isinstance(layer, keras.Model):  # Only its code says what comes last.
        return ""
    # `layers.Softmax`, `ops.softmax` and `ops.sigmoid` go by the name of their class.
    activation = getattr(layer, "activation", type(layer))
    return str(getattr(activation, "__name__", "")).lower()
