"""FedAdagrad."""

from __future__ import annotations

from fedcontract.flower.aggregation import optimizers
from fedcontract.flower.aggregation.models import Model
from fedcontract.flower.serverapp.strategy.fedavg import MetricsFn, fedavg_arguments
from fedcontract.flower.serverapp.strategy.fedopt import FedOpt


class FedAdagrad(FedOpt):
    """Adagrad on the server: `v` is the sum of the squared updates."""

    def __init__(
        self,
        *,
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
        eta: float = 0.1,
        eta_l: float = 0.1,
        tau: float = 1e-3,
    ) -> None:
        super().__init__(**fedavg_arguments(locals()), eta=eta, eta_l=eta_l, tau=tau)

    def _server_step(self, server_round: int, merged: Model) -> Model | None:
        return self._adapt(merged, optimizers.adagrad(self.eta, self.beta_1, self.tau))
