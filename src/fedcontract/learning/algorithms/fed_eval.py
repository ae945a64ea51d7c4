"""Federated evaluation."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any

import numpy as np

from fedcontract import arrays
from fedcontract.learning import local_training, trees
from fedcontract.learning.local_layers import LocalLayers
from fedcontract.learning.metrics import asks_for_secure_sums
from fedcontract.learning.models.loading import local_model
from fedcontract.learning.models.local import LocalModel
from fedcontract.learning.templates import (
    DistributionProcess,
    LearningAlgorithmState,
    LearningProcess,
    LearningProcessOutput,
    LearningProcessOutputWithClients,
    build_broadcast_process,
    statistics,
)
from fedcontract.learning.templates.composer import weight_accessors
from fedcontract.tracing.federated import federated_computation
from fedcontract.tracing.intrinsics import (
    federated_map,
    federated_secret_seeds,
    federated_value,
    federated_zip,
)
from fedcontract.types.algebra import CLIENTS, SERVER, FederatedType, SequenceType, Type


def build_fed_eval(
    model_fn: Any,
    model_distributor: DistributionProcess | None = None,
    *,
    local_layers: str | Iterable[str] | None = None,
    report_client_metrics: bool = False,
    metrics_aggregator: Any = None,
) -> LearningProcess:
    """A process that evaluates the weights given to `set_model_weights` on the clients' batches.

    `metrics["client_work"]["eval"]` has `current_round_metrics`, and `total_rounds_metrics` for all
    rounds since `initialize`. With `local_layers`, it takes the client states of
    `build_personalized_fed_avg`, and each client evaluates its own model. With
    `metrics_aggregator=learning.metrics.secure_sum_then_finalize`, totals leave the clients only
    through secure sums, whose measurements are beside the metrics.

    A client whose totals are not finite counts for nothing. As in training, `client_work` names it
    in `non_finite_clients` or, with secure sums, counts it in `non_finite_count`.
    """
    is_secure = asks_for_secure_sums(metrics_aggregator)
    if is_secure:
        statistics.refuse_reports(report_client_metrics=report_client_metrics)
    model = local_model(model_fn)
    distributor = model_distributor or build_broadcast_process(model.weights_type)
    local = None if local_layers is None else LocalLayers.of(model, local_layers)

    def finalized(tally: Any) -> Any:
        return local_training.finalized(model, tally)

    def over_all_rounds(tally: Any) -> Any:
        # A model that aggregates its own reports gives no way to add those of two rounds.
        return finalized(tally) if model.aggregate is None else local_training.metrics_of(tally, ())

    @federated_computation
    def initialize() -> Any:
        blank = local_training.reported(model, local_training.Tally(model.zero_totals))
        zeros = arrays.map_structure(lambda x: arrays.full_like(x, 0), blank)
        weights, tally = (federated_value(x, SERVER) for x in (model.initial_weights, zeros))
        return federated_zip(
            LearningAlgorithmState(weights, distributor.initialize(), tally, (), ())
        )

    def evaluate(state: Any, client_data: Any, client_states: Any = ()) -> Any:
        sent = distributor.next(state.distributor, state.global_model_weights)
        weights = sent.result
        if local is not None:
            weights = federated_map(local.put_into, (weights, client_states))
        tallies = client_tallies(model, weights, client_data)
        counted, is_excluded = federated_map(_unless_not_finite, tallies)
        current, measured = statistics.sums_and_exclusions(
            counted, is_excluded, is_secure=is_secure
        )
        overall = federated_map(_added, (state.client_work, current))
        now = statistics.metrics(model, counted, current, is_secure=is_secure)
        ever = federated_map(over_all_rounds, overall)
        left_out = {name: x for name, x in measured.items() if name.startswith("non_finite")}
        results = collections.OrderedDict(
            current_round_metrics=statistics.unless_all_left_out(now, current, measured),
            total_rounds_metrics=statistics.unless_all_left_out(ever, overall, measured),
            **{name: x for name, x in measured.items() if name not in left_out},
        )
        metrics = collections.OrderedDict(
            distributor=sent.measurements,
            client_work=collections.OrderedDict(eval=results, **left_out),
            aggregator=(),
            finalizer=(),
        )
        renewed = LearningAlgorithmState(state.global_model_weights, sent.state, overall, (), ())
        output = LearningProcessOutput(federated_zip(renewed), federated_zip(metrics))
        if report_client_metrics:
            reports = federated_zip(
                collections.OrderedDict(metrics=federated_map(finalized, tallies))
            )
            return LearningProcessOutputWithClients(*output, client_states, reports)
        return (
            output
            if local is None
            else LearningProcessOutputWithClients(*output, client_states, ())
        )

    members: list[Type] = [SequenceType(model.batch_type)]
    initialize_client = None
    if local is not None:
        own = local.picked_from(model.initial_weights)
        initialize_client = federated_computation(lambda: own)
        members.append(initialize_client.type_signature.result)
    state_type = initialize.type_signature.result
    next_fn = federated_computation(
        evaluate, state_type, *(FederatedType(x, CLIENTS) for x in members)
    )
    accessors = weight_accessors(state_type, model.weights_type)
    return LearningProcess(initialize, next_fn, *accessors, initialize_client_fn=initialize_client)


def _added(before: Any, now: Any) -> Any:
    """The sum of two tallies. Unlike `+`, `arrays.sum` fails if an integer does not fit."""

    def add(*terms: Any) -> Any:
        shape: Any = arrays.type_of(terms[0]).shape
        rows = [arrays.reshape(x, [1, *shape]) for x in terms]
        return arrays.sum(arrays.concatenate(*rows), 0)

    return arrays.map_structure(add, before, now)


def _unless_not_finite(tally: Any) -> tuple[Any, Any]:
    is_finite = trees.is_finite(tally)
    return trees.zero_unless(is_finite, tally), ~is_finite


def client_tallies(model: LocalModel, weights: Any, client_data: Any) -> Any:
    """Each client's reported totals for weights that are at the clients."""

    def on_client(weights: Any, data: Any, seed: Any) -> Any:
        return local_training.reported(model, local_training.evaluate(model, weights, data, seed))

    seeds = federated_secret_seeds(federated_value(np.int64(0), SERVER))
    return federated_map(on_client, (weights, client_data, seeds))
