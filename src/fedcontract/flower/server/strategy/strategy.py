"""What every strategy offers."""

from __future__ import annotations

import abc

from fedcontract.flower.checkpoints.stateful import Stateful
from fedcontract.flower.common.typing import (
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    Metrics,
    Parameters,
)
from fedcontract.flower.server.client_manager import ClientManager
from fedcontract.flower.server.client_proxy import ClientProxy

FitResults = list[tuple[ClientProxy, FitRes]]
FitFailures = list[tuple[ClientProxy, FitRes] | BaseException]
EvaluateResults = list[tuple[ClientProxy, EvaluateRes]]
EvaluateFailures = list[tuple[ClientProxy, EvaluateRes] | BaseException]


class Strategy(Stateful, abc.ABC):
    """The server's part in each round. Rounds count from 1."""

    @abc.abstractmethod
    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        """The first model, or None to ask a client for it."""

    @abc.abstractmethod
    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        """The clients that train in this round, each with its instructions."""

    @abc.abstractmethod
    def aggregate_fit(
        self, server_round: int, results: FitResults, failures: FitFailures
    ) -> tuple[Parameters | None, Metrics]:
        """The new model, or None to keep the old one, and metrics."""

    @abc.abstractmethod
    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        """The clients that evaluate in this round, each with its instructions."""

    @abc.abstractmethod
    def aggregate_evaluate(
        self, server_round: int, results: EvaluateResults, failures: EvaluateFailures
    ) -> tuple[float | None, Metrics]:
        """The loss over the clients, or None, and metrics."""

    @abc.abstractmethod
    def evaluate(self, server_round: int, parameters: Parameters) -> tuple[float, Metrics] | None:
        """The loss and metrics on the server's own data, or None."""
