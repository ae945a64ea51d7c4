"""Gradient descent, with or without momentum."""

from __future__ import annotations

import collections
from typing import Any

import attrs

from fedcontract import arrays
from fedcontract.learning.optimizers.base import ArrayOptimizer, Optimizer


def build_sgdm(learning_rate: float = 0.01, momentum: float | None = None) -> Optimizer:
    """`velocity = momentum * velocity + gradient`, then `weights -= learning_rate * velocity`."""
    if learning_rate < 0 or not 0 <= (momentum or 0) <= 1:
        raise ValueError("learning_rate cannot be negative, and momentum must be from 0 to 1.")
    return _Sgdm(learning_rate, momentum or 0.0)


@attrs.frozen
class _Sgdm(ArrayOptimizer):
    learning_rate: float
    momentum: float

    def initialize(self, specs: Any) -> Any:
        if not self.momentum:
            return collections.OrderedDict()
        return collections.OrderedDict(
            accumulator=arrays.map_structure(lambda x: arrays.full_like(x, 0), specs)
        )

    def next(self, state: Any, weights: Any, gradients: Any) -> tuple[Any, Any]:
        if self.momentum:
            gradients = arrays.map_structure(
                lambda v, g: self.momentum * v + g, state["accumulator"], gradients
            )
            state = collections.OrderedDict(accumulator=gradients)
        return state, arrays.map_structure(
            lambda w, g: w - self.learning_rate * g, weights, gradients
        )
