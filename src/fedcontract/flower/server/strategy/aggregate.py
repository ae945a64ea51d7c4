"""Weighted means, for use in custom strategies."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fedcontract.executors.remote import UpdateRefused
from fedcontract.flower.aggregation.layouts import Layout, agreed_layout
from fedcontract.flower.aggregation.updates import RunningMean, check_count
from fedcontract.flower.common.typing import NDArrays

__all__ = ["aggregate", "weighted_loss_avg"]

_NO_EXAMPLES = "There is no mean, because no result has any examples."


def aggregate(results: Sequence[tuple[NDArrays, int]]) -> NDArrays:
    """The mean of models, weighted by their examples. An invalid model is a `ValueError`.

    >>> aggregate([([np.array([100])], 1), ([np.array([200])], 3)])
    [array([175])]
    """
    models = [[np.asarray(array) for array in arrays] if count else [] for arrays, count in results]
    voters = [model for model in models if model]
    mean = RunningMean(agreed_layout(voters, None) or Layout(tuple(x.shape for x in voters[0])))
    for position, (model, (_, count)) in enumerate(zip(models, results, strict=True)):
        try:
            mean.add(model, count)
        except UpdateRefused as error:
            raise UpdateRefused(f"Result {position} is refused. {error}") from None
    if (result := mean.result()) is None:
        raise ValueError(_NO_EXAMPLES)
    return result


def weighted_loss_avg(results: Sequence[tuple[int, float]]) -> float:
    """The mean of losses, weighted by their examples."""
    for count, _ in results:
        check_count(count)
    if not (total := sum(float(count) for count, _ in results)):
        raise ValueError(_NO_EXAMPLES)
    return sum(float(count) / total * float(loss) for count, loss in results if count)
