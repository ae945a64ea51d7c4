"""What tells one Keras model from another with the same shapes, for a checkpoint to compare."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import keras

_WORDS = ("activation", "recurrent_activation", "padding", "reduction")


def settings_of(model: keras.Model) -> dict[str, Any]:
    """The model's layers and its loss. Names, seeds and initializers differ between two builds."""
    return {**_of_layer(model), "loss": keras.tree.map_structure(_of_loss, model.loss)}


def _of_layer(layer: keras.Layer) -> dict[str, Any]:
    if isinstance(layer, keras.Model):
        return {"layers": [_of_layer(inner) for inner in layer.layers]}
    return _of_object(layer)


def _of_loss(loss: Any) -> Any:
    return _of_object(loss) if isinstance(loss, keras.Loss) else getattr(loss, "__name__", loss)


def _of_object(made: Any) -> dict[str, Any]:
    config = {}
    if type(made).__module__.startswith("keras."):
        with contextlib.suppress(Exception):  # It may hold a user's object that has no config.
            config = made.get_config()
    return {"class": type(made).__name__, **_of_config(config)}


def _of_config(config: Mapping[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in config.items():
        if key != "seed" and isinstance(value, str if key in _WORDS else int | float):
            settings[key] = value
        elif key.endswith("_regularizer") and isinstance(value, Mapping):
            settings[key] = _of_config(value.get("config", {}))
    return settings
