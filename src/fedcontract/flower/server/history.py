"""What a run has measured."""

from __future__ import annotations

import pprint
from typing import Any

from fedcontract.flower.common.typing import Metrics
from fedcontract.simulation.history import Failure

Series = dict[str, list[tuple[int, Any]]]


class History:
    """Losses and metrics as lists of `(round, value)`, and the record of each client's failure."""

    def __init__(self) -> None:
        self.losses_distributed: list[tuple[int, float]] = []
        self.losses_centralized: list[tuple[int, float]] = []
        self.metrics_distributed_fit: Series = {}
        self.metrics_distributed: Series = {}
        self.metrics_centralized: Series = {}
        self.failures: list[Failure] = []

    def add_loss_distributed(self, server_round: int, loss: float) -> None:
        """Record the loss over the clients."""
        self.losses_distributed.append((server_round, loss))

    def add_loss_centralized(self, server_round: int, loss: float) -> None:
        """Record the loss on the server's data."""
        self.losses_centralized.append((server_round, loss))

    def add_metrics_distributed_fit(self, server_round: int, metrics: Metrics) -> None:
        """Record the metrics of training."""
        _extend(self.metrics_distributed_fit, server_round, metrics)

    def add_metrics_distributed(self, server_round: int, metrics: Metrics) -> None:
        """Record the metrics of evaluation over the clients."""
        _extend(self.metrics_distributed, server_round, metrics)

    def add_metrics_centralized(self, server_round: int, metrics: Metrics) -> None:
        """Record the metrics on the server's data."""
        _extend(self.metrics_centralized, server_round, metrics)

    def __repr__(self) -> str:
        parts = [f"{name}:\n{pprint.pformat(value)}" for name, value in vars(self).items() if value]
        return "\n".join(parts) or "History()"


def _extend(series: Series, server_round: int, metrics: Metrics) -> None:
    for name, value in metrics.items():
        series.setdefault(name, []).append((server_round, value))
