"""Steps of `tf.data` that are applied to one client after another."""

from __future__ import annotations

import functools
import logging
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from fedcontract.data.batching import check_batching
from fedcontract.fingerprints.functions import function_settings
from fedcontract.fingerprints.settings import is_same
from fedcontract.tensorflow.leaf import BUILDING
from fedcontract.tensorflow.stored import reseeding
from fedcontract.types.source import type_error


class TracedOnce:
    """A function that gives a dataset, traced once for all clients.

    Called from Python, each `map` in it would be traced again for each client. That takes longer
    than training a small client does. It is traced anew if a number or word that it reads changes.
    """

    def __init__(self, function: Callable[[Any], Any], argument: Any) -> None:
        self._function, self._argument = function, argument
        self._settings: Any = None

    def __call__(self, argument: Any) -> tf.data.Dataset:
        if not isinstance(self._function, type):
            self._forget_if_changed()
        if not tf.executing_eagerly() or self._traced is None or self._follows_global_seed():
            return checked_dataset(self._function(argument), self._function)
        dataset = (traced := self._traced)(argument)
        dataset.traced_by = traced  # Tables and Python callbacks live only as long as their trace.
        return dataset

    def _forget_if_changed(self) -> None:
        settings = function_settings(self._function, "function")
        if not is_same(self._settings, settings):
            self._settings = settings
            for name in ("_traced", "_is_random"):
                vars(self).pop(name, None)

    def _follows_global_seed(self) -> bool:
        """Whether it is random under a global seed, which a trace would freeze for all clients."""
        return self._is_random and tf.compat.v1.get_seed(None) != (None, None)

    @functools.cached_property
    def _is_random(self) -> bool:
        return reseeding.is_random(self._traced.graph.as_graph_def())

    @functools.cached_property
    def _traced(self) -> Any:
        def unseeded(argument: Any) -> Any:
            tf.compat.v1.get_default_graph().seed = None
            return self._function(argument)

        function = tf.function(unseeded, autograph=False)
        generators = _global_generators()
        try:
            with BUILDING:
                traced = function.get_concrete_function(self._argument)
        except Exception as error:
            # It may need eager tensors. If it is just wrong, the plain call raises this again.
            logging.getLogger("fedcontract").info("Not traceable, so run per client: %s", error)
            return None
        if _global_generators() != generators:  # Every client would get the numbers just drawn.
            return None
        return traced if isinstance(traced.structured_outputs, tf.data.Dataset) else None


def _global_generators() -> Any:
    _, words, *rest = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), rest


def checked_dataset(result: Any, function: Callable[..., Any]) -> tf.data.Dataset:
    """Return the result of a user's function, or raise a `TypeError` if it is no dataset."""
    if not isinstance(result, tf.data.Dataset):
        name = getattr(function, "__name__", "The function")
        raise type_error(f"{name} returns a {type(result).__name__}.", "Return a tf.data.Dataset.")
    return result


def in_batches(
    dataset: tf.data.Dataset, batch_size: int, epochs: int, shuffle_seed: int | None
) -> tf.data.Dataset:
    """A dataset in batches that never span two epochs, in the same order on every reading."""
    check_batching(batch_size, epochs)
    if shuffle_seed is None or epochs == 0:
        return dataset.batch(batch_size).repeat(epochs)
    whole = tf.data.UNKNOWN_CARDINALITY
    passes = [
        dataset.shuffle(whole, int(seed), reshuffle_each_iteration=False).batch(batch_size)
        for seed in np.random.default_rng(shuffle_seed).integers(1, 2**31 - 1, epochs)
    ]
    return functools.reduce(tf.data.Dataset.concatenate, passes)
