"""Federated averaging, and the sampling and checks that every built-in strategy shares."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

from fedcontract.executors.remote import UpdateRefused
from fedcontract.flower.aggregation.mean import check_weight
from fedcontract.flower.aggregation.models import (
    MEMORY_BYTES,
    Model,
    Store,
    fetched,
    model_of,
    nbytes,
    readable,
)
from fedcontract.flower.aggregation.pool import Pool, Verdict
from fedcontract.flower.common.logger import logger
from fedcontract.flower.common.parameter import TENSOR_TYPE, parameters_to_ndarrays
from fedcontract.flower.common.typing import (
    Config,
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    Metrics,
    MetricsAggregationFn,
    NDArrays,
    Parameters,
)
from fedcontract.flower.failures import ClientFailure
from fedcontract.flower.overriding import is_built_in
from fedcontract.flower.server.client_manager import ClientManager
from fedcontract.flower.server.client_proxy import ClientProxy
from fedcontract.flower.server.strategy.aggregate import weighted_loss_avg
from fedcontract.flower.server.strategy.strategy import (
    EvaluateFailures,
    EvaluateResults,
    FitFailures,
    FitResults,
    Strategy,
)

EvaluateFn = Callable[[int, NDArrays, Config], tuple[float, Metrics] | None]
Aggregated = tuple[Parameters | None, Metrics]
NOT_FINITE = "the new one would not be finite"


class FedAvg(Strategy):
    """The mean of the clients' models, weighted by their examples (McMahan et al., 2017).

    A result that has diverged, or has other shapes than the rest or a negative count, is refused:
    it is logged, and added to the round's `failures`. With `inplace`, models are summed as they
    arrive.
    """

    _model: Parameters | None = None
    # How many clients were sampled for training, and of how many.
    _sampled = (0, 0)
    # The last round that kept the old model because something went wrong, and what did.
    _lost_round = (0, "")
    # Whether the strategy's rule needs each client's model, and not just their mean.
    _keeps_models = False

    def __init__(
        self,
        *,
        fraction_fit: float = 1.0,
        fraction_evaluate: float = 1.0,
        min_fit_clients: int = 2,
        min_evaluate_clients: int = 2,
        min_available_clients: int = 2,
        evaluate_fn: EvaluateFn | None = None,
        on_fit_config_fn: Callable[[int], Config] | None = None,
        on_evaluate_config_fn: Callable[[int], Config] | None = None,
        accept_failures: bool = True,
        initial_parameters: Parameters | None = None,
        fit_metrics_aggregation_fn: MetricsAggregationFn | None = None,
        evaluate_metrics_aggregation_fn: MetricsAggregationFn | None = None,
        inplace: bool = True,
    ) -> None:
        if not isinstance(initial_parameters, Parameters | None):
            raise TypeError(
                f"Expected Parameters as initial_parameters but got "
                f"{type(initial_parameters).__name__}. Use ndarrays_to_parameters."
            )
        self.fraction_fit, self.fraction_evaluate = fraction_fit, fraction_evaluate
        self.min_fit_clients, self.min_evaluate_clients = min_fit_clients, min_evaluate_clients
        self.min_available_clients = min_available_clients
        self.evaluate_fn = evaluate_fn
        self.on_fit_config_fn, self.on_evaluate_config_fn = on_fit_config_fn, on_evaluate_config_fn
        self.accept_failures, self.inplace = accept_failures, inplace
        self.initial_parameters = self._model = initial_parameters
        self.fit_metrics_aggregation_fn = fit_metrics_aggregation_fn
        self.evaluate_metrics_aggregation_fn = evaluate_metrics_aggregation_fn

    def __repr__(self) -> str:
        return f"{type(self).__name__}(accept_failures={self.accept_failures})"

    def num_fit_clients(self, num_available_clients: int) -> tuple[int, int]:
        """How many clients to sample for training, and how many to wait for first."""
        share = int(num_available_clients * self.fraction_fit)
        return max(share, self.min_fit_clients), self.min_available_clients

    def num_evaluation_clients(self, num_available_clients: int) -> tuple[int, int]:
        """How many clients to sample for evaluation, and how many to wait for first."""
        share = int(num_available_clients * self.fraction_evaluate)
        return max(share, self.min_evaluate_clients), self.min_available_clients

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        first = self.initial_parameters
        if type(first) is Parameters and (size := nbytes(model_of(first) or {})) > MEMORY_BYTES:
            # The strategy outlives its first model, so a large one moves to a file.
            blobs = list(map(Store(size).keep, first.blobs))
            self.initial_parameters = self._model = Parameters.of_blobs(blobs, first.tensor_type)
        return self.initial_parameters

    def evaluate(self, server_round: int, parameters: Parameters) -> tuple[float, Metrics] | None:
        if self.evaluate_fn is None:
            return None
        return self.evaluate_fn(server_round, parameters_to_ndarrays(parameters), {})

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        config = self.on_fit_config_fn(server_round) if self.on_fit_config_fn else {}
        clients = _sample(client_manager, self.num_fit_clients)
        available = client_manager.num_available()
        self._model, self._sampled = parameters, (len(clients), available)
        if not clients and (wanted := self.num_fit_clients(available)[0]):
            self._lost_round = (
                server_round,
                f"{wanted} clients could not be sampled from {available}",
            )
        return [(client, FitIns(parameters, dict(config))) for client in clients]

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        if self.fraction_evaluate == 0:
            return []
        config = self.on_evaluate_config_fn(server_round) if self.on_evaluate_config_fn else {}
        clients = _sample(client_manager, self.num_evaluation_clients)
        return [(client, EvaluateIns(parameters, dict(config))) for client in clients]

    def aggregate_fit(
        self, server_round: int, results: FitResults, failures: FitFailures
    ) -> Aggregated:
        pool = self._new_pool()
        for proxy, result in results:
            read = functools.partial(self._read_model, result.parameters)
            pool.add((proxy, result), result.num_examples, read)
        return self._conclude(server_round, pool, results, failures)

    def aggregate_evaluate(
        self, server_round: int, results: EvaluateResults, failures: EvaluateFailures
    ) -> tuple[float | None, Metrics]:
        refusals = {id(result): _objection_to(result) for _, result in results}
        accepted = _screen(server_round, results, failures, refusals)
        if reason := self._why_no_aggregate(accepted, failures):
            logger.warning("Round %d has no loss over the clients: %s.", server_round, reason)
            return None, {}
        # An accepted loss that is not finite is an empty client's, which divided 0 by 0.
        counted = [result for _, result in accepted if math.isfinite(result.loss)]
        loss = weighted_loss_avg([(result.num_examples, result.loss) for result in counted])
        return loss, _metrics(self.evaluate_metrics_aggregation_fn, counted)

    def _takes_a_stream(self) -> bool:
        """Whether the server may fill a `_new_pool` as models arrive, and call `_finish_round`."""
        return is_built_in(self, "aggregate_fit") and self.inplace and not self._keeps_models

    def _new_pool(self, *, keeps_models: bool = False) -> Pool[tuple[ClientProxy, FitRes]]:
        return Pool(model_of(self._model), keeps_models=keeps_models)

    def _read_model(self, parameters: Parameters) -> Model:
        return readable(Parameters.of_blobs(fetched(parameters.blobs), parameters.tensor_type))

    def _finish_round(
        self, server_round: int, pool: Pool[Any], results: FitResults, failures: FitFailures
    ) -> Aggregated:
        """The result of `aggregate_fit`. It reads only the counts and metrics in `results`."""
        return self._conclude(server_round, pool, results, failures)

    def _conclude(
        self,
        server_round: int,
        pool: Pool[Any],
        results: FitResults,
        failures: FitFailures,
        combine: Callable[[Verdict[Any]], Model | None] = lambda verdict: verdict.mean,
    ) -> Aggregated:
        verdict = pool.close(*self._sampled)
        advice = "" if verdict.layout else " Give the strategy initial_parameters."
        refusals = {id(result): reason + advice for (_, result), reason in verdict.refused}
        accepted = _screen(server_round, results, failures, refusals)
        combined = combine(verdict) if accepted else None
        reason = self._why_no_aggregate(accepted, failures)
        if not reason:
            if combined is None:
                reason = "the chosen clients have no examples"
            elif not verdict.admits(combined):
                reason = NOT_FINITE
            else:
                self._model = Parameters.of_blobs([x.file for x in combined.values()], TENSOR_TYPE)
                counted = [result for _, result in accepted]
                return self._model, _metrics(self.fit_metrics_aggregation_fn, counted)
        logger.warning("Round %d keeps the old model: %s.", server_round, reason)
        # Clients with no examples may be one round's bad luck, but not a whole run's.
        if failures or combined is not None or server_round > 1:
            self._lost_round = server_round, reason
        return None, {}

    def _why_no_aggregate(self, accepted: FitResults | EvaluateResults, failures: Any) -> str:
        if not accepted:
            return "no client has a result that can be used"
        if failures and not self.accept_failures:
            return f"{len(failures)} failed, and accept_failures is False"
        return "" if any(x.num_examples for _, x in accepted) else "no client has any examples"


def _screen(
    server_round: int, results: list[Any], failures: list[Any], refusals: Mapping[int, str]
) -> list[Any]:
    """The results whose `id` has no refusal. Each other one is logged, and added to `failures`."""
    accepted = []
    for position, (proxy, result) in enumerate(results):
        if reason := refusals.get(id(result)):
            client = getattr(proxy, "cid", f"at position {position}")
            failures.append(ClientFailure.of(client, server_round, UpdateRefused(reason)))
            logger.warning("%s", failures[-1])
        else:
            accepted.append((proxy, result))
    return accepted


def _sample(manager: ClientManager, sizes: Callable[[int], tuple[int, int]]) -> list[ClientProxy]:
    size, needed = sizes(manager.num_available())
    clients = manager.sample(num_clients=size, min_num_clients=needed)
    # While the manager waited, clients may have come, and the fraction is of those too.
    if (larger := sizes(manager.num_available())[0]) > size:
        return manager.sample(num_clients=larger, min_num_clients=needed)
    return clients


def _metrics(function: MetricsAggregationFn | None, results: list[Any]) -> Metrics:
    return function([(x.num_examples, x.metrics) for x in results]) if function else {}


def _objection_to(result: EvaluateRes) -> str:
    try:
        is_counted = check_weight(result.num_examples) > 0
    except UpdateRefused as error:
        return str(error)
    return f"Its loss is {result.loss}." if is_counted and not math.isfinite(result.loss) else ""
