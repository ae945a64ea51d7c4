"""Aggregates that a minority of clients cannot steer. They read all the models, block by block."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fedcontract.aggregators import byzantine
from fedcontract.executors.remote import UpdateRefused
from fedcontract.flower.aggregation.mean import common_dtype
from fedcontract.flower.aggregation.models import BLOCK_ENTRIES, Model, Store, nbytes, spans
from fedcontract.flower.common.typing import NDArray

_FAR = 1e100
_LEAST_COLUMNS = 2**10


def orderable(model: Model) -> Model:
    """The model, which is refused if its numbers cannot be sorted."""
    if any(tensor.dtype.kind == "c" for tensor in model.values()):
        raise UpdateRefused("It has complex numbers, which have no order.")
    return model


def check_trimmed_share(beta: float) -> None:
    """Raise unless some numbers are left when this share is dropped at each end."""
    if not 0 <= beta < 0.5:
        raise ValueError(f"beta must be from 0 to under 0.5, but is {beta}.")


def median(models: Sequence[Model]) -> Model:
    """The median of each coordinate."""
    return _by_coordinate(models, _medians)


def trimmed_mean(models: Sequence[Model], beta: float) -> Model:
    """The mean of each coordinate, without `floor(beta * models)` numbers at each end."""
    return _by_coordinate(models, lambda matrix: _middle_means(matrix, int(beta * len(models))))


def mean_around_median(models: Sequence[Model], count: int) -> Model:
    """For each coordinate, the mean of the `count` numbers that are nearest to its median."""

    def rule(matrix: NDArray) -> Any:
        nearest = np.argsort(abs(matrix - _medians(matrix)), axis=0, kind="stable")[:count]
        return np.take_along_axis(matrix, nearest, axis=0).mean(axis=0)

    return _by_coordinate(models, rule)


def krum_order(models: Sequence[Model], num_malicious: int) -> list[int]:
    """The models' positions, from the best Krum score to the worst. The earlier wins a tie."""
    if not any(tensor.size for tensor in models[0].values()):
        return list(range(len(models)))
    finite = (_finite_rows(matrix) for key in models[0] for matrix in _matrices(models, key))
    # Distances come from squares, in which a large part that all share would swamp the rest.
    centred = (matrix - np.sort(matrix, axis=0)[len(matrix) // 2] for matrix in finite)
    with np.errstate(over="ignore", invalid="ignore"):
        ranks = byzantine.krum_ranks(centred, np.int32(len(models)), num_malicious)
    return [int(position) for position in np.argsort(ranks)]


def _by_coordinate(models: Sequence[Model], rule: Callable[[NDArray], NDArray]) -> Model:
    store, result = Store(nbytes(models[0])), {}
    with np.errstate(over="ignore", invalid="ignore"):
        for key, first in models[0].items():
            dtype = common_dtype(*(model[key].dtype for model in models))
            result[key] = store.tensor(first.shape, dtype, map(rule, _matrices(models, key)))
    return result


def _matrices(models: Sequence[Model], key: Any) -> Iterator[NDArray]:
    """Each block of one array, as a matrix with a row for each model."""
    for span in spans(models[0][key].size, max(2 * BLOCK_ENTRIES // len(models), _LEAST_COLUMNS)):
        yield np.stack([model[key].block(*span) for model in models], dtype=np.float64)


def _medians(matrix: NDArray) -> NDArray:
    return _middle_means(matrix, (len(matrix) - 1) // 2)


def _middle_means(matrix: NDArray, trimmed: int) -> NDArray:
    return np.asarray(byzantine.middle_mean(matrix, np.int32(len(matrix)), np.int32(trimmed)))


def _finite_rows(matrix: NDArray) -> NDArray:
    """Make rows finite, so that a shared mask adds no distance and an unusual mask adds a lot."""
    if (is_finite := np.isfinite(matrix)).all():
        return matrix
    is_usual = is_finite == (2 * is_finite.sum(0) >= len(matrix))
    return np.where(is_usual, np.where(is_finite, matrix, 0), _FAR)
