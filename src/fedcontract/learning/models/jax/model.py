"""A model as a JAX function of a tree of weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from fedcontract.extras import require
from fedcontract.learning.models.weights import ModelWeights
from fedcontract.types.source import explain


@attrs.frozen(eq=False, repr=False)
class JaxModel:
    """A loss over any JAX tree of weights, such as Flax's. Algorithms take it as `model_fn`.

    `loss_fn(params, batch)` returns the loss, `(loss, metrics)` or `(loss, metrics, state)`. The
    loss, and each value in the mapping `metrics`, is a mean over the batch or has a row for each
    example. If it has parameters of these names, it is also given a random `key`, the flag
    `training`, and the `state`: a tree that is not trained, such as BatchNorm's statistics.
    """

    loss_fn: Callable[..., Any]
    params: Any
    input_spec: Any
    state: Any = attrs.field(default=(), kw_only=True)

    def to_weights(self, params: Any, state: Any = None) -> ModelWeights:
        """Turn two trees into `ModelWeights`. `state` defaults to the model's first state."""
        tree = require("jax", "jax").tree
        trees = params, self.state if state is None else state
        for given, own in zip(trees, (self.params, self.state), strict=True):
            if tree.structure(given) != tree.structure(own):
                problem = f"Expected {tree.structure(own)} but got {tree.structure(given)}."
                raise ValueError(explain(problem, "Pass a tree like the model's own."))
        return ModelWeights(*([_as_array(x) for x in tree.leaves(each)] for each in trees))

    def params_of(self, weights: ModelWeights) -> Any:
        """The trainable weights of a `ModelWeights`, as a tree like `params`."""
        return _like(self.params, weights.trainable)

    def state_of(self, weights: ModelWeights) -> Any:
        """The non-trainable weights of a `ModelWeights`, as a tree like `state`."""
        return _like(self.state, weights.non_trainable)


def _as_array(leaf: Any) -> Any:
    # A Python number gets the dtype that JAX gives it, which NumPy would widen.
    return np.array(leaf if hasattr(leaf, "dtype") else require("jax.numpy", "jax").asarray(leaf))


def _like(example: Any, leaves: Any) -> Any:
    tree = require("jax", "jax").tree
    return tree.unflatten(tree.structure(example), leaves)
