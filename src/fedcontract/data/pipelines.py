"""Steps of `tf.data` that are applied to one client after another."""

from __future__ import annotations

import functools
import logging
import random
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
import tensorflow as tf

from fedcontract.data.batching import check_batching
from fedcontract.fingerprints.functions import function_settings
from fedcontract.fingerprints.settings import is_same
from fedcontract.tensorflow.data.pipelines import Outline, Traced, outline
from fedcontract.tensorflow.data.rebuilding import inline_maps, may_stay, rebuilt
from fedcontract.tensorflow.specs import BUILDING, call, concrete
from fedcontract.tensorflow.stored import reseeding
from fedcontract.types.source import type_error

_variant = tf.data.experimental.to_variant


class TracedOnce:
    """A function that gives a dataset, traced once for all clients.

    Called from Python, each `map` in it would be traced again for each client. That takes longer
    than training a small client does. It is traced anew if a number or word that it reads changes.

    A call takes tensors or datasets with these `specs`, which `opener` turns into its argument.
    """

    def __init__(
        self,
        function: Callable[[Any], Any],
        *specs: Any,
        opener: Callable[..., Any] = lambda argument: argument,
    ) -> None:
        self._function, self._specs, self._opener = function, specs, opener
        self._settings: Any = None

    def __call__(self, *inputs: Any) -> tf.data.Dataset:
        if not isinstance(self._function, type):
            self._forget_if_changed()
        if not tf.executing_eagerly() or (trace := self._traced) is None or _is_frozen(trace):
            return checked_dataset(self._function(self._opener(*inputs)), self._function)
        return trace.dataset_for(inputs)

    def _forget_if_changed(self) -> None:
        settings = function_settings(self._function, "function")
        if not is_same(self._settings, settings):
            self._settings = settings
            vars(self).pop("_traced", None)

    @functools.cached_property
    def _traced(self) -> _Trace | None:
        results = []

        def unseeded(*inputs: Any) -> list[tf.Tensor]:
            tf.compat.v1.get_default_graph().seed = None
            for source in filter(_is_dataset, inputs):  # Its own steps are added in each call.
                source.traced_steps = Traced(Outline(), _variant(source))
            dataset = checked_dataset(self._function(self._opener(*inputs)), self._function)
            results.append((dataset.element_spec, found := outline(dataset)))
            if found is None:
                return [_variant(dataset)]
            inline_maps(dataset)
            return [_variant(dataset), rebuilt(dataset).variant]

        generators = _global_generators()
        try:
            with BUILDING:
                function = concrete(unseeded, self._specs)
        except Exception as error:
            # It may need eager tensors. If it is just wrong, the plain call raises this again.
            logging.getLogger("fedcontract").info("Not traceable, so run per client: %s", error)
            return None
        if _global_generators() != generators:  # Every client would get the numbers just drawn.
            return None
        (element_spec, found), graph = results[-1], function.graph.as_graph_def()
        steps = found and Outline(found.batch_size, may_stay=may_stay(graph))
        return _Trace(function, element_spec, steps, reseeding.is_random(graph))


@attrs.frozen(eq=False)
class _Trace:
    """A function that gives a dataset's variant, and one more if its steps have an outline."""

    function: Any
    element_spec: Any
    steps: Outline | None
    is_random: bool

    def dataset_for(self, inputs: Sequence[Any]) -> tf.data.Dataset:
        """The function's result for one client."""
        tensors = [_variant(x) if _is_dataset(x) else tf.convert_to_tensor(x) for x in inputs]
        variants = call(self.function, tensors)
        dataset = tf.data.experimental.from_variant(variants[0], self.element_spec)
        dataset.traced_by = self  # Tables and Python callbacks live only as long as their trace.
        if self.steps is not None:
            sources: list[Any] = list(map(outline, filter(_is_dataset, inputs)))
            if all(sources):
                whole = functools.reduce(Outline.after, sources, self.steps)
                dataset.traced_steps = Traced(whole, variants[1])
        return dataset


def _is_frozen(trace: _Trace) -> bool:
    """Whether it is random under a global seed, which a trace would freeze for all clients."""
    return trace.is_random and tf.compat.v1.get_seed(None) != (None, None)


def _is_dataset(value: Any) -> bool:
    return isinstance(value, tf.data.Dataset)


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
