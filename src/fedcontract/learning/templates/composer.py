"""A round in four parts: distribute, work on the clients, aggregate, finalize."""

from __future__ import annotations

import collections
from typing import Any, NamedTuple

import numpy as np

from fedcontract import arrays
from fedcontract.aggregators.factory import declared_process
from fedcontract.aggregators.mechanism import GaussianMechanism
from fedcontract.learning import trees
from fedcontract.learning.models.weights import ModelWeights
from fedcontract.learning.templates.client_work import AlgorithmWork
from fedcontract.learning.templates.guards import Defence, Guards
from fedcontract.learning.templates.parts import (
    ClientWorkOutput,
    ClientWorkProcess,
    DistributionProcess,
    FinalizerProcess,
)
from fedcontract.learning.templates.process import (
    LearningProcess,
    LearningProcessOutput,
    LearningProcessOutputWithClients,
)
from fedcontract.templates.processes import AggregationProcess, output_of, parameters_of
from fedcontract.tracing.computation import Computation, closed_body
from fedcontract.tracing.federated import federated_computation
from fedcontract.tracing.intrinsics import (
    federated_eval,
    federated_map,
    federated_secure_sum,
    federated_sum,
    federated_value,
    federated_zip,
)
from fedcontract.types.algebra import SERVER, FederatedType, StructType, Type
from fedcontract.types.source import explain, type_error


class LearningAlgorithmState(NamedTuple):
    """The model's weights, and the state of each part of the round."""

    global_model_weights: Any
    distributor: Any
    client_work: Any
    aggregator: Any
    finalizer: Any


def compose_learning_process(
    initial_model_weights_fn: Computation,
    model_weights_distributor: DistributionProcess,
    client_work: ClientWorkProcess,
    model_update_aggregator: AggregationProcess,
    model_finalizer: FinalizerProcess,
    *,
    privacy: GaussianMechanism | None = None,
    release_statistics: bool = False,
) -> LearningProcess:
    """The process whose round runs the four parts in turn.

    Its metrics are their measurements, under `distributor`, `client_work`, `aggregator` and
    `finalizer`. A round in which no client has anything to add leaves the state as it was.
    `privacy` and `release_statistics` are those of `LearningProcess`.

    Beside an aggregator with a secure sum, the test for an empty round is a secure sum too, and so
    is all that `build_model_delta_client_work` measures.
    """
    parts = model_weights_distributor, client_work, model_update_aggregator, model_finalizer
    kinds = DistributionProcess, ClientWorkProcess, AggregationProcess, FinalizerProcess
    for part, kind in zip(parts, kinds, strict=True):
        if not isinstance(part, kind):
            raise type_error(f"Expected a {kind.__name__} but got {type(part).__name__}.")
    aggregator, guards = model_update_aggregator, Guards.of(model_update_aggregator, privacy)
    statistics = None
    if isinstance(client_work, AlgorithmWork):
        client_work = client_work.under(guards, release_statistics=release_statistics)
        release_statistics = client_work.options.release_statistics
        if statistics := client_work.private_statistics:
            aggregator = _made_for(client_work, aggregator)
    aggregator = declared_process(aggregator, privacy)
    parts = model_weights_distributor, client_work, aggregator, model_finalizer
    weights_type = closed_body(initial_model_weights_fn).type_signature.result

    @federated_computation
    def initialize() -> Any:
        weights = federated_eval(initial_model_weights_fn, SERVER)
        return federated_zip(
            LearningAlgorithmState(weights, *(part.initialize() for part in parts))
        )

    def run_round(state: Any, client_data: Any, client_states: Any = None) -> Any:
        weights, own = state.global_model_weights, [] if client_states is None else [client_states]
        sent = model_weights_distributor.next(state.distributor, weights)
        work = ClientWorkOutput(
            *client_work.next(state.client_work, sent.result, client_data, *own)
        )
        if _is_given(work.non_trainable):
            _check_defended(client_work, guards)
        update = work.result if aggregator.is_weighted else [work.result.update]
        total = aggregator.next(state.aggregator, *update)
        mean = federated_map(statistics.update_in, total.result) if statistics else total.result
        final = model_finalizer.next(state.finalizer, weights, mean)
        weights = _with_non_trainable(final.result, work)
        if statistics:
            weights = federated_map(statistics.applied, (total.result, weights))

        outputs = sent, work, total, final
        renewed = federated_zip(LearningAlgorithmState(weights, *(x.state for x in outputs)))
        if not guards.is_private:  # Skipping would tell that the round was empty.
            renewed = federated_map(trees.choose, (_skip(work, guards), state, renewed))
        names = LearningAlgorithmState._fields[1:]
        metrics = federated_zip(
            collections.OrderedDict(zip(names, (x.measurements for x in outputs), strict=True))
        )
        if not (_is_given(work.client_states) or _is_given(work.client_reports)):
            return LearningProcessOutput(renewed, metrics)
        return LearningProcessOutputWithClients(
            renewed, metrics, work.client_states, work.client_reports
        )

    state_type = initialize.type_signature.result
    next_fn = federated_computation(run_round, state_type, *list(parameters_of(client_work))[2:])
    return LearningProcess(
        initialize,
        next_fn,
        *weight_accessors(state_type, weights_type),
        initialize_client_fn=client_work.initialize_client,
        privacy=privacy,
        release_statistics=release_statistics,
        release_reports=isinstance(client_work, AlgorithmWork),  # It reports only if asked to.
        settings=client_work.settings | model_finalizer.settings,
    )


