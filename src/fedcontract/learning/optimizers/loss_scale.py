"""The factor on a loss that keeps small float16 gradients from rounding to zero."""

from __future__ import annotations

from typing import Any

import attrs
import numpy as np

from fedcontract import arrays

_GREATEST = 2.0**64  # An infinite scale could not be halved.


@attrs.frozen
class LossScale:
    """A scale that falls when gradients overflow, and doubles after `growth_steps` good steps.

    `skips` is set if Keras's `fit` would scale this loss too, and so would take no step on a batch
    that overflows.
    """

    initial: float = 2.0**15
    growth_steps: int = 2000
    skips: bool = False

    @classmethod
    def of(cls, optimizer: Any) -> LossScale:
        """The scale of Keras' `LossScaleOptimizer`."""
        return cls(float(optimizer.initial_scale), int(optimizer.dynamic_growth_steps), skips=True)

    def first_state(self) -> tuple[Any, Any]:
        """The scale, and the number of steps since it last changed."""
        return np.float32(min(self.initial, _GREATEST)), np.int32(0)

    def next(self, state: Any, used: Any, round_number: Any) -> tuple[Any, Any]:
        """The new state, and whether to skip a step whose gradients needed the scale `used`.

        Only the first round skips. `fit` pays that price once, but a client's scale starts afresh
        in each round, so a client of a few batches would never take a step.
        """
        scale, calm = state
        overflowed = used < scale
        skip = overflowed & (round_number < int(self.skips))
        calm = arrays.where(overflowed, 0, calm + 1)
        grows = (calm >= self.growth_steps) & (scale < _GREATEST)
        scale = arrays.where(skip, scale / 2, arrays.where(grows, 2 * scale, used))
        return (scale, arrays.where(grows, 0, calm)), skip
