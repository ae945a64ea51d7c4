"""The functions that load models. They import a framework only when they are called."""

from __future__ import annotations

import gc
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fedcontract.extras import require
from fedcontract.ir import forks
from fedcontract.learning.models.jax.model import JaxModel
from fedcontract.learning.models.keras_backend import build_unscoped, check_backend, check_layers
from fedcontract.learning.models.local import LocalModel
from fedcontract.learning.models.tensorflow.interfaces import FunctionalModel, VariableModel
from fedcontract.learning.models.weights import ModelWeights, is_torch_model, is_torch_module
from fedcontract.types import containers
from fedcontract.types.source import explain, type_error

if TYPE_CHECKING:
    from fedcontract.learning.models.torch.model import TorchModel

_MANY_WEIGHTS = 2**23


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
    check_backend()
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
    check_backend()
    from fedcontract.learning.models.keras.functional import as_functions

    return as_functions(keras_model, loss_fn, input_spec, metrics_constructor)


def from_torch_model(
    module: Any, *, loss: Callable[..., Any], input_spec: Any, metrics: Any = None
) -> TorchModel:
    """A `torch.nn.Module`, ready for an algorithm. The module is left as it is.

    `loss(output, y)` is a module or a function. `input_spec` is the type of a batch `(x, y)`, or an
    example of one. An `x` that is a tuple is passed by position, and one that is a dict by name.
    `metrics` is a list or a mapping of "accuracy" and of functions of `(output, y)`, which return
    a tensor to take the mean of, or a pair `(sum, count)`.
    """
    require("torch", "torch")
    from fedcontract.learning.models.torch.model import TorchModel

    return TorchModel(module, loss, input_spec, metrics)


def local_model(model_fn: Any) -> LocalModel:
    """Trace a model of any framework into the computations that algorithms call."""
    if isinstance(model_fn, LocalModel):
        return model_fn
    is_built = hasattr(model_fn, "trainable_variables") and not isinstance(model_fn, type)
    is_function = callable(model_fn) and not is_built and not is_torch_module(model_fn)
    if is_function:  # Building a model runs its framework's ops.
        forks.check_runtime("tensorflow")
        forks.check_runtime("jax")
    model = build_unscoped(model_fn) if is_function else model_fn
    if isinstance(model, JaxModel):
        from fedcontract.learning.models.jax.passes import from_jax

        return from_jax(model)
    if is_torch_model(model):
        from fedcontract.learning.models.torch.passes import from_torch
        from fedcontract.learning.models.torch.rebuilding import without_module

        local = from_torch(model)
        if is_function and _count(local.initial_weights) > _MANY_WEIGHTS:
            local = without_module(local, lambda: from_torch(model_fn()))
            del model
            gc.collect()  # Tracing leaves the module in cycles.
        return local
    if is_torch_module(model):
        raise type_error(
            f"{type(model).__name__} is a PyTorch module, which has no loss and no type of batch.",
            "Wrap it: learning.models.from_torch_model(module, loss=..., input_spec=...).",
        )
    check_layers([model])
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
            "Return a Keras 3 model, from_keras_model(...), from_torch_model(...), a JaxModel "
            "or a learning.models.VariableModel.",
        )
    _check_distinct(model, build_unscoped(model_fn))
    if _count(ModelWeights.from_model(model)) > _MANY_WEIGHTS:
        gc.collect()  # The second model is in cycles, and might otherwise last for many rounds.
    if isinstance(model, KerasModel):
        return from_keras(model)
    if hasattr(model, "forward_pass"):
        return handwritten.from_variables(model_fn)
    return from_keras(KerasModel(model))


def _count(weights: ModelWeights) -> int:
    return sum(math.prod(x.shape) for x in containers.flatten(weights))


def _check_distinct(model: Any, another: Any) -> None:
    if getattr(model, "keras_model", model) is getattr(another, "keras_model", another):
        way_out = (
            "Build a new one in each call. To start from given weights, use set_model_weights."
        )
        raise ValueError(explain("model_fn returned the same model twice.", way_out))
