"""FedProx."""

from __future__ import annotations

from collections.abc import Iterable

from fedcontract.flower.app import ArrayRecord, ConfigRecord, Message
from fedcontract.flower.grid import Grid
from fedcontract.flower.serverapp.strategy.fedavg import FedAvg, MetricsFn, fedavg_arguments


class FedProx(FedAvg):
    """FedAvg with "proximal-mu" in the training config (Li et al., 2020). Nodes add the penalty."""

    def __init__(
        self,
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
        proximal_mu: float = 0.0,
    ) -> None:
        super().__init__(**fedavg_arguments(locals()))
        self.proximal_mu = proximal_mu

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        config["proximal-mu"] = self.proximal_mu
        return super().configure_train(server_round, arrays, config, grid)
