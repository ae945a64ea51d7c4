"""FedMedian."""

from __future__ import annotations

from fedcontract.flower.aggregation import robust
from fedcontract.flower.aggregation.pool import Verdict
from fedcontract.flower.app import Message
from fedcontract.flower.serverapp.strategy.fedavg import Merged
from fedcontract.flower.serverapp.strategy.robust import Robust


class FedMedian(Robust):
    """The median of each coordinate, whatever the nodes' weights (Yin et al., 2018)."""

    def _merge_models(self, server_round: int, verdict: Verdict[Message]) -> Merged:
        return robust.median(verdict.models), verdict.senders
