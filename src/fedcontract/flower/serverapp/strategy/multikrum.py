"""MultiKrum."""

from __future__ import annotations

from fedcontract.aggregators.building import check_whole
from fedcontract.flower.aggregation import robust
from fedcontract.flower.aggregation.mean import RunningMean
from fedcontract.flower.aggregation.models import model_in
from fedcontract.flower.aggregation.pool import Verdict
from fedcontract.flower.app import Message, RecordDict
from fedcontract.flower.serverapp.strategy.fedavg import Merged, MetricsFn, fedavg_arguments
from fedcontract.flower.serverapp.strategy.replies import arrays_in
from fedcontract.flower.serverapp.strategy.robust import Robust


class MultiKrum(Robust):
    """The weighted mean of the models nearest to their neighbours (Blanchard et al., 2017).

    The metrics come from the selected replies alone.
    """

    def __init__(
        self,
        fraction_train: float = 1.0,
        fraction_evaluate: float = 1.0,
        min_train_nodes: int = 2,
        min_evaluate_nodes: int = 2,
        min_available_nodes: int = 2,
        num_malicious_nodes: int = 0,
        num_nodes_to_select: int = 1,
        weighted_by_key: str = "num-examples",
        arrayrecord_key: str = "arrays",
        configrecord_key: str = "config",
        train_metrics_aggr_fn: MetricsFn | None = None,
        evaluate_metrics_aggr_fn: MetricsFn | None = None,
    ) -> None:
        check_whole(num_malicious_nodes, "num_malicious_nodes", 0)
        check_whole(num_nodes_to_select, "num_nodes_to_select", 1)
        super().__init__(**fedavg_arguments(locals()))
        self.num_malicious_nodes = int(num_malicious_nodes)
        self.num_nodes_to_select = int(num_nodes_to_select)

    def _merge_models(self, server_round: int, verdict: Verdict[Message]) -> Merged:
        order = robust.krum_order(verdict.models, self.num_malicious_nodes)
        chosen, mean = (
            [verdict.accepted[at] for at in order[: self.num_nodes_to_select]],
            RunningMean(),
        )
        for update in chosen:
            mean.add(update.model, update.weight)
        if (merged := mean.result()) is None:
            self._lose_round(server_round, f"{self.weighted_by_key!r} is 0 in each selected reply")
        return merged, [update.sender for update in chosen]


def select_multikrum(
    contents: list[RecordDict], num_malicious_nodes: int, num_nodes_to_select: int
) -> list[RecordDict]:
    """The replies that have the best Krum scores, the best first."""
    order = robust.krum_order([model_in(arrays_in(x)) for x in contents], num_malicious_nodes)
    return [contents[position] for position in order[:num_nodes_to_select]]
