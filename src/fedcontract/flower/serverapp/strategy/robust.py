"""What the strategies that a minority of nodes cannot steer have in common."""

from __future__ import annotations

import abc
from collections.abc import Iterable

from fedcontract.flower.aggregation.models import Model
from fedcontract.flower.aggregation.pool import Verdict
from fedcontract.flower.aggregation.robust import orderable
from fedcontract.flower.app import Message, RecordDict
from fedcontract.flower.serverapp.strategy.fedavg import Aggregated, FedAvg, Merged


class Robust(FedAvg):
    """Needs all the models of a round at once, and reads them a block at a time."""

    _keeps_models = True

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregated:
        verdict = self._judge_replies(server_round, replies, keeps_models=True)
        return self._conclude(server_round, verdict, self._merge_models)

    @abc.abstractmethod
    def _merge_models(self, server_round: int, verdict: Verdict[Message]) -> Merged:
        """Aggregate the accepted models. If there is no aggregate, say why with `_lose_round`."""

    def _read_model(self, content: RecordDict) -> Model:
        return orderable(super()._read_model(content))
