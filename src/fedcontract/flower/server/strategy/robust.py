"""Strategies that a minority of clients cannot steer. The server holds every client's model."""

from __future__ import annotations

import abc
from typing import Any

import numpy as np

from fedcontract.aggregators import byzantine
from fedcontract.executors.remote import UpdateRefused
from fedcontract.flower.aggregation.layouts import Layout
from fedcontract.flower.aggregation.updates import RunningMean, check_count, narrowed, readable
from fedcontract.flower.common.typing import FitRes, NDArray, NDArrays
from fedcontract.flower.server.strategy.fedavg import FedAvg, screen
from fedcontract.flower.server.strategy.strategy import FitFailures, FitResults

_FAR = 1e100


class _Robust(FedAvg):
    @abc.abstractmethod
    def _aggregate_models(
        self, models: list[NDArrays], counts: list[int], layout: Layout
    ) -> NDArrays | None:
        """Aggregate the clients' checked models. `counts` has their numbers of examples."""

    def _combine(
        self, server_round: int, results: FitResults, failures: FitFailures, layout: Layout
    ) -> tuple[FitResults, NDArrays | None]:
        models = []

        def take(result: FitRes) -> None:
            check_count(result.num_examples)
            layout.check(arrays := readable(result.parameters))
            if any(array.dtype.kind == "c" for array in arrays):
                raise UpdateRefused("It has complex numbers, which have no order.")
            models.append(arrays)

        accepted = screen(server_round, results, failures, take)
        counts = [result.num_examples for _, result in accepted]
        return accepted, self._aggregate_models(models, counts, layout) if models else None


class FedMedian(_Robust):
    """The median of each coordinate, whatever the clients' counts (Yin et al., 2018)."""

    def _aggregate_models(
        self, models: list[NDArrays], counts: list[int], layout: Layout
    ) -> NDArrays:
        return _middle_means(models, (len(models) - 1) // 2)


class FedTrimmedAvg(_Robust):
    """The plain mean of each coordinate, without `floor(beta * clients)` numbers at each end."""

    def __init__(self, *, beta: float = 0.2, **options: Any) -> None:
        if not 0 <= beta < 0.5:
            raise ValueError(f"beta must be from 0 to under 0.5, but is {beta}.")
        super().__init__(**options)
        self.beta = beta

    def _aggregate_models(
        self, models: list[NDArrays], counts: list[int], layout: Layout
    ) -> NDArrays:
        return _middle_means(models, int(self.beta * len(models)))


class Krum(_Robust):
    """The model that lies closest to its neighbours (Blanchard et al., 2017).

    With `num_clients_to_keep`, it is the mean of so many, weighted by their examples.
    """

    def __init__(
        self, *, num_malicious_clients: int = 0, num_clients_to_keep: int = 0, **options: Any
    ) -> None:
        if min(num_malicious_clients, num_clients_to_keep) < 0:
            raise ValueError("num_malicious_clients and num_clients_to_keep cannot be negative.")
        super().__init__(**options)
        self.num_malicious_clients = num_malicious_clients
        self.num_clients_to_keep = num_clients_to_keep

    def _aggregate_models(
        self, models: list[NDArrays], counts: list[int], layout: Layout
    ) -> NDArrays | None:
        if not models[0]:
            return []
        matrices = (_finite_rows(_matrix(arrays)) for arrays in zip(*models, strict=True))
        ranks = byzantine.krum_ranks(matrices, np.int32(len(models)), self.num_malicious_clients)
        if not self.num_clients_to_keep:
            return models[int(np.argmin(ranks))]
        mean = RunningMean(layout)
        for at in np.flatnonzero(ranks < self.num_clients_to_keep):
            mean.add(models[at], counts[at])
        return mean.result()


def _finite_rows(matrix: NDArray) -> NDArray:
    """Make rows finite, so that a shared mask adds no distance and an unusual mask adds a lot."""
    if (is_finite := np.isfinite(matrix)).all():
        return matrix
    is_usual = is_finite == (2 * is_finite.sum(0) >= len(matrix))
    return np.where(is_usual, np.where(is_finite, matrix, 0), _FAR)


def _middle_means(models: list[NDArrays], trimmed: int) -> NDArrays:
    return [
        narrowed(
            byzantine.middle_mean(_matrix(arrays), np.int32(len(models)), np.int32(trimmed)),
            np.result_type(*{array.dtype for array in arrays}),
        ).reshape(arrays[0].shape)
        for arrays in zip(*models, strict=True)
    ]


def _matrix(arrays: tuple[NDArray, ...]) -> NDArray:
    """Stack one array from each client, flattened, as the rows of a matrix."""
    return np.stack([array.reshape(-1) for array in arrays], dtype=np.float64)
