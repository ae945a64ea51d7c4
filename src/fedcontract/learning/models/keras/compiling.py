"""Compiling a Keras model with what is given, and keeping the rest of what it was compiled with."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import keras

from fedcontract.learning.models.keras import defaults
from fedcontract.learning.models.keras.checks import overrides
from fedcontract.learning.optimizers.loss_scale import LossScale


def compile_with(model: keras.Model, loss: Any, loss_weights: Any, metrics: Any) -> None:
    """Compile a model with what is given, and keep the rest of what it was compiled with."""
    if loss is None and not model.compiled and not overrides(model, "compute_loss"):
        loss = defaults.implied_loss(model)
    if loss is None and loss_weights is not None:
        loss = model.loss
    elif loss is not None and loss_weights is None and model.loss is not None:
        loss, loss_weights = _with_compiled_weights(model, loss)
    if loss is None and metrics is None and model.compiled:
        return
    metrics, weighted = keras.tree.map_structure(_instance, metrics) if metrics else None, None
    if metrics is not None and model._compile_metrics is not None:
        weighted = model._compile_metrics._user_weighted_metrics
    optimizer = model.optimizer if model.compiled else None
    model.compile(optimizer, loss, loss_weights, metrics, weighted, auto_scale_loss=False)


def loss_scale(model: keras.Model) -> LossScale:
    """How `fit` would scale a compiled model's loss."""
    if isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer):
        return LossScale.of(model.optimizer)
    return LossScale(skips=model.optimizer is None and model.dtype_policy.name == "mixed_float16")


def _with_compiled_weights(model: keras.Model, loss: Any) -> tuple[Any, Any]:
    """A new loss and the old weights in one structure, so that each output keeps its weight."""
    tree, weights = keras.tree, model._compile_loss._user_loss_weights
    if weights is None:
        return loss, None
    if not tree.is_nested(model.loss):
        return loss, tree.map_structure(lambda _: tree.flatten(weights)[0], loss)
    if not (isinstance(weights, Mapping) and isinstance(model.loss, Mapping)):
        weights = tree.pack_sequence_as(model.loss, tree.flatten(weights))
    if not tree.is_nested(loss):
        return tree.map_structure(lambda old: None if old is None else loss, model.loss), weights
    # Keras would pair a list with the sorted keys of a dict, and not with the outputs' order.
    if isinstance(model, keras.Function) and not isinstance(model.output, Mapping):
        if not isinstance(weights, Mapping):
            weights = dict(zip(model.output_names, weights, strict=True))
        if not isinstance(loss, Mapping):
            return loss, [weights[name] for name in model.output_names]
    if isinstance(weights, Mapping) and isinstance(loss, Mapping):
        return dict(loss), {name: weights.get(name) for name in loss}
    return loss, weights


def _instance(metric: Any) -> Any:
    """The metric itself or, given a function of no arguments, the metric that it makes."""
    if not callable(metric) or isinstance(metric, keras.Metric):
        return metric
    try:
        inspect.signature(metric).bind()
    except TypeError:
        return metric
    return metric()
