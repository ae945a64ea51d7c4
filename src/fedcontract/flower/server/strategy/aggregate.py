"""Weighted means, for use in custom strategies."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from fedcontract.executors.remote import UpdateRefused
from fedcontract.flower.aggregation.mean import check_weight
from fedcontract.flower.aggregation.models import Model
from fedcontract.flower.aggregation.pool import Pool
from fedcontract.flower.common.typing import NDArrays
from fedcontract.flower.tensors import Tensor

__all__ = ["aggregate", "weighted_loss_avg"]

_NO_EXAMPLES = "There is no mean, because no result has any examples."


def aggregate(results: Sequence[tuple[NDArrays, int]]) -> NDArrays:
    """The mean of models, weighted by their examples. An invalid model is a `ValueError`.

    >>> aggregate([([np.array([100])], 1), ([np.array([200])], 3)])
    [array([175])]
    """
    pool = Pool[int](None)
    for position, (arrays, count) in enumerate(results):
        pool.add(position, count, functools.partial(_model, arrays))
    verdict = pool.close()
    if verdict.refused:
        position, reason = verdict.refused[0 if verdict.layout else -1]
        raise UpdateRefused(f"Result {position} is refused. {reason}")
    if verdict.mean is None:
        raise ValueError(_NO_EXAMPLES)
    return [tensor.numpy() for tensor in verdict.mean.values()]


def weighted_loss_avg(results: Sequence[tuple[int, float]]) -> float:
    """The mean of losses, weighted by their examples."""
    for count, _ in results:
        check_weight(count)
    if not (total := sum(float(count) for count, _ in results)):
        raise ValueError(_NO_EXAMPLES)
    return sum(float(count) / total * float(loss) for count, loss in results if count)


def _model(arrays: NDArrays) -> Model:
    return {position: Tensor.of(np.asarray(array)) for position, array in enumerate(arrays)}
