"""The functions that load models. They import TensorFlow and Keras only when they are called."""

from __future__ import annotations

from typing import Any

from fedcontract.ir import forks
from fedcontract.learning.models.jax.model import JaxModel
from fedcontract.learning.models.local import LocalModel
from fedcontract.learning.models.tensorflow.interfaces import FunctionalModel, VariableModel
from fedcontract.types.source import explain, type_error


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
    from fedcontract.learning.models.keras.model import KerasModel

    return KerasModel(keras_model, loss, input_spec, loss_weights, metrics)


def functional_model_from_keras(
    keras_model: Any, loss_fn: Any, input_spec: Any, metrics_constructor: Any = None
) -> FunctionalModel:
    """A Keras 3 model, or the one that a function returns, as functions of its weights.

    `metrics_constructor` is a mapping from names to functions that make Keras metrics, or one
    function that makes a metric, or a list or mapping of them. A model with BatchNorm statistics,
    a stateful RNN, regularisers or constraints is refused: it needs `from_keras_model`.
    """
    from fedcontract.learning.models.keras.functional import as_functions

    return as_functions(keras_model, loss_fn, input_spec, metrics_constructor)


def local_model(model_fn: Any) -> LocalModel:
    """Trace a Keras, TensorFlow or JAX model into the computations that algorithms call."""
    if isinstance(model_fn, LocalModel):
        return model_fn
    is_built = hasattr(model_fn, "trainable_variables") and not isinstance(model_fn, type)
    is_function = callable(model_fn) and not is_built
    if is_function:  # Building a model runs its framework's ops.
        forks.check_runtime("tensorflow")
        forks.check_runtime("jax")
    model = model_fn() if is_function else model_fn
    if isinstance(model, JaxModel):
        from fedcontract.learning.models.jax.passes import from_jax

        return from_jax(model)
    import keras

    from fedcontract.learning.models import handwritten
    from fedcontract.learning.models.keras.model import KerasModel
    from fedcontract.learning.models.keras.passes import from_keras

    if isinstance(model, FunctionalModel):
        return handwritten.from_functions(model)
    if not is_function:
        raise type_error(
            f"Expected a function that returns a model but got {type(model_fn).__name__}.",
            "Pass the function that builds the model, without calling it.",
        )
    if not (isinstance(model, keras.Model) or hasattr(model, "forward_pass")):
        raise type_error(
            f"model_fn returned {type(model).__name__}.",
            "Return a Keras 3 model, from_keras_model(...) or a learning.models.VariableModel.",
        )
    _check_distinct(model, model_fn())
    if isinstance(model, KerasModel):
        return from_keras(model)
    if hasattr(model, "forward_pass"):
        return handwritten.from_variables(model_fn)
    return from_keras(KerasModel(model))


def _check_distinct(model: Any, another: Any) -> None:
    if getattr(model, "keras_model", model) is getattr(another, "keras_model", another):
        way_out = (
            "Build a new one in each call. To start from given weights, use set_model_weights."
        )
        raise ValueError(explain("model_fn returned the same model twice.", way_out))
