"""FedAvgM."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from fedcontract.flower.aggregation import optimizers
from fedcontract.flower.aggregation.models import model_in
from fedcontract.flower.app import ArrayRecord, ConfigRecord, Message
from fedcontract.flower.grid import Grid
from fedcontract.flower.serverapp.strategy.fedavg import (
    NOT_FINITE,
    Aggregated,
    FedAvg,
    MetricsFn,
    fedavg_arguments,
)
from fedcontract.flower.serverapp.strategy.fedopt import model_to_step_from


class FedAvgM(FedAvg):
    """Server momentum (Hsu et al., 2019): `m = server_momentum * m + d`, and a step along `m`."""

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
        server_learning_rate: float = 1.0,
        server_momentum: float = 0.0,
    ) -> None:
        super().__init__(**fedavg_arguments(locals()))
        self.server_learning_rate, self.server_momentum = server_learning_rate, server_momentum
        self.server_opt = (server_learning_rate, server_momentum) != (1, 0)
        self.current_arrays: ArrayRecord | None = None
        self.momentum_vector: optimizers.Arrays | None = None

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.current_arrays = arrays.copy()
        return super().configure_train(server_round, arrays, config, grid)

    def state_dict(self) -> dict[str, Any]:
        return {"momentum_vector": self.momentum_vector}

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregated:
        mean, metrics = super().aggregate_train(server_round, replies)
        if mean is None or not self.server_opt:
            return mean, metrics
        current = {key: x.numpy() for key, x in model_to_step_from(self.current_arrays).items()}
        rule = optimizers.momentum(self.server_learning_rate, self.server_momentum)
        if (moved := optimizers.step(rule, current, model_in(mean), self.momentum_vector)) is None:
            self._lose_round(server_round, NOT_FINITE)
            return None, None
        weights, self.momentum_vector = moved
        self.current_arrays = ArrayRecord(weights)
        return self.current_arrays.copy(), metrics
