"""Keras' `Normalization` layers, which compute with a copy of their weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf


def refresh_statistics(model: keras.Layer) -> None:
    """Make the layers' copies equal to their weights."""
    # A graph's tensors would stay in layers that outlive the graph.
    for layer in _normalizations(model) if tf.executing_eagerly() else ():
        layer.finalize_state()


@contextlib.contextmanager
def current_statistics(model: keras.Layer) -> Iterator[None]:
    """Refresh the copies during a trace only, since the user may hold the same layers."""
    copies = [(layer, layer.mean, layer.variance) for layer in _normalizations(model)]
    try:
        for layer, _, _ in copies:
            layer.finalize_state()
        yield
    finally:
        for layer, mean, variance in copies:
            layer.mean, layer.variance = mean, variance


def _normalizations(model: keras.Layer) -> list[Any]:
    layers = model._flatten_layers(include_self=False)
    return [x for x in layers if isinstance(x, keras.layers.Normalization) and x.built]
