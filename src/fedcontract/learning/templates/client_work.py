"""What every algorithm does around its clients' own work: seeds, weights, checks and metrics."""

from __future__ import annotations

import collections
import enum
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import attrs
import numpy as np

from fedcontract import arrays
from fedcontract.learning import local_training, trees
from fedcontract.learning.local_training import Trained, Turn
from fedcontract.learning.metrics import sum_then_finalize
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
    federated_which,
    federated_zip,
)
from fedcontract.tracing.value import unpacked
from fedcontract.types.algebra import CLIENTS, SERVER, FederatedType, SequenceType, Type
from fedcontract.types.source import explain, type_error
from fedcontract.types.values import infer_type

NO_EXAMPLES = "no client had an example and a finite update"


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
    `kept` has the positions of the non-trainable weights that never leave a client.
    """

    work: Callable[[Client], Work]
    weighting: ClientWeighting
    shared: Any = ()
    renew: Callable[[Any, Any], Any] = lambda shared, total: shared
    own: Any = None
    kept: tuple[int, ...] = ()

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.weighting, ClientWeighting):
            raise type_error(
                f"Expected a ClientWeighting as client_weighting but got {self.weighting!r:.100}.",
                "Pass learning.ClientWeighting.NUM_EXAMPLES or .UNIFORM.",
            )


@attrs.frozen(kw_only=True)
class Options:
    """The keywords that every training algorithm takes. `docs/algorithms.md` describes them."""

    seed: int = 0
    report_client_metrics: bool = False
    report_client_updates: bool = False
    release_statistics: bool = False

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Options:
        """The options among a builder's further keywords. Any other is refused by name."""
        given, known = dict(keywords), list(attrs.fields_dict(cls))
        if given.pop("metrics_aggregator", None) not in (None, sum_then_finalize):
            raise type_error(
                "metrics_aggregator can only be learning.metrics.sum_then_finalize.",
                "To aggregate in another way, give the model a federated_output_computation.",
            )
        if unknown := [name for name in given if name not in known]:
            raise type_error(
                f"The algorithm takes no keyword {unknown[0]!r}.",
                f"Beside its own parameters, it takes {', '.join(known)}.",
            )
        return cls(**given)


class _Outcome(NamedTuple):
    result: ClientResult
    is_excluded: Any
    tally: Any
    changes: Any
    contribution: Any
    own: Any


class AlgorithmWork(ClientWorkProcess):
    """The client work of an algorithm. A client whose work is not finite counts for nothing."""

    def __init__(self, model: LocalModel, algorithm: LocalAlgorithm, options: Options) -> None:
        work = _client_work(model, algorithm, options, updates_only=False)
        super().__init__(work.initialize, work.next, initialize_client_fn=work.initialize_client)
        self._model, self._algorithm, self._options = model, algorithm, options

    def under_privacy(self) -> ClientWorkProcess:
        """The same work, of which the server learns nothing unasked but through the aggregator."""
        if self._options.release_statistics:
            return self
        if arrays.flatten(self._algorithm.shared):
            raise ValueError(
                explain(
                    "This algorithm sends the server more than the updates, "
                    "which the noise does not cover.",
                    "Use FedAvg or FedProx, or pass release_statistics=True.",
                )
            )
        return _client_work(self._model, self._algorithm, self._options, updates_only=True)


