"""FedTrimmedAvg."""

from __future__ import annotations

from fedcontract.flower.aggregation import robust
from fedcontract.flower.aggregation.pool import Verdict
from fedcontract.flower.app import Message
from fedcontract.flower.serverapp.strategy.fedavg import Merged, MetricsFn, fedavg_arguments
from fedcontract.flower.serverapp.strategy.robust import Robust


class FedTrimmedAvg(Robust):
    """The plain mean of each coordinate, without `floor(beta * nodes)` numbers at each end."""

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
        beta: float = 0.2,
    ) -> None:
        robust.check_trimmed_share(beta)
        super().__init__(**fedavg_arguments(locals()))
        self.beta = beta

    def _merge_models(self, server_round: int, verdict: Verdict[Message]) -> Merged:
        return robust.trimmed_mean(verdict.models, self.beta), verdict.senders
