"""Aggregates of models and of losses, for use in custom strategies."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedcontract.executors.remote import UpdateRefused
from fedcontract.flower.aggregation import robust
from fedcontract.flower.aggregation.mean import check_weight
from fedcontract.flower.aggregation.models import Model, readable
from fedcontract.flower.aggregation.pool import Pool, Verdict
from fedcontract.flower.common.typing import NDArrays
from fedcontract.flower.server.strategy.strategy import FitResults
from fedcontract.flower.tensors import Tensor

__all__ = [
    "aggregate",
    "aggregate_inplace",
    "aggregate_krum",
    "aggregate_median",
    "aggregate_trimmed_avg",
    "weighted_loss_avg",
]

_NO_EXAMPLES = "There is no mean, because no result has any examples."


def aggregate(results: Sequence[tuple[NDArrays, int]]) -> NDArrays:
    """The mean of models, weighted by their examples. An invalid model is a `ValueError`.

    >>> aggregate([([np.array([100])], 1), ([np.array([200])], 3)])
    [array([175])]
    """
    return _arrays(_judged(results, _model).mean)


def aggregate_inplace(results: FitResults) -> NDArrays:
    """The same mean, of the `results` that `aggregate_fit` is given."""
    return _arrays(_judged([(x.parameters, x.num_examples) for _, x in results], readable).mean)


def aggregate_median(results: Sequence[tuple[NDArrays, int]]) -> NDArrays:
    """The median of each coordinate, whatever the counts."""
    return _arrays(robust.median(_orderable(results)))


def aggregate_trimmed_avg(
    results: Sequence[tuple[NDArrays, int]], proportiontocut: float
) -> NDArrays:
    """The plain mean of each coordinate, without that share of the numbers at each end."""
    robust.check_trimmed_share(proportiontocut)
    return _arrays(robust.trimmed_mean(_orderable(results), proportiontocut))


def aggregate_krum(
    results: Sequence[tuple[NDArrays, int]], num_malicious: int, to_keep: int
) -> NDArrays:
    """The model that lies closest to its neighbours, or the mean of the best `to_keep`."""
    order = robust.krum_order(_orderable(results), num_malicious)
    return aggregate([results[at] for at in order[:to_keep]]) if to_keep else results[order[0]][0]


def weighted_loss_avg(results: Sequence[tuple[int, float]]) -> float:
    """The mean of losses, weighted by their examples."""
    for count, _ in results:
        check_weight(count)
    if not (total := sum(float(count) for count, _ in results)):
        raise ValueError(_NO_EXAMPLES)
    return sum(float(count) / total * float(loss) for count, loss in results if count)


def _model(arrays: NDArrays) -> Model:
    return {position: Tensor.of(np.asarray(array)) for position, array in enumerate(arrays)}


def _arrays(model: Model | None) -> NDArrays:
    if model is None:
        raise ValueError(_NO_EXAMPLES)
    return [tensor.numpy() for tensor in model.values()]


def _orderable(results: Sequence[tuple[NDArrays, int]]) -> list[Model]:
    if not results:
        raise ValueError("There are no results to aggregate.")
    return _judged(results, lambda x: robust.orderable(_model(x)), keeps_models=True).models


def _judged(
    results: Sequence[tuple[Any, int]], read: Callable[[Any], Model], *, keeps_models: bool = False
) -> Verdict[int]:
    pool = Pool[int](None, keeps_models=keeps_models)
    for position, (model, count) in enumerate(results):
        pool.add(position, count, functools.partial(read, model))
    verdict = pool.close()
    if verdict.refused:
        position, reason = verdict.refused[0 if verdict.layout else -1]
        raise UpdateRefused(f"Result {position} is refused. {reason}")
    return verdict
