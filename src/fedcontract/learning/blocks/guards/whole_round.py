"""A round as a `LearningProcess`, with the guards that concern more than one of its steps."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fedcontract import arrays
from fedcontract.aggregators.factory import declared_process
from fedcontract.aggregators.mechanism import GaussianMechanism
from fedcontract.learning import trees
from fedcontract.learning.blocks.guards.client_work import AlgorithmWork
from fedcontract.learning.blocks.guards.protection import Defence, Guards
from fedcontract.learning.blocks.guards.refusals import refuse
from fedcontract.learning.blocks.parts import (
    ClientWorkOutput,
    ClientWorkProcess,
    DistributionProcess,
    FinalizerProcess,
)
from fedcontract.learning.blocks.process import (
    LearningAlgorithmState,
    LearningProcess,
    is_given,
    round_output,
    weight_accessors,
)
from fedcontract.learning.models.weights import ModelWeights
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
from fedcontract.types.algebra import SERVER
from fedcontract.types.source import type_error


class Parts(NamedTuple):
    """The four processes of a round. Its state and its metrics have a field for each of them."""

    distributor: DistributionProcess
    client_work: ClientWorkProcess
    aggregator: AggregationProcess
    finalizer: FinalizerProcess


def guarded_process(
    core: Callable[..., tuple[Any, ...]],
    initial_weights: Computation,
    parts: Parts,
    *,
    privacy: GaussianMechanism | None,
    release_statistics: bool = False,
) -> LearningProcess:
    """The process whose `next` runs the round `core` on the parts.

    It adds the changes of the non-trainable weights, keeps the old state if no client had anything
    to add, and has an algorithm's client work protect whatever the aggregator protects.
    """
    kinds = DistributionProcess, ClientWorkProcess, AggregationProcess, FinalizerProcess
    for part, kind in zip(parts, kinds, strict=True):
        if not isinstance(part, kind):
            raise type_error(f"Expected a {kind.__name__} but got {type(part).__name__}.")
    _, client_work, aggregator, _ = parts
    guards, statistics = Guards.of(aggregator, privacy), None
    if isinstance(client_work, AlgorithmWork):
        client_work = client_work.under(guards, release_statistics=release_statistics)
        release_statistics = client_work.options.release_statistics
        if statistics := client_work.private_statistics:
            aggregator = _with_room_for_statistics(client_work, aggregator)
    parts = parts._replace(
        client_work=client_work, aggregator=declared_process(aggregator, privacy)
    )

    @federated_computation
    def initialize() -> Any:
        weights = federated_eval(initial_weights, SERVER)
        return federated_zip(
            LearningAlgorithmState(weights, *(part.initialize() for part in parts))
        )

    def run_round(state: Any, client_data: Any, client_states: Any = None) -> Any:
        own = [] if client_states is None else [client_states]
        after, sent, work, mean, final = core(parts, state, client_data, *own)
        work = ClientWorkOutput(*work)  # A client work may return only the first three fields.
        if isinstance(client_work, AlgorithmWork):
            kept = client_work.unless_refused(state.client_work, work.state, final.measurements)
            after = after._replace(client_work=kept)
        weights = after.global_model_weights
        if is_given(work.non_trainable):
            _check_defended(client_work, guards)
            weights = federated_map(_add_non_trainable, (weights, work.non_trainable))
        if statistics:
            weights = federated_map(statistics.applied, (mean.result, weights))
        renewed = federated_zip(after._replace(global_model_weights=weights))
        if not guards.is_private:  # Skipping would tell that the round was empty.
            renewed = federated_map(trees.choose, (_skip(work, guards), state, renewed))
        measurements = (x.measurements for x in (sent, work, mean, final))
        metrics = federated_zip(
            collections.OrderedDict(zip(Parts._fields, measurements, strict=True))
        )
        return round_output(renewed, metrics, work.client_states, work.client_reports)

    state_type = initialize.type_signature.result
    weights_type = closed_body(initial_weights).type_signature.result
    model = client_work.model if isinstance(client_work, AlgorithmWork) else None
    return LearningProcess(
        initialize,
        federated_computation(run_round, state_type, *list(parameters_of(client_work))[2:]),
        *weight_accessors(state_type, weights_type),
        initialize_client_fn=client_work.initialize_client,
        privacy=privacy,
        release_statistics=release_statistics,
        release_reports=isinstance(client_work, AlgorithmWork),  # It reports only if asked to.
        settings=client_work.settings | parts.finalizer.settings,
        # A distributor may make the clients' model from weights of another kind.
        weight_names=model.weight_names if model and model.weights_type == weights_type else None,
    )


def _with_room_for_statistics(
    client_work: ClientWorkProcess, aggregator: AggregationProcess
) -> AggregationProcess:
    """The aggregator, made again for updates that have the model's statistics after them."""
    if aggregator.factory is None:
        refuse(
            "The model's statistics, such as BatchNorm's, must pass through the private "
            "aggregator, which has room for the trainable weights only.",
            "Pass an aggregator as a factory's create returns it, so that it can be made "
            "again with room for them.",
        )
    (result,) = output_of(client_work, ClientWorkOutput)["result"].children()
    types = result.children()[: 1 + aggregator.is_weighted]
    made: AggregationProcess = aggregator.factory.create(*types)
    return made


def _check_defended(client_work: ClientWorkProcess, guards: Guards) -> None:
    is_own = not isinstance(client_work, AlgorithmWork)
    if is_own and guards.defence is not Defence.NONE and Defence.of(client_work) is Defence.NONE:
        refuse(
            "The aggregator withstands bad clients, but the client work changes the "
            "non-trainable weights past it, so one client could ruin BatchNorm's statistics.",
            "In the client work, combine their changes with aggregators.MedianFactory, or "
            "with a zeroing or clipping factory whose measurements it returns.",
        )


def _skip(work: ClientWorkOutput, guards: Guards) -> Any:
    if is_given(work.skip):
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


def _add_non_trainable(weights: Any, changes: Any) -> ModelWeights:
    changes = trees.zero_unless(trees.is_finite(changes), changes)
    return ModelWeights(weights[0], [_changed(*x) for x in zip(weights[1], changes, strict=True)])


def _changed(weight: Any, change: Any) -> Any:
    if not arrays.flatten(change):
        return weight
    # The change of a flag says whether it flips.
    return (
        ~arrays.equal(weight, change) if arrays.type_of(weight).dtype == bool else weight + change
    )
