"""Bulyan."""

from __future__ import annotations

from collections.abc import Callable

from fedcontract.aggregators.building import check_whole
from fedcontract.flower.aggregation import robust
from fedcontract.flower.aggregation.pool import Verdict
from fedcontract.flower.app import Message, RecordDict
from fedcontract.flower.serverapp.exception import AggregationError
from fedcontract.flower.serverapp.strategy.fedavg import Merged, MetricsFn, fedavg_arguments
from fedcontract.flower.serverapp.strategy.multikrum import select_multikrum
from fedcontract.flower.serverapp.strategy.robust import Robust

SelectionRule = Callable[[list[RecordDict], int, int], list[RecordDict]]


class Bulyan(Robust):
    """Selects all but `2f` models, and averages all but `2f` of those (El Mhamdi et al., 2018).

    `f` is `num_malicious_nodes`, and a round needs `4f + 3` replies. As in Flower, the selection
    is one pass of Multi-Krum. Each coordinate then takes the numbers nearest to its median.
    """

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
        selection_rule: SelectionRule | None = None,
    ) -> None:
        check_whole(num_malicious_nodes, "num_malicious_nodes", 0)
        super().__init__(**fedavg_arguments(locals()))
        self.num_malicious_nodes = int(num_malicious_nodes)
        self.selection_rule = selection_rule or select_multikrum

    def _merge_models(self, server_round: int, verdict: Verdict[Message]) -> Merged:
        count, bad = len(verdict.accepted), self.num_malicious_nodes
        if count < (least := 4 * bad + 3):
            self._lose_round(server_round, f"Bulyan needs {least} usable replies, and has {count}")
            return None, []
        senders = {id(reply.content): reply for reply in verdict.senders}
        selected = self.selection_rule([x.content for x in verdict.senders], bad, count - 2 * bad)
        if not selected:
            raise AggregationError("Bulyan's selection_rule has selected no reply.")
        merged = robust.mean_around_median(list(map(self._read_model, selected)), count - 4 * bad)
        # A rule of the user's may return records of its own making.
        counted = [
            senders.get(id(x)) or Message(x, metadata=verdict.senders[0].metadata) for x in selected
        ]
        return {key: merged[key] for key in verdict.models[0]}, counted
