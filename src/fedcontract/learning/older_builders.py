"""The older builders of federated averaging and evaluation."""

from __future__ import annotations

import collections
from typing import Any, NamedTuple

from fedcontract.aggregators import UnweightedAggregationFactory
from fedcontract.learning.algorithms import build_fed_eval, build_weighted_fed_avg
from fedcontract.learning.blocks import ClientWeighting
from fedcontract.learning.blocks.process import weight_accessors
from fedcontract.learning.templates import (
    LearningAlgorithmState,
    LearningProcess,
    LearningProcessOutput,
)
from fedcontract.templates.processes import parameters_of
from fedcontract.tracing.computation import Computation
from fedcontract.tracing.federated import federated_computation
from fedcontract.tracing.intrinsics import federated_map, federated_zip
from fedcontract.tracing.value import unpacked
from fedcontract.types.algebra import SERVER, FederatedType


class ServerState(NamedTuple):
    """`LearningAlgorithmState` under the older names."""

    model: Any
    model_broadcast_state: Any
    client_work_state: Any
    delta_aggregate_state: Any
    optimizer_state: Any


def build_federated_averaging_process(
    model_fn: Any,
    client_optimizer_fn: Any,
    server_optimizer_fn: Any = None,
    client_epochs_per_round: int = 1,
    *,
    client_weighting: ClientWeighting | None = None,
    model_update_aggregation_factory: Any = None,
) -> LearningProcess:
    """`algorithms.build_weighted_fed_avg`, with its state and metrics in their older shape.

    The weights are `state.model`. A metric is both `metrics[name]` and `metrics["train"][name]`.
    """
    is_unweighted = isinstance(model_update_aggregation_factory, UnweightedAggregationFactory)
    process = build_weighted_fed_avg(
        model_fn,
        client_optimizer_fn,
        server_optimizer_fn,
        client_weighting
        or (ClientWeighting.UNIFORM if is_unweighted else ClientWeighting.NUM_EXAMPLES),
        model_aggregator=model_update_aggregation_factory,
        client_epochs=client_epochs_per_round,
    )
    initialize = federated_computation(lambda: federated_zip(ServerState(*process.initialize())))

    def run_round(server_state: Any, federated_dataset: Any) -> LearningProcessOutput:
        state, metrics = process.next(LearningAlgorithmState(*server_state), federated_dataset)
        work = unpacked(metrics.client_work)
        older = collections.OrderedDict(
            broadcast=metrics.distributor, aggregation=metrics.aggregator
        )
        return LearningProcessOutput(
            federated_zip(ServerState(*state)), federated_zip(work["train"] | older | work)
        )

    state_type = initialize.type_signature.result
    weights_type = process.get_model_weights.type_signature.result
    return LearningProcess(
        initialize,
        federated_computation(run_round, state_type, parameters_of(process)[1]),
        *weight_accessors(state_type, weights_type, ServerState),
        privacy=process.privacy,
        settings=process.settings,
        weight_names=process.weight_names,
    )


def build_federated_evaluation(model_fn: Any) -> Computation:
    """A computation from weights and data to `metrics[name]`, or `metrics["eval"][name]`."""
    process = build_fed_eval(model_fn)

    def evaluate(server_model_weights: Any, federated_dataset: Any) -> Any:
        state = federated_map(
            process.set_model_weights, (process.initialize(), server_model_weights)
        )
        results, left_out = process.next(state, federated_dataset).metrics.client_work
        metrics = unpacked(results.current_round_metrics)
        return federated_zip(metrics | {"eval": metrics, "non_finite_clients": left_out})

    weights = FederatedType(process.get_model_weights.type_signature.result, SERVER)
    evaluation: Computation = federated_computation(evaluate, weights, parameters_of(process)[1])
    return evaluation
