"""What every algorithm does around its clients' own work: seeds, weights, checks and metrics."""

from __future__ import annotations

import collections
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import numpy as np

from fedcontract import arrays
from fedcontract.learning import local_training, trees
from fedcontract.learning.local_training import Trained, Turn
from fedcontract.learning.models.local import LocalModel
from fedcontract.learning.templates.parts import ClientResult, ClientWorkOutput, ClientWorkProcess
from fedcontract.tracing.federated import federated_computation
from fedcontract.tracing.intrinsics import (
    federated_broadcast,
    federated_client_seeds,
    federated_map,
    federated_mean,
    federated_sum,
    federated_value,
    federated_zip,
)
from fedcontract.tracing.value import unpacked
from fedcontract.types.algebra import CLIENTS, SERVER, FederatedType, SequenceType
from fedcontract.types.values import infer_type


class ClientWeighting(enum.Enum):
    """How much each client's update counts."""

    UNIFORM = 1
    NUM_EXAMPLES = 2


class Client(NamedTuple):
    """What a client has at the start of a round."""

    weights: Any
    data: Any
    turn: Turn
    shared: Any
    own: Any


class Work(NamedTuple):
    """What a client has made: its update, its new state, and its term for the shared state."""

    update: Any
    trained: Trained
    own: Any = ()
    contribution: Any = ()


@attrs.frozen(eq=False)
class LocalAlgorithm:
    """The part of an algorithm that runs on a client.

    `shared` is the first value of a state that the server keeps for the clients, and that
    `renew(shared, sum of contributions)` advances. `own` is that of each client's own state.
    `private` has the positions of the non-trainable weights that never leave a client.
    """

    work: Callable[[Client], Work]
    shared: Any = ()
    renew: Callable[[Any, Any], Any] = lambda shared, total: shared
    own: Any = None
    private: frozenset[int] = frozenset()


@attrs.frozen(kw_only=True)
class Settings:
    """The choices that all algorithms leave to their users."""

    weighting: ClientWeighting = attrs.field(
        validator=attrs.validators.instance_of(ClientWeighting)
    )
    seed: int = 0


class _Outcome(NamedTuple):
    result: ClientResult
    is_finite: Any
    tally: Any
    changes: Any
    contribution: Any
    own: Any


def build_client_work(
    model: LocalModel, algorithm: LocalAlgorithm, settings: Settings
) -> ClientWorkProcess:
    """The client work of an algorithm. A client whose work is not finite counts for nothing."""
    averaged = [position for position in model.changing if position not in algorithm.private]

    def on_client(weights: Any, data: Any, turn: Any, shared: Any, own: Any = ()) -> _Outcome:
        client = Client(unpacked(weights), data, unpacked(turn), unpacked(shared), unpacked(own))
        work = algorithm.work(client)
        before, after = (
            trees.picked(x.non_trainable, averaged) for x in (client.weights, work.trained.weights)
        )
        changes = [_as_float(new) - _as_float(old) for new, old in zip(after, before, strict=True)]
        is_finite = trees.is_finite([work.update, changes, work.contribution, work.own])
        tally = local_training.reported(model, work.trained.tally)
        weight = tally.num_examples if settings.weighting is ClientWeighting.NUM_EXAMPLES else 1.0
        result = ClientResult(work.update, arrays.cast(weight, np.float32))
        result, tally, changes, contribution = trees.zero_unless(
            is_finite, (result, tally, changes, work.contribution)
        )
        return _Outcome(
            result, is_finite, tally, changes, contribution, trees.choose(is_finite, work.own, own)
        )

    @federated_computation
    def initialize() -> Any:
        state = collections.OrderedDict(
            round_number=np.int32(0), seed=np.int64(settings.seed), shared=algorithm.shared
        )
        return federated_value(state, SERVER)

    def renewed(state: Any, total: Any) -> Any:
        shared = algorithm.renew(unpacked(state.shared), unpacked(total))
        return collections.OrderedDict(
            round_number=state.round_number + 1, seed=state.seed, shared=shared
        )

    def client_work(
        state: Any, weights: Any, client_data: Any, *client_states: Any
    ) -> ClientWorkOutput:
        seed = federated_map(arrays.mix_seed, (state.seed, state.round_number))
        turn = Turn(federated_broadcast(state.round_number), federated_client_seeds(seed))
        outcome = federated_map(
            on_client,
            (weights, client_data, turn, federated_broadcast(state.shared), *client_states),
        )
        tally = federated_sum(outcome.tally)
        return ClientWorkOutput(
            state=federated_map(renewed, (state, federated_sum(outcome.contribution))),
            result=outcome.result,
            measurements=federated_zip(
                collections.OrderedDict(train=aggregated_metrics(model, outcome.tally, tally))
            ),
            skip=federated_map(lambda count: count == 0, tally.num_examples),
            non_trainable=_mean_changes(model, averaged, outcome),
            client_states=outcome.own if client_states else (),
        )

    members = [model.weights_type, SequenceType(model.batch_type)]
    initialize_client = None
    if algorithm.own is not None:
        initialize_client = federated_computation(lambda: algorithm.own)
        members.append(infer_type(algorithm.own))
    parameters = [FederatedType(member, CLIENTS) for member in members]
    next_fn = federated_computation(client_work, initialize.type_signature.result, *parameters)
    return ClientWorkProcess(initialize, next_fn, initialize_client_fn=initialize_client)


def aggregated_metrics(model: LocalModel, tallies: Any, total: Any) -> Any:
    """The metrics at the server, from the clients' reported totals and their sum."""
    if model.aggregate is None:
        return federated_map(lambda tally: local_training.finalized(model, tally), total)
    return federated_map(local_training.metrics_of, (total, model.aggregate(tallies.totals)))


def _as_float(x: Any) -> Any:
    return x if arrays.type_of(x).dtype.kind == "f" else arrays.cast(x, np.float64)


def _mean_changes(model: LocalModel, averaged: list[int], outcome: Any) -> Any:
    """What to add to each non-trainable weight: the weighted mean change, rounded for an integer."""
    weights = model.initial_weights.non_trainable

    def in_own_dtypes(means: Any) -> list[Any]:
        changes = [
            mean if weight.dtype.kind == "f" else arrays.cast(arrays.round(mean), weight.dtype)
            for weight, mean in zip(trees.picked(weights, averaged), means, strict=True)
        ]
        return trees.replaced([()] * len(weights), averaged, changes)

    if not averaged:
        return ()
    return federated_map(
        in_own_dtypes, federated_mean(outcome.changes, outcome.result.update_weight)
    )
