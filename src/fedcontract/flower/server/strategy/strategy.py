"""What every strategy offers."""

from __future__ import annotations

import abc
import inspect
from collections.abc import Mapping
from typing import Any, Self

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
from fedcontract.types.dtypes import is_real_number

FitResults = list[tuple[ClientProxy, FitRes]]
FitFailures = list[tuple[ClientProxy, FitRes] | BaseException]
EvaluateResults = list[tuple[ClientProxy, EvaluateRes]]
EvaluateFailures = list[tuple[ClientProxy, EvaluateRes] | BaseException]


class Strategy(abc.ABC):
    """The server's part in each round. Rounds count from 1."""

    _given: tuple[tuple[Any, ...], dict[str, Any]] = ((), {})

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        strategy = super().__new__(cls)
        # For checkpoints, since a subclass may keep its arguments under any name. Objects are left
        # out, so that the strategy holds on to nothing and still pickles.
        strategy._given = tuple(map(_plain, args)), {k: _plain(x) for k, x in kwargs.items()}
        return strategy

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

    def state_dict(self) -> dict[str, Any]:
        """The state to checkpoint beside the model: scalars, arrays, and lists or dicts of them."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` gave. By default, each entry becomes an attribute."""
        for name in self.state_dict().keys() & state.keys():
            setattr(self, name, state[name])

    def _arguments(self) -> dict[str, Any]:
        """The numbers and text that its constructor was given, or has as defaults, by name."""
        positional, named = self._given
        _, *parameters = inspect.signature(type(self).__init__).parameters.values()
        own = {x.name: x.default for x in parameters if x.default is not x.empty}
        return own | dict(zip((x.name for x in parameters), positional, strict=False)) | named


def _plain(argument: Any) -> Any:
    return argument if isinstance(argument, str | None) or is_real_number(argument) else ...
