"""Server optimizers, which step from the server's model towards the clients' mean.

The formulas are Flower's, which are not quite those of `learning.optimizers`. In them, `d` is the
mean minus the model, and `m` and `v` start at zero. Integer arrays are counters and not weights, so
they take the mean. So does an entry that is not finite, such as a mask's, and a BatchNorm variance
that the step would take to zero or below.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fedcontract.flower.aggregation.models import Model, is_variance, narrowed, widened
from fedcontract.flower.common.typing import NDArray
from fedcontract.types.dtypes import kind_of

Arrays = dict[Any, NDArray]
# Maps `d` and the moments to the change of the weights and the new moments.
Rule = Callable[..., Sequence[NDArray]]


def momentum(rate: float, beta: float) -> Rule:
    """`m = beta * m + d`, and a step along `m` (Hsu et al., 2019)."""

    def rule(d: NDArray, m: NDArray) -> tuple[NDArray, NDArray]:
        m = beta * m + d
        return rate * m, m

    return rule


def adagrad(eta: float, beta_1: float, tau: float) -> Rule:
    """`v` is the sum of the squared updates (Reddi et al., 2021, as are the next two)."""
    return _adaptive(eta, beta_1, tau, np.add)


def adam(eta: float, beta_1: float, beta_2: float, tau: float, server_round: int) -> Rule:
    """`v` is a moving average. As in Flower, round t corrects the bias with the exponent t + 1."""
    rate = eta * math.sqrt(1 - beta_2 ** (server_round + 1)) / (1 - beta_1 ** (server_round + 1))
    return _adaptive(rate, beta_1, tau, lambda v, square: beta_2 * v + (1 - beta_2) * square)


def yogi(eta: float, beta_1: float, beta_2: float, tau: float) -> Rule:
    """`v` moves towards the squared update by additive steps."""
    return _adaptive(
        eta, beta_1, tau, lambda v, square: v - (1 - beta_2) * square * np.sign(v - square)
    )


def step(
    rule: Rule, weights: Mapping[Any, NDArray], mean: Model, *moments: Arrays | None
) -> list[Arrays] | None:
    """The new weights, followed by the new moments, or None if they would not be finite.

    An array that `weights` lacks takes the mean. A moment that is missing starts at zero.
    """
    results = [Arrays() for _ in range(1 + len(moments))]
    for key, tensor in mean.items():
        moved = target = tensor.numpy()
        own: Sequence[NDArray] = [_moment(arrays or {}, key, target) for arrays in moments]
        if key in weights and _steps(old := weights[key], target):
            is_free = np.isfinite(old) & np.isfinite(target)
            with np.errstate(all="ignore"):
                change, *own = rule(np.where(is_free, widened(target) - old, 0), *own)
                moved = narrowed(np.where(is_free, old + change, target), target.dtype)
            if is_variance(key):
                moved = np.where(moved <= 0, target, moved)
            if not all(np.isfinite(x).all(where=is_free) for x in (moved, *own)):
                return None
        for arrays, array in zip(results, (moved, *own), strict=True):
            arrays[key] = np.asarray(array)
    return results


def _adaptive(
    rate: float, beta_1: float, tau: float, next_v: Callable[[NDArray, NDArray], NDArray]
) -> Rule:
    def rule(d: NDArray, m: NDArray, v: NDArray) -> tuple[NDArray, NDArray, NDArray]:
        m, v = beta_1 * m + (1 - beta_1) * d, next_v(v, d * d)
        return rate * m / (np.sqrt(v) + tau), m, v

    return rule


def _steps(weights: NDArray, target: NDArray) -> bool:
    """Whether the optimizer applies to an array. As in Flower, one that broadcasts will do."""
    sizes = zip(reversed(weights.shape), reversed(target.shape), strict=False)
    fits = weights.ndim <= target.ndim and all(own in (1, wanted) for own, wanted in sizes)
    return fits and kind_of(weights.dtype) in "biufc" and kind_of(target.dtype) in "fc"


def _moment(arrays: Arrays, key: Any, target: NDArray) -> NDArray:
    """An array's moment so far, or zeros if the array is new."""
    is_known = key in arrays and arrays[key].shape == target.shape
    return arrays[key] if is_known else np.zeros(target.shape)
