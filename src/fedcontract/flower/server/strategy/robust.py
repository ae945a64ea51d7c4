"""Strategies that a minority of clients cannot steer. The server holds every client's model."""

from __future__ import annotations

import abc
import functools
from typing import Any

from fedcontract.flower.aggregation import robust
from fedcontract.flower.aggregation.mean import RunningMean
from fedcontract.flower.aggregation.models import Model, readable
from fedcontract.flower.aggregation.pool import Verdict
from fedcontract.flower.common.typing import Parameters
from fedcontract.flower.server.strategy.fedavg import Aggregated, FedAvg
from fedcontract.flower.server.strategy.strategy import FitFailures, FitResults


class _Robust(FedAvg):
    _keeps_models = True

    def aggregate_fit(
        self, server_round: int, results: FitResults, failures: FitFailures
    ) -> Aggregated:
        pool = self._new_pool(keeps_models=True)
        for proxy, result in results:
            read = functools.partial(_orderable, result.parameters)
            pool.add((proxy, result), result.num_examples, read)
        return self._conclude(server_round, pool, results, failures, self._combine)

    @abc.abstractmethod
    def _combine(self, verdict: Verdict[Any]) -> Model | None:
        """The model that is aggregated from the accepted ones."""


def _orderable(parameters: Parameters) -> Model:
    return robust.orderable(readable(parameters))


class FedMedian(_Robust):
    """The median of each coordinate, whatever the clients' counts (Yin et al., 2018)."""

    def _combine(self, verdict: Verdict[Any]) -> Model:
        return robust.median(verdict.models)


class FedTrimmedAvg(_Robust):
    """The plain mean of each coordinate, without `floor(beta * clients)` numbers at each end."""

    def __init__(self, *, beta: float = 0.2, **options: Any) -> None:
        robust.check_trimmed_share(beta)
        super().__init__(**options)
        self.beta = beta

    def _combine(self, verdict: Verdict[Any]) -> Model:
        return robust.trimmed_mean(verdict.models, self.beta)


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

    def _combine(self, verdict: Verdict[Any]) -> Model | None:
        order = robust.krum_order(verdict.models, self.num_malicious_clients)
        if not self.num_clients_to_keep:
            return verdict.accepted[order[0]].model
        mean = RunningMean()
        for position in sorted(order[: self.num_clients_to_keep]):
            mean.add(verdict.accepted[position].model, verdict.accepted[position].weight)
        return mean.result()
