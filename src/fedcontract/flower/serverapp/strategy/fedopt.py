"""What the strategies with a server optimizer share. `aggregation.optimizers` has the formulas."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from fedcontract.flower.aggregation import optimizers
from fedcontract.flower.aggregation.models import Model, model_in
from fedcontract.flower.app import ArrayRecord, ConfigRecord, Message
from fedcontract.flower.grid import Grid
from fedcontract.flower.serverapp.exception import AggregationError
from fedcontract.flower.serverapp.strategy.fedavg import (
    NOT_FINITE,
    Aggregated,
    FedAvg,
    MetricsFn,
    fedavg_arguments,
)

_Current = TypeVar("_Current")


class FedOpt(FedAvg):
    """The base of the adaptive strategies (Reddi et al., 2021). By itself, it is FedAvg.

    `eta` is the server's learning rate. As in Flower, `eta_l` is neither used nor sent.
    """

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
        beta_1: float = 0.0,
        beta_2: float = 0.0,
        tau: float = 1e-3,
    ) -> None:
        super().__init__(**fedavg_arguments(locals()))
        self.eta, self.eta_l, self.tau = eta, eta_l, tau
        self.beta_1, self.beta_2 = beta_1, beta_2
        self.current_arrays: optimizers.Arrays | None = None
        self.m_t: optimizers.Arrays | None = None
        self.v_t: optimizers.Arrays | None = None

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.current_arrays = {key: array.numpy() for key, array in arrays.items()}
        return super().configure_train(server_round, arrays, config, grid)

    def state_dict(self) -> dict[str, Any]:
        return {"m_t": self.m_t, "v_t": self.v_t}

    def _compute_deltat_and_mt(
        self, aggregated_arrayrecord: ArrayRecord
    ) -> tuple[optimizers.Arrays, optimizers.Arrays, optimizers.Arrays]:
        """Flower's helper for a step of your own: it gives `d`, the new `m_t` and the mean."""
        current = model_to_step_from(self.current_arrays)
        mean = {k: x.numpy() for k, x in aligned(model_in(aggregated_arrayrecord), current).items()}
        d, m, beta = {k: mean[k] - current[k] for k in mean}, self.m_t or {}, self.beta_1
        self.m_t = {key: beta * m.get(key, 0) + (1 - beta) * x for key, x in d.items()}
        return d, self.m_t, mean

    def _adapted(self, number: int, averaged: Aggregated, rule: optimizers.Rule) -> Aggregated:
        """A round's aggregates, with a step towards the mean in place of the mean."""
        if (mean := averaged[0]) is None:
            return averaged
        current = model_to_step_from(self.current_arrays)
        moved = optimizers.step(rule, current, aligned(model_in(mean), current), self.m_t, self.v_t)
        if moved is None:
            self._lose_round(number, NOT_FINITE)
            return None, None
        weights, self.m_t, self.v_t = moved
        return ArrayRecord(weights), averaged[1]


def model_to_step_from(current: _Current | None) -> _Current:
    """The strategy's `current_arrays`, which it must have by now."""
    if current is None:
        raise AggregationError("There is no model to step from. Call configure_train first.")
    return current


def aligned(mean: Model, current: Mapping[str, Any]) -> Model:
    """The mean in the order of the server's model, whose keys and shapes it must have."""
    for key in (*current, *mean):
        own, found = (x[key].shape if key in x else "absent" for x in (current, mean))
        if own != found:
            raise AggregationError(
                f"The server cannot step towards the nodes' mean: the shape of array {key!r} is "
                f"{own} in its model, and {found} in theirs. Start from a model like theirs."
            )
    return {key: mean[key] for key in current}
