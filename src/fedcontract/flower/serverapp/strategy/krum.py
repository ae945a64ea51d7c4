"""Krum."""

from __future__ import annotations

from fedcontract.flower.serverapp.strategy.fedavg import MetricsFn, fedavg_arguments
from fedcontract.flower.serverapp.strategy.multikrum import MultiKrum


class Krum(MultiKrum):
    """The one model that lies nearest to its neighbours (Blanchard et al., 2017)."""

    def __init__(
        self,
        fraction_train: float = 1.0,
        fraction_evaluate: float = 1.0,
        min_train_nodes: int = 2,
        min_evaluate_nodes: int = 2,
        min_available_nodes: int = 2,
        num_malicious_nodes: int = 0,
        weighted_by_key: str = "num-examples",
        arrayrecord_key: str = "arrays",
        configrecord_key: str = "config",
        train_metrics_aggr_fn: MetricsFn | None = None,
        evaluate_metrics_aggr_fn: MetricsFn | None = None,
    ) -> None:
        super().__init__(**fedavg_arguments(locals()), num_malicious_nodes=num_malicious_nodes)
