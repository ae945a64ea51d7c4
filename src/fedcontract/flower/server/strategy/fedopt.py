"""Strategies with a server optimizer. `aggregation.optimizers` has the formulas."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fedcontract.flower.aggregation import optimizers
from fedcontract.flower.aggregation.models import readable
from fedcontract.flower.aggregation.pool import Pool
from fedcontract.flower.common.logger import logger
from fedcontract.flower.common.parameter import ndarrays_to_parameters, parameters_to_ndarrays
from fedcontract.flower.common.typing import NDArrays, Parameters
from fedcontract.flower.server.strategy.fedavg import NOT_FINITE, Aggregated, FedAvg
from fedcontract.flower.server.strategy.strategy import FitFailures, FitResults


class _WithServerOptimizer(FedAvg):
    """Keeps its own copy of the model, and a list of arrays under each name in `_MOMENTS`."""

    _MOMENTS: Sequence[str] = ()
    current_weights: NDArrays

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) or [] for name in ("current_weights", *self._MOMENTS)}

    def _start(self, parameters: Parameters | None) -> None:
        if parameters is None:
            raise ValueError(f"{type(self).__name__} needs initial_parameters to step from.")
        self.current_weights = parameters_to_ndarrays(parameters)

    def _rule(self, server_round: int) -> optimizers.Rule | None:
        """The optimizer's rule for this round, or None to take the mean as it is."""
        return None

    def _finish_round(
        self, server_round: int, pool: Pool[Any], results: FitResults, failures: FitFailures
    ) -> Aggregated:
        return self._stepped(server_round, self._conclude(server_round, pool, results, failures))

    def _stepped(self, server_round: int, averaged: Aggregated) -> Aggregated:
        """A round's aggregates, with a step towards the mean in place of the mean."""
        if averaged[0] is None or (rule := self._rule(server_round)) is None:
            return averaged
        mean, names = readable(averaged[0]), ("current_weights", *self._MOMENTS)
        # Positions mean nothing if the number of arrays has changed.
        lists = (getattr(self, name) or [] for name in names)
        weights, *moments = (dict(enumerate(x)) if len(x) == len(mean) else {} for x in lists)
        if (moved := optimizers.step(rule, weights, mean, *moments)) is None:
            logger.warning("Round %d keeps the old model: %s.", server_round, NOT_FINITE)
            self._lost_round = server_round, NOT_FINITE
            self._model = ndarrays_to_parameters(self.current_weights)
            return None, {}
        for name, arrays in zip(names, moved, strict=True):
            setattr(self, name, list(arrays.values()))
        self._model = ndarrays_to_parameters(self.current_weights)
        return self._model, averaged[1]


class FedAvgM(_WithServerOptimizer):
    """Server momentum (Hsu et al., 2019): `m = server_momentum * m + d`, and a step along `m`."""

    _MOMENTS = ("momentum_vector",)

    def __init__(
        self, *, server_learning_rate: float = 1.0, server_momentum: float = 0.0, **options: Any
    ) -> None:
        super().__init__(**options)
        self.server_learning_rate, self.server_momentum = server_learning_rate, server_momentum
        self.server_opt = (server_learning_rate, server_momentum) != (1, 0)
        self.momentum_vector: NDArrays | None = None
        self.current_weights = []
        if self.server_opt:
            self._start(self.initial_parameters)

    def aggregate_fit(
        self, server_round: int, results: FitResults, failures: FitFailures
    ) -> Aggregated:
        return self._stepped(server_round, super().aggregate_fit(server_round, results, failures))

    def _rule(self, server_round: int) -> optimizers.Rule | None:
        if not self.server_opt:
            return None
        return optimizers.momentum(self.server_learning_rate, self.server_momentum)


class FedOpt(_WithServerOptimizer):
    """The base of the adaptive strategies (Reddi et al., 2021). By itself, it is FedAvg.

    `eta` is the server's learning rate. As in Flower, `eta_l` is neither used nor sent.
    """

    _MOMENTS = ("m_t", "v_t")

    def __init__(
        self,
        *,
        initial_parameters: Parameters,
        eta: float = 0.1,
        eta_l: float = 0.1,
        beta_1: float = 0.0,
        beta_2: float = 0.0,
        tau: float = 1e-9,
        **options: Any,
    ) -> None:
        super().__init__(initial_parameters=initial_parameters, **options)
        self._start(initial_parameters)
        self.eta, self.eta_l, self.tau = eta, eta_l, tau
        self.beta_1, self.beta_2 = beta_1, beta_2
        self.m_t: NDArrays | None = None
        self.v_t: NDArrays | None = None


class FedAdagrad(FedOpt):
    """Adagrad on the server: `v` is the sum of the squared updates."""

    def aggregate_fit(
        self, server_round: int, results: FitResults, failures: FitFailures
    ) -> Aggregated:
        return self._stepped(server_round, super().aggregate_fit(server_round, results, failures))

    def _rule(self, server_round: int) -> optimizers.Rule | None:
        return optimizers.adagrad(self.eta, self.beta_1, self.tau)


class FedAdam(FedOpt):
    """Adam on the server. As in Flower, round t corrects the bias with the exponent t + 1."""

    def __init__(self, *, beta_1: float = 0.9, beta_2: float = 0.99, **options: Any) -> None:
        super().__init__(beta_1=beta_1, beta_2=beta_2, **options)

    def aggregate_fit(
        self, server_round: int, results: FitResults, failures: FitFailures
    ) -> Aggregated:
        return self._stepped(server_round, super().aggregate_fit(server_round, results, failures))

    def _rule(self, server_round: int) -> optimizers.Rule | None:
        return optimizers.adam(self.eta, self.beta_1, self.beta_2, self.tau, server_round)


class FedYogi(FedOpt):
    """Yogi on the server: `v` moves towards the squared update by additive steps."""

    def __init__(
        self,
        *,
        eta: float = 0.01,
        eta_l: float = 0.0316,
        beta_1: float = 0.9,
        beta_2: float = 0.99,
        tau: float = 1e-3,
        **options: Any,
    ) -> None:
        super().__init__(eta=eta, eta_l=eta_l, beta_1=beta_1, beta_2=beta_2, tau=tau, **options)

    def aggregate_fit(
        self, server_round: int, results: FitResults, failures: FitFailures
    ) -> Aggregated:
        return self._stepped(server_round, super().aggregate_fit(server_round, results, failures))

    def _rule(self, server_round: int) -> optimizers.Rule | None:
        return optimizers.yogi(self.eta, self.beta_1, self.beta_2, self.tau)
