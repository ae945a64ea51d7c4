"""FedAdam."""

from __future__ import annotations

from collections.abc import Iterable

from fedcontract.flower.aggregation import optimizers
from fedcontract.flower.app import Message
from fedcontract.flower.serverapp.strategy.fedavg import Aggregated, MetricsFn, fedavg_arguments
from fedcontract.flower.serverapp.strategy.fedopt import FedOpt


class FedAdam(FedOpt):
    """Adam on the server. As in Flower, round t corrects the bias with the exponent t + 1."""

    def __init__(
        self,
        *,
        fraction_train: float = 1.0,
        fraction_evaluate: float = 1.0,
        min_train_nodes: int = 2,
        min_evaluate_nodes: int = 2,
        min_available_nodes: int = 2,
        weighted_by_key: str = "num-examples",
        arrayrecord_key: str = "arrays",
        configrecord_key: str = "config",
        train_metrics_aggr_fn: MetricsFn | None = None,
        evaluate_metrics_aggr_fn: MetricsFn | None = None,
        eta: float = 0.1,
        eta_l: float = 0.1,
        beta_1: float = 0.9,
        beta_2: float = 0.99,
        tau: float = 1e-3,
    ) -> None:
        shared = fedavg_arguments(locals())
        super().__init__(**shared, eta=eta, eta_l=eta_l, beta_1=beta_1, beta_2=beta_2, tau=tau)

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregated:
        rule = optimizers.adam(self.eta, self.beta_1, self.beta_2, self.tau, server_round)
        return self._adapted(server_round, super().aggregate_train(server_round, replies), rule)
