"""What every algorithm does around its clients' own work: seeds, weights, checks and metrics."""

from __future__ import annotations

import collections
import enum
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import attrs
import numpy as np

from fedcontract import arrays
from fedcontract.aggregators.building import nothing, record
from fedcontract.learning import local_training, trees
from fedcontract.learning.local_training import Trained, Turn
from fedcontract.learning.metrics import asks_for_secure_sums
from fedcontract.learning.models.local import LocalModel
from fedcontract.learning.templates import statistics
from fedcontract.learning.templates.guards import Defence, Guards
from fedcontract.learning.templates.outliers import is_outlier
from fedcontract.learning.templates.parts import ClientResult, ClientWorkOutput, ClientWorkProcess
from fedcontract.learning.templates.private_statistics import PrivateStatistics
from fedcontract.tracing.federated import federated_computation
from fedcontract.tracing.intrinsics import (
    federated_broadcast,
    federated_map,
    federated_secret_seeds,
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
    `settings` are the algorithm's name and what `work` was built with.
    """

    work: Callable[[Client], Work]
    weighting: ClientWeighting
    settings: Mapping[str, Any]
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
    """The keywords that every training algorithm takes. See `docs/guides/algorithms.md`."""

    seed: int = 0
    report_client_metrics: bool = False
    report_client_updates: bool = False
    release_statistics: bool = False
    metrics_aggregator: Any = None

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Options:
        """The options among a builder's further keywords. Any other is refused by name."""
        known = list(attrs.fields_dict(cls))
        if unknown := [name for name in keywords if name not in known]:
            raise type_error(
                f"The algorithm takes no keyword {unknown[0]!r}.",
                f"Beside its own parameters, it takes {', '.join(known)}.",
            )
        return cls(**keywords)


class _Outcome(NamedTuple):
    result: ClientResult
    is_excluded: Any
    tally: Any
    changes: Any
    share: Any  # The weight of `changes` in their mean.
    contribution: Any
    own: Any


class AlgorithmWork(ClientWorkProcess):
    """The client work of an algorithm. A client whose work is not finite counts for nothing.

    If it has `private_statistics`, each update is followed by those, for the same aggregator.
    """

    def __init__(
        self, model: LocalModel, algorithm: LocalAlgorithm, options: Options, guards: Guards
    ) -> None:
        private = None
        if guards.is_private:
            private = PrivateStatistics.of(model, algorithm.kept, guards.clip)
        work = _client_work(model, algorithm, options, guards, private)
        super().__init__(
            work.initialize,
            work.next,
            initialize_client_fn=work.initialize_client,
            settings={
                **algorithm.settings,
                "model": model.settings,
                "client_weighting": algorithm.weighting,
                "seed": options.seed,
                "release_statistics": options.release_statistics,
            },
        )
        self._recipe, self.options, self._guards = (model, algorithm), options, guards
        self.private_statistics = private

    def under(self, guards: Guards, *, release_statistics: bool) -> AlgorithmWork:
        """The same work, which gives away nothing unasked that its aggregator protects."""
        options = self.options
        if release_statistics:
            options = attrs.evolve(options, release_statistics=True)
        is_same = (options, guards) == (self.options, self._guards)
        return self if is_same else AlgorithmWork(*self._recipe, options, guards)


def _client_work(
    model: LocalModel,
    algorithm: LocalAlgorithm,
    options: Options,
    guards: Guards,
    private: PrivateStatistics | None,
) -> ClientWorkProcess:
    updates_only = guards.is_private and not options.release_statistics
    is_secure = asks_for_secure_sums(options.metrics_aggregator) or guards.is_secure
    if updates_only and arrays.flatten(algorithm.shared):
        raise ValueError(
            explain(
                "This algorithm sends the server more than the updates, "
                "which the noise does not cover.",
                "Use FedAvg or FedProx.",
            )
        )
    if guards.defence is Defence.COHORT and arrays.flatten(algorithm.shared):
        raise ValueError(
            explain(
                "This algorithm's control variates are a sum over the clients, through which one "
                "bad client would get round a median, a trimmed mean or Krum.",
                "Use FedAvg or FedProx, or learning.robust_aggregator().",
            )
        )
    if is_secure:
        statistics.refuse_reports(
            report_client_metrics=options.report_client_metrics,
            report_client_updates=options.report_client_updates,
        )
    averaged = [at for at in model.changing if at not in algorithm.kept and not guards.is_private]
    if guards.defence is Defence.COHORT and averaged and is_secure:
        raise ValueError(
            explain(
                "The non-trainable weights need a median, as the updates have, which no secure "
                "sum can give.",
                "Leave out metrics_aggregator, or make layers such as BatchNorm local.",
            )
        )
    seeks_outliers = guards.defence is Defence.BOUNDS and not is_secure

    def on_client(weights: Any, data: Any, turn: Any, shared: Any, own: Any = ()) -> _Outcome:
        client = Client(*unpacked((weights, data, turn, shared, own)))
        return _outcome(model, algorithm, client, averaged, private)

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
        turn = Turn(federated_broadcast(state.round_number), federated_secret_seeds(seed))
        shared = federated_broadcast(state.shared)
        outcome = federated_map(on_client, (weights, client_data, turn, shared, *own))
        if updates_only:
            train = collections.OrderedDict[str, Any](train=collections.OrderedDict())
            output = ClientWorkOutput(
                federated_map(renewed, (state, nothing())),
                outcome.result,
                federated_value(train, SERVER),
            )
        else:
            outcome, outliers = _without_outliers(outcome, own) if seeks_outliers else (outcome, {})
            sums = (statistics.secure if is_secure else statistics.plain)(outcome)
            if averaged and guards.defence is Defence.COHORT:
                sums = sums._replace(changes=statistics.median(outcome.changes, outcome.share))
            metrics = statistics.metrics(model, outcome.tally, sums.tally, is_secure=is_secure)
            metrics = statistics.unless_all_left_out(metrics, sums.tally, sums.measurements)
            is_empty = federated_map(lambda count: count == 0, sums.tally.num_examples)
            skipped = federated_map(lambda skip: arrays.where(skip, NO_EXAMPLES, ""), is_empty)
            output = ClientWorkOutput(
                federated_map(renewed, (state, sums.contribution)),
                outcome.result,
                record(train=metrics, **sums.measurements, **outliers, skipped=skipped),
                skip=is_empty,
                non_trainable=_non_trainable(model, averaged, sums.changes) if averaged else (),
            )
        return output._replace(
            client_states=outcome.own if own else (),
            client_reports=_reports(model, options, outcome, private),
        )

    members: list[Type] = [model.weights_type, SequenceType(model.batch_type)]
    initialize_client = None
    if algorithm.own is not None:
        initialize_client = federated_computation(lambda: algorithm.own)
        members.append(infer_type(algorithm.own))
    parameters = [FederatedType(member, CLIENTS) for member in members]
    next_fn = federated_computation(client_work, initialize.type_signature.result, *parameters)
    return ClientWorkProcess(initialize, next_fn, initialize_client_fn=initialize_client)


def _outcome(
    model: LocalModel,
    algorithm: LocalAlgorithm,
    client: Client,
    averaged: list[int],
    private: PrivateStatistics | None,
) -> _Outcome:
    work = algorithm.work(client)
    before = trees.picked(client.weights.non_trainable, averaged)
    after = trees.picked(work.trained.weights.non_trainable, averaged)
    changes = [_as_float(new) - _as_float(old) for new, old in zip(after, before, strict=True)]
    tally = local_training.reported(model, work.trained.tally)
    weight = tally.num_examples if algorithm.weighting is ClientWeighting.NUM_EXAMPLES else 1.0
    update = work.update
    if private:
        ends = client.weights.non_trainable, work.trained.weights.non_trainable
        update = private.appended(update, *ends)
    outgoing = (
        ClientResult(update, arrays.cast(weight, np.float32)),
        tally,
        changes,
        work.contribution,
    )
    is_finite = trees.is_finite([update, changes, work.contribution, work.own, tally.loss])
    result, tally, changes, contribution = trees.zero_unless(is_finite, outgoing)
    own = trees.choose(is_finite, work.own, client.own)
    return _Outcome(result, ~is_finite, tally, changes, result.update_weight, contribution, own)


def _without_outliers(outcome: Any, own: tuple[Any, ...]) -> tuple[Any, dict[str, Any]]:
    """An outcome whose outliers add nothing beside their update, and their ids.

    The aggregator's own bounds would not do: BatchNorm's statistics have another scale than the
    updates, and huge inputs, which ruin the first, leave the second as they were.
    """
    beside = federated_zip((outcome.changes, outcome.contribution))
    if not arrays.flatten(beside):
        return outcome, {}

    def leave_out(is_out: Any, added: Any, after: Any = (), before: Any = ()) -> tuple[Any, ...]:
        # The shared state stays the sum of the clients' own only if both stay as they were.
        kept = trees.choose(is_out, before, after) if arrays.flatten(added[2]) else after
        return *trees.zero_unless(~is_out, added), kept

    added = federated_zip((outcome.changes, outcome.share, outcome.contribution))
    states = (outcome.own, *own) if own else ()
    flags = is_outlier(beside, outcome.tally.num_batches)
    rest = federated_map(leave_out, (flags, added, *states))
    defended = _Outcome(outcome.result, outcome.is_excluded, outcome.tally, *rest)
    return defended, {"outlier_clients": federated_which(flags)}


def _as_float(x: Any) -> Any:
    return x if arrays.type_of(x).dtype.kind == "f" else arrays.cast(x, np.float64)


def _reports(
    model: LocalModel, options: Options, outcome: Any, private: PrivateStatistics | None
) -> Any:
    reports = collections.OrderedDict()
    if options.report_client_metrics:
        reports["metrics"] = federated_map(
            lambda tally: local_training.finalized(model, tally), outcome.tally
        )
    if options.report_client_updates:
        update, weight = outcome.result
        update = federated_map(private.update_in, update) if private else update
        reports.update(update=update, update_weight=weight)
    return federated_zip(reports) if reports else ()


def _non_trainable(model: LocalModel, averaged: list[int], mean_changes: Any) -> Any:
    """Each non-trainable weight's weighted mean change, rounded if the weight is an integer."""
    weights = model.initial_weights.non_trainable

    def in_own_dtypes(means: Any) -> list[Any]:
        means = trees.zero_unless(trees.is_finite(means), means)  # The mean of no clients is NaN.
        changes = [
            arrays.cast(mean if weight.dtype.kind == "f" else arrays.round(mean), weight.dtype)
            for weight, mean in zip(trees.picked(weights, averaged), means, strict=True)
        ]
        return trees.replaced([()] * len(weights), averaged, changes)

    return federated_map(in_own_dtypes, mean_changes)
