"""The round of a federated evaluation: broadcast the weights, measure, and add up the totals."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import numpy as np

from fedcontract import arrays
from fedcontract.aggregators.building import record
from fedcontract.learning import trees
from fedcontract.learning.blocks import tallies
from fedcontract.learning.blocks.algorithm import check_class
from fedcontract.learning.blocks.guards import refusals, statistics
from fedcontract.learning.blocks.parts import DistributionProcess
from fedcontract.learning.blocks.process import (
    LearningAlgorithmState,
    LearningProcess,
    round_output,
    weight_accessors,
)
from fedcontract.learning.blocks.round import build_broadcast_process
from fedcontract.learning.blocks.tallies import Tally
from fedcontract.learning.blocks.training import Client, RoundInfo
from fedcontract.learning.metrics import asks_for_secure_sums
from fedcontract.learning.models.local import LocalModel, check_local
from fedcontract.tracing.federated import federated_computation
from fedcontract.tracing.intrinsics import (
    federated_map,
    federated_secret_seeds,
    federated_value,
    federated_zip,
)
from fedcontract.types.algebra import CLIENTS, SERVER, FederatedType, SequenceType, Type


def build_evaluation(
    model: LocalModel,
    client_step: Callable[[Client], Tally],
    model_distributor: DistributionProcess | None = None,
    *,
    client_state: Any = None,
    report_client_metrics: bool = False,
    metrics_aggregator: Any = None,
) -> LearningProcess:
    """A process like `build_fed_eval`'s, whose clients return the totals of `client_step`.

    Given the first value of an algorithm's `client_state`, it takes that algorithm's client states,
    and leaves them as they are. The round's number is always 0.
    """
    check_local(model)
    is_secure = asks_for_secure_sums(metrics_aggregator)
    if is_secure:
        refusals.check_no_reports(report_client_metrics=report_client_metrics)
    distributor = model_distributor or build_broadcast_process(model.weights_type)

    def evaluate_client(client: Any) -> dict[str, Tally]:
        tally = client_step(Client(*client))
        check_class(tally, Tally, "from client_step", "Return what blocks.evaluate returns.")
        return {"metrics": tallies.reported(model, tally)}

    def finalized(tally: Any) -> Any:
        return tallies.finalized(model, tally)

    def over_all_rounds(tally: Any) -> Any:
        # A model that aggregates its own reports gives no way to add those of two rounds.
        return finalized(tally) if model.aggregate is None else tallies.metrics_of(tally, ())

    @federated_computation
    def initialize() -> Any:
        zeros = trees.zeros_like(tallies.reported(model, Tally(model.zero_totals)))
        weights, tally = (federated_value(x, SERVER) for x in (model.initial_weights, zeros))
        return federated_zip(
            LearningAlgorithmState(weights, distributor.initialize(), tally, (), ())
        )

    def evaluate(state: Any, client_data: Any, client_states: Any = ()) -> Any:
        sent = distributor.next(state.distributor, state.global_model_weights)
        seeds = federated_secret_seeds(federated_value(np.int64(0), SERVER))
        info = RoundInfo(federated_value(np.int32(0), CLIENTS), seeds)
        clients = Client(sent.result, client_data, info, state=client_states)
        reported = federated_map(evaluate_client, clients).metrics
        counted, is_excluded = federated_map(_unless_not_finite, reported)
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
        reports = ()
        if report_client_metrics:
            reports = record(metrics=federated_map(finalized, reported))
        return round_output(federated_zip(renewed), federated_zip(metrics), client_states, reports)

    members: list[Type] = [SequenceType(model.batch_type)]
    initialize_client = None
    if client_state is not None:
        initialize_client = federated_computation(lambda: client_state)
        members.append(initialize_client.type_signature.result)
    state_type = initialize.type_signature.result
    next_fn = federated_computation(
        evaluate, state_type, *(FederatedType(x, CLIENTS) for x in members)
    )
    accessors = weight_accessors(state_type, model.weights_type)
    return LearningProcess(
        initialize,
        next_fn,
        *accessors,
        initialize_client_fn=initialize_client,
        weight_names=model.weight_names,
    )


def _added(before: Any, now: Any) -> Any:
    """The sum of two tallies. Unlike `+`, `arrays.sum` fails if an integer does not fit."""

    def add(*terms: Any) -> Any:
        shape: Any = arrays.type_of(terms[0]).shape
        rows = [arrays.reshape(x, [1, *shape]) for x in terms]
        return arrays.sum(arrays.concatenate(*rows), 0)

    return arrays.map_structure(add, before, now)


def _unless_not_finite(tally: Any) -> collections.OrderedDict[str, Any]:
    is_finite = trees.is_finite(tally)
    return collections.OrderedDict(
        metrics=trees.zero_unless(is_finite, tally), is_not_finite=~is_finite
    )