def weight_accessors(
    state_type: FederatedType, weights_type: Type
) -> tuple[Computation, Computation]:
    """`get_model_weights` and `set_model_weights` for a `LearningAlgorithmState`."""

    def get_model_weights(state: Any) -> Any:
        return state.global_model_weights

    def set_model_weights(state: Any, model_weights: Any) -> LearningAlgorithmState:
        return LearningAlgorithmState(model_weights, *list(state)[1:])

    return (
        federated_computation(get_model_weights, state_type.member),
        federated_computation(set_model_weights, state_type.member, weights_type),
    )


def _made_for(client_work: ClientWorkProcess, aggregator: AggregationProcess) -> AggregationProcess:
    """The aggregator again, for updates that have the model's statistics after them."""
    if aggregator.factory is None:
        raise ValueError(
            explain(
                "The model's statistics, such as BatchNorm's, must pass through the private "
                "aggregator, which has room for the trainable weights only.",
                "Pass an aggregator as a factory's create returns it, so that it can be made "
                "again with room for them.",
            )
        )
    (result,) = output_of(client_work, ClientWorkOutput)["result"].children()
    types = result.children()[: 1 + aggregator.is_weighted]
    made: AggregationProcess = aggregator.factory.create(*types)
    return made


def _is_given(field: Any) -> bool:
    return bool(getattr(field, "type_signature", StructType([])) != StructType([]))


def _check_defended(client_work: ClientWorkProcess, guards: Guards) -> None:
    is_own = not isinstance(client_work, AlgorithmWork)
    if is_own and guards.defence is not Defence.NONE and Defence.of(client_work) is Defence.NONE:
        raise ValueError(
            explain(
                "The aggregator withstands bad clients, but the client work changes the "
                "non-trainable weights past it, so one client could ruin BatchNorm's statistics.",
                "In the client work, combine their changes with aggregators.MedianFactory, or "
                "with a zeroing or clipping factory whose measurements it returns.",
            )
        )


def _skip(work: ClientWorkOutput, guards: Guards) -> Any:
    if _is_given(work.skip):
        return work.skip
    if not arrays.flatten(work.result.update_weight):
        return federated_value(False, SERVER)
    weight = work.result.update_weight
    if guards.is_secure:
        has_weight = federated_map(lambda own: arrays.cast(~arrays.equal(own, 0), np.int32), weight)
        total = federated_secure_sum(has_weight, 1)
    else:
        total = federated_sum(weight)
    return federated_map(lambda total: total == 0, total)


def _with_non_trainable(weights: Any, work: ClientWorkOutput) -> Any:
    def add(weights: Any, changes: Any) -> ModelWeights:
        changes = trees.zero_unless(trees.is_finite(changes), changes)
        pairs = zip(weights[1], changes, strict=True)
        return ModelWeights(
            weights[0], [x + change if arrays.flatten(change) else x for x, change in pairs]
        )

    return (
        federated_map(add, (weights, work.non_trainable))
        if _is_given(work.non_trainable)
        else weights
    )
