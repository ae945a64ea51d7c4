"""Clip, add up, add noise, divide (McMahan et al., arXiv 1710.06963). A mod does it to one update.

An update is a trained model minus the model that was sent, over all floating-point entries. What
cannot take noise takes no update either: integer arrays and the infinities of a mask stay as sent.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from fedcontract.executors.remote import UpdateRefused
from fedcontract.flower.aggregation.layouts import Reference
from fedcontract.flower.aggregation.models import (
    Model,
    Store,
    is_variance,
    nbytes,
    spans,
    squared_distance,
    wide_dtype,
    widened,
)
from fedcontract.flower.common.typing import NDArray
from fedcontract.ir.noise import with_noise
from fedcontract.types.dtypes import finfo, kind_of

KEY_CLIPPING_NORM, KEY_NORM_BIT = "clipping_norm", "norm_bit"
# An array can hold updates of its own rank or a lower one. Integers have rank 0, and take none.
_RANKS = {"f": 1, "c": 2}


class ClippedSum:
    """The sum of updates to a model, each scaled down to an L2 norm of at most `bound`."""

    def __init__(self, model: Model, bound: float) -> None:
        self._model, self._bound, self._reference = model, bound, Reference(model)
        self._totals = {
            key: np.zeros(tensor.size, wide_dtype(tensor.dtype))
            for key, tensor in model.items()
            if kind_of(tensor.dtype) in _RANKS
        }
        if not self._totals:
            raise UpdateRefused(
                "The model has no floating-point array, so it has no update to clip. "
                "Start from its real arrays, and not from a placeholder."
            )

    def add(self, trained: Model) -> bool:
        """Add a trained model's update, and say if it was clipped. A refusal changes nothing."""
        norm = self._norm(trained)
        scale = self._bound / max(norm, self._bound)
        for key, total in self._totals.items():
            for start, stop in spans(total.size):
                old, new = (x[key].block(start, stop) for x in (self._model, trained))
                with np.errstate(invalid="ignore"):
                    change = np.where(np.isfinite(old), widened(new) - widened(old), 0)
                total[start:stop] += scale * change
        return norm > self._bound

    def applied(self, *, stddev: float = 0.0, divisor: float = 1.0) -> Model:
        """The model plus `(sum + noise) / divisor`, with the model's own keys and dtypes."""

        def blocks(key: str) -> Iterator[NDArray]:
            for start, stop in spans(self._totals[key].size):
                old, total = self._model[key].block(start, stop), self._totals[key][start:stop]
                step = (with_noise(_real(total), stddev) if stddev else _real(total)) / divisor
                if stddev and is_variance(key):
                    step = np.maximum(step, -0.75 * abs(widened(_real(old))))
                # Without noise to hide it, rounding must not take an update past the bound.
                yield _moved(_real(old), step, never_further=not stddev).view(old.dtype)

        store = Store(nbytes(self._model))
        return {
            key: store.tensor(x.shape, x.dtype, blocks(key)) if key in self._totals else x
            for key, x in self._model.items()
        }

    def _norm(self, trained: Model) -> float:
        self._reference.check(trained)
        for key, own in self._model.items():
            found = trained[key].dtype
            if _RANKS.get(kind_of(found), 0) > _RANKS.get(kind_of(own.dtype), 0):
                raise UpdateRefused(
                    f"Array {key!r} has the dtype {found}, but the model's has {own.dtype}, "
                    "which cannot hold its update."
                )
        if (square := squared_distance(self._model, trained)) == math.inf:
            raise UpdateRefused("Its update is so large that its norm cannot be computed.")
        return math.sqrt(square)


def _moved(old: NDArray, step: NDArray, *, never_further: bool) -> NDArray:
    """`old + step` in the dtype of `old`, and finite exactly where that is."""
    most, wide = float(finfo(old.dtype).max), widened(old)
    with np.errstate(all="ignore"):
        exact = np.clip(wide + step, -most, most)
        new = exact.astype(old.dtype)
        if never_further:
            is_further = abs(widened(new) - wide) > abs(exact - wide)
            new = np.where(is_further, np.nextafter(new, old), new)
    return np.where(np.isfinite(old), new, old)


def _real(block: NDArray) -> NDArray:
    """A view in which a complex number is two real ones, so that each gets noise."""
    return block.view(block.real.dtype)
