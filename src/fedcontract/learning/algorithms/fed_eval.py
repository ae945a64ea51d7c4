"""Federated evaluation."""

from __future__ import annotations

import collections
from typing import Any

import numpy as np

from fedcontract import arrays
from fedcontract.learning import local_training
from fedcontract.learning.models.loading import local_model
from fedcontract.learning.models.local import LocalModel
from fedcontract.learning.templates import (
    DistributionProcess,
    LearningAlgorithmState,
    LearningProcess,
    LearningProcessOutput,
    build_broadcast_process,
)
from fedcontract.learning.templates.client_work import aggregated_metrics
from fedcontract.learning.templates.composer import weight_accessors
from fedcontract.tracing.federated import federated_computation
from fedcontract.tracing.intrinsics import (
    federated_client_seeds,
    federated_map,
    federated_sum,
    federated_value,
    federated_zip,
)
from fedcontract.types.algebra import CLIENTS, SERVER, FederatedType, SequenceType


def build_fed_eval(
    model_fn: Any, model_distributor: DistributionProcess | None = None
) -> LearningProcess:
    """A process that evaluates the weights given to `set_model_weights` on the clients' batches.

    `metrics["client_work"]["eval"]` has `current_round_metrics`, and `total_rounds_metrics` for all
    rounds since `initialize`.
    """
    model = local_model(model_fn)
    distributor = model_distributor or build_broadcast_process(model.weights_type)

    @federated_computation
    def initialize() -> Any:
        blank = local_training.reported(model, local_training.Tally(model.zero_totals))
        zeros = arrays.map_structure(lambda x: arrays.full_like(x, 0), blank)
        weights, tally = (federated_value(x, SERVER) for x in (model.initial_weights, zeros))
        return federated_zip(
            LearningAlgorithmState(weights, distributor.initialize(), tally, (), ())
        )

    state_type = initialize.type_signature.result

    @federated_computation(state_type, FederatedType(SequenceType(model.batch_type), CLIENTS))
    def evaluate(state: Any, client_data: Any) -> LearningProcessOutput:
        sent = distributor.next(state.distributor, state.global_model_weights)
        tallies = client_tallies(model, sent.result, client_data)
        current = federated_sum(tallies)
        overall = federated_map(lambda before, now: before + now, (state.client_work, current))
        results = collections.OrderedDict(
            current_round_metrics=aggregated_metrics(model, tallies, current),
            total_rounds_metrics=federated_map(
                lambda x: local_training.finalized(model, x), overall
            ),
        )
        metrics = collections.OrderedDict(
            distributor=sent.measurements,
            client_work=collections.OrderedDict(eval=results),
            aggregator=(),
            finalizer=(),
        )
        renewed = LearningAlgorithmState(state.global_model_weights, sent.state, overall, (), ())
        return LearningProcessOutput(federated_zip(renewed), federated_zip(metrics))

    return LearningProcess(initialize, evaluate, *weight_accessors(state_type, model.weights_type))


def client_tallies(model: LocalModel, weights: Any, client_data: Any) -> Any:
    """Each client's reported totals for weights that are at the clients."""

    def on_client(weights: Any, data: Any, seed: Any) -> Any:
        return local_training.reported(model, local_training.evaluate(model, weights, data, seed))

    seeds = federated_client_seeds(federated_value(np.int64(0), SERVER))
    return federated_map(on_client, (weights, client_data, seeds))
