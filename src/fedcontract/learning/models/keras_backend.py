"""What is done about Keras before a model is known to be one, and so without importing it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any

from fedcontract.types.source import type_error

_SWITCH = (
    "Set the environment variable KERAS_BACKEND=tensorflow before Keras is imported. "
    "Weights carry over in a .keras file."
)
_REWRITE = " To stay with PyTorch, write the model as a plain nn.Module for from_torch_model."


def check_backend() -> None:
    """Raise unless Keras runs on TensorFlow."""
    import keras

    if (name := keras.backend.backend()) != "tensorflow":
        raise type_error(
            f"Keras models need Keras' TensorFlow backend, but this one runs on {name}.",
            _SWITCH + _REWRITE * (name == "torch"),
        )


def check_layers(parts: Iterable[Any]) -> None:
    """The same, if any of these is Keras'.

    On PyTorch a layer is an `nn.Module`, but it does not read its weights from that module.
    """
    if any(isinstance(part, getattr(sys.modules.get("keras"), "Layer", ())) for part in parts):
        check_backend()


def build_unscoped(model_fn: Callable[[], Any]) -> Any:
    """Call a function, and leave the names of Keras layers out of those of their `tf.Variable`s.

    TensorFlow keeps a kernel of 35 KiB for each new name, and Keras numbers each new model's
    layers on from the last. The `path` of a Keras variable stays as it is, and so does the name of
    a variable outside a layer, by which a model may pick it.
    """
    if (tf := sys.modules.get("tensorflow")) is None:
        return model_fn()

    def create(next_creator: Callable[..., Any], **options: Any) -> Any:
        scopes = sys.modules.get("keras.src.backend.common.name_scope")
        if not (tf.executing_eagerly() and scopes and scopes.current_path()):
            return next_creator(**options)
        with tf.name_scope(""):
            return next_creator(**options)

    with tf.variable_creator_scope(create):
        return model_fn()