def _client_work(
    model: LocalModel, algorithm: LocalAlgorithm, options: Options, *, updates_only: bool
) -> ClientWorkProcess:
    averaged = [position for position in model.changing if position not in algorithm.kept]

    def on_client(weights: Any, data: Any, turn: Any, shared: Any, own: Any = ()) -> _Outcome:
        client = Client(*unpacked((weights, data, turn, shared, own)))
        return _outcome(model, algorithm, client, averaged)

    def state_of(round_number: Any, seed: Any, shared: Any) -> Any:
        return collections.OrderedDict(round_number=round_number, seed=seed, shared=shared)

    def renewed(state: Any, total: Any) -> Any:
        shared = algorithm.renew(unpacked(state.shared), unpacked(total))
        return state_of(state.round_number + 1, state.seed, shared)

    @federated_computation
    def initialize() -> Any:
        return federated_value(state_of(0, np.int64(options.seed), algorithm.shared), SERVER)

    def client_work(state: Any, weights: Any, client_data: Any, *own: Any) -> ClientWorkOutput:
        seed = federated_map(arrays.mix_seed, (state.seed, state.round_number))
        turn = Turn(federated_broadcast(state.round_number), federated_client_seeds(seed))
        shared = federated_broadcast(state.shared)
        outcome = federated_map(on_client, (weights, client_data, turn, shared, *own))
        output = ClientWorkOutput(
            state=federated_map(renewed, (state, federated_sum(outcome.contribution))),
            result=outcome.result,
            measurements=federated_value(
                collections.OrderedDict(train=collections.OrderedDict()), SERVER
            ),
            client_states=outcome.own if own else (),
            client_reports=_reports(model, options, outcome),
        )
        return output if updates_only else _with_statistics(output, model, averaged, outcome)

    members: list[Type] = [model.weights_type, SequenceType(model.batch_type)]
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


def _outcome(
    model: LocalModel, algorithm: LocalAlgorithm, client: Client, averaged: list[int]
) -> _Outcome:
    work = algorithm.work(client)
    before = trees.picked(client.weights.non_trainable, averaged)
    after = trees.picked(work.trained.weights.non_trainable, averaged)
    changes = [_as_float(new) - _as_float(old) for new, old in zip(after, before, strict=True)]
    tally = local_training.reported(model, work.trained.tally)
    weight = tally.num_examples if algorithm.weighting is ClientWeighting.NUM_EXAMPLES else 1.0
    outgoing = (
        ClientResult(work.update, arrays.cast(weight, np.float32)),
        tally,
        changes,
        work.contribution,
    )
    is_finite = trees.is_finite([work.update, changes, work.contribution, work.own])
    result, tally, changes, contribution = trees.zero_unless(is_finite, outgoing)
    own = trees.choose(is_finite, work.own, client.own)
    return _Outcome(result, ~is_finite, tally, changes, contribution, own)


def _as_float(x: Any) -> Any:
    return x if arrays.type_of(x).dtype.kind == "f" else arrays.cast(x, np.float64)


def _reports(model: LocalModel, options: Options, outcome: Any) -> Any:
    reports = collections.OrderedDict()
    if options.report_client_metrics:
        reports["metrics"] = federated_map(
            lambda tally: local_training.finalized(model, tally), outcome.tally
        )
    if options.report_client_updates:
        reports.update(update=outcome.result.update, update_weight=outcome.result.update_weight)
    return federated_zip(reports) if reports else ()


def _with_statistics(
    output: ClientWorkOutput, model: LocalModel, averaged: list[int], outcome: Any
) -> ClientWorkOutput:
    """Add what the clients disclose beside their updates."""
    total = federated_sum(outcome.tally)
    is_empty = federated_map(lambda count: count == 0, total.num_examples)
    measurements = collections.OrderedDict(
        train=aggregated_metrics(model, outcome.tally, total),
        non_finite_clients=federated_which(outcome.is_excluded),
        skipped=federated_map(lambda skip: arrays.where(skip, NO_EXAMPLES, ""), is_empty),
    )
    changes = _mean_changes(model, averaged, outcome) if averaged else ()
    return output._replace(
        measurements=federated_zip(measurements), skip=is_empty, non_trainable=changes
    )


def _mean_changes(model: LocalModel, averaged: list[int], outcome: Any) -> Any:
    """Each non-trainable weight's weighted mean change, rounded if the weight is an integer."""
    weights = model.initial_weights.non_trainable

    def in_own_dtypes(means: Any) -> list[Any]:
        means = trees.zero_unless(trees.is_finite(means), means)  # The mean of no clients is NaN.
        changes = [
            mean if weight.dtype.kind == "f" else arrays.cast(arrays.round(mean), weight.dtype)
            for weight, mean in zip(trees.picked(weights, averaged), means, strict=True)
        ]
        return trees.replaced([()] * len(weights), averaged, changes)

    return federated_map(
        in_own_dtypes, federated_mean(outcome.changes, outcome.result.update_weight)
    )
