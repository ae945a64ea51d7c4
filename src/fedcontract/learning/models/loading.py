"""The doors to models, behind which TensorFlow and Keras are imported."""

from __future__ import annotations

from typing import Any

from fedcontract.learning.models.interfaces import VariableModel
from fedcontract.learning.models.local import LocalModel


def from_keras_model(
    keras_model: Any,
    loss: Any = None,
    input_spec: Any = None,
    loss_weights: Any = None,
    metrics: Any = None,
) -> VariableModel:
    """A Keras 3 model, ready for an algorithm. It is built and compiled on the way.

    `loss`, `loss_weights` and `metrics` are as for `keras.Model.compile`, and default to those of a
    compiled model. `input_spec` describes a batch: `(x, y)`, `(x, y, sample_weight)` or a mapping
    with those keys. By default it follows from the model's inputs and the loss.
    """
    from fedcontract.learning.models.keras_model import KerasModel

    return KerasModel(keras_model, loss, input_spec, loss_weights, metrics)


def local_model(model_fn: Any) -> LocalModel:
    """The computations of whatever an algorithm was given as its model."""
    if isinstance(model_fn, LocalModel):
        return model_fn
    from fedcontract.learning.models import tracing

    return tracing.local_model(model_fn)
