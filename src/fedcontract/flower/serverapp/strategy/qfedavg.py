"""QFedAvg."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from fedcontract.aggregators.building import check_number
from fedcontract.flower.aggregation import optimizers
from fedcontract.flower.aggregation.mean import RunningMean, check_weight
from fedcontract.flower.aggregation.models import Model, model_in, squared_distance
from fedcontract.flower.aggregation.pool import Verdict
from fedcontract.flower.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from fedcontract.flower.grid import Grid
from fedcontract.flower.serverapp.exception import AggregationError
from fedcontract.flower.serverapp.strategy.fedavg import (
    NOT_FINITE,
    FedAvg,
    Merged,
    MetricsFn,
    fedavg_arguments,
)
from fedcontract.flower.serverapp.strategy.fedopt import aligned, model_to_step_from
from fedcontract.flower.serverapp.strategy.replies import all_metrics

_LEAST_LOSS = 1e-10


class QFedAvg(FedAvg):
    """Fairer averaging: a node counts by its loss to the power `q` (Li et al., 2020).

    Each reply gives its loss as the metric `train_loss_key`. The step towards the mean is the
    shorter, the further the nodes have moved.
    """

    _keeps_models = True

    def __init__(
        self,
        client_learning_rate: float,
        q: float = 0.1,
        train_loss_key: str = "train_loss",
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
    ) -> None:
        check_number(client_learning_rate, "client_learning_rate", "above 0", lambda x: x > 0)
        check_number(q, "q", "0 or more", lambda x: x >= 0)
        super().__init__(**fedavg_arguments(locals()))
        self.client_learning_rate, self.q = client_learning_rate, q
        self.train_loss_key = train_loss_key
        self.current_arrays: ArrayRecord | None = None

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.current_arrays = arrays.copy()
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies, key = list(replies), self.train_loss_key
        contents = (reply.content for reply in replies if not reply._peek_error())
        records = [x for content in contents for x in content.metric_records.values()]
        if records and not any(isinstance(x.get(key), int | float) for x in records):
            raise AggregationError(
                f"No reply has a number as its metric {key!r}, which is QFedAvg's train_loss_key. "
                f"The first has {list(records[0])!s:.200}."
            )
        verdict = self._judge_replies(server_round, replies, keeps_models=True)
        return self._conclude(server_round, verdict, self._merge_models)

    def _read_model(self, content: RecordDict) -> Model:
        self._loss_in(content)
        return super()._read_model(content)

    def _merge_models(self, server_round: int, verdict: Verdict[Message]) -> Merged:
        current = model_in(model_to_step_from(self.current_arrays))
        models = [aligned(model, current) for model in verdict.models]
        losses = np.array([self._loss_in(x.content) for x in verdict.senders]) + _LEAST_LOSS
        distances = np.array([squared_distance(model, current) for model in models])
        # The paper's step, with both of its sums divided by their common factors.
        shares, mean = (losses / losses.max()) ** self.q, RunningMean()
        curvature = self.q * distances / (losses * self.client_learning_rate)
        rate = shares.sum() / (shares * (1 + curvature)).sum()
        for model, share in zip(models, shares, strict=True):
            mean.add(model, float(share))
        weights = {key: tensor.numpy() for key, tensor in current.items()}
        moved = optimizers.step(lambda d: [rate * d], weights, mean.result() or {})
        if moved is None:
            self._lose_round(server_round, NOT_FINITE)
            return None, []
        return model_in(ArrayRecord(moved[0])), verdict.senders

    def _loss_in(self, content: RecordDict) -> float:
        key = self.train_loss_key
        return check_weight(all_metrics(content).get(key), f"Its metric {key!r}")
