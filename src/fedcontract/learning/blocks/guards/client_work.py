"""An algorithm's two steps as a part of a round, with what clients send beside updates."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from fedcontract import arrays
from fedcontract.aggregators.building import cast_to, nothing, record
from fedcontract.learning import trees
from fedcontract.learning.blocks import tallies
from fedcontract.learning.blocks.algorithm import Algorithm, Options, Server, ServerOutput, Update
from fedcontract.learning.blocks.guards import refusals, statistics
from fedcontract.learning.blocks.guards.outcomes import (
    Outcome,
    like,
    new_state,
    outcome_of,
    returned,
    without_outliers,
)
from fedcontract.learning.blocks.guards.private_statistics import PrivateStatistics
from fedcontract.learning.blocks.guards.protection import Defence, Guards, aggregation_of
from fedcontract.learning.blocks.parts import ClientResult, ClientWorkOutput, ClientWorkProcess
from fedcontract.learning.blocks.training import Client, RoundInfo, train_clients
from fedcontract.learning.metrics import asks_for_secure_sums
from fedcontract.learning.models.examples import example_type
from fedcontract.tracing.federated import federated_computation
from fedcontract.tracing.intrinsics import federated_map, federated_value, federated_zip
from fedcontract.tracing.value import unpacked
from fedcontract.types.algebra import CLIENTS, SERVER, FederatedType, SequenceType, to_type
from fedcontract.types.dtypes import is_float
from fedcontract.types.parts import part_types
from fedcontract.types.values import infer_type

NO_EXAMPLES = "no client had an example and a finite update"


class AlgorithmWork(ClientWorkProcess):
    """The client work of an `Algorithm`, which wraps `train_clients`.

    A client whose output is not finite counts for nothing. What clients send beside their updates
    is protected as the updates are, which `guards` describes. If there are `private_statistics`,
    each update is followed by those, for the same aggregator.
    """

    def __init__(self, algorithm: Algorithm, options: Options, guards: Guards) -> None:
        self._algorithm, self.options, self._guards = algorithm, options, guards
        self._is_secure = asks_for_secure_sums(options.metrics_aggregator) or guards.is_secure
        model, local = algorithm.model, algorithm.local_layers
        self.model = model
        kept = local.positions.non_trainable if local else ()
        self._averaged = [at for at in model.changing if at not in kept and not guards.is_private]
        self.private_statistics = (
            PrivateStatistics.of(model, kept, guards.clip) if guards.is_private else None
        )

        own = algorithm.client_state
        self._first_shared = () if algorithm.server_state is None else algorithm.server_state
        element = example_type(model.batch_type) if algorithm.on_examples else model.batch_type
        members = [model.weights_type, SequenceType(element)]
        members += [] if own is None else [infer_type(own)]
        self._on_client = self._traced_client_step(*members)
        outcome_type = self._on_client.type_signature.result
        settings = {
            "algorithm": algorithm.name,
            **algorithm.settings,
            "model": model.settings,
            "client_weighting": options.client_weighting,
            "seed": options.seed,
            "release_statistics": options.release_statistics,
        }
        self._extra_aggregation = None
        if (factory := options.extra_mean_aggregator) is not None:
            settings["extra_mean_aggregator"] = factory
            member = outcome_type["extra_mean"]
            if not part_types(member):
                problem = "The algorithm has no extra_mean to aggregate."
                refusals.refuse(problem, "Leave out extra_mean_aggregator.")
            self._extra_aggregation = aggregation_of(factory, member, options.client_weighting)
        in_force = attrs.evolve(guards, is_secure=self._is_secure)
        refusals.check(algorithm, options, in_force, outcome_type, self._extra_aggregation)

        @federated_computation
        def initialize() -> Any:
            first = {"round_number": 0, "seed": np.int64(options.seed)}
            first["shared"] = self._first_shared
            state = {name: federated_value(x, SERVER) for name, x in first.items()}
            if self._extra_aggregation:
                state["extra_mean_aggregator"] = self._extra_aggregation.initialize()
            return record(**state)

        def client_work(state: Any, weights: Any, client_data: Any, *own: Any) -> ClientWorkOutput:
            return self._work(state, weights, client_data, *own)

        parameters = [FederatedType(member, CLIENTS) for member in members]
        super().__init__(
            initialize,
            federated_computation(client_work, initialize.type_signature.result, *parameters),
            initialize_client_fn=None if own is None else federated_computation(lambda: own),
            settings=settings,
        )

    def under(self, guards: Guards, *, release_statistics: bool) -> AlgorithmWork:
        """This work, made again if need be so that it protects what its aggregator protects."""
        options = self.options
        if release_statistics:
            options = attrs.evolve(options, release_statistics=True)
        if (options, guards) == (self.options, self._guards):
            return self
        return AlgorithmWork(self._algorithm, options, guards)

    def server_step(self, weights: Any, update: Any, work: Any) -> tuple[Any, Any]:
        """The update for the server's optimizer, and the work with the server's new state."""
        if self.private_statistics:
            update = federated_map(self.private_statistics.update_in, update)
        step, shared = self._algorithm.server_step, self._algorithm.shared_positions
        if step is None:
            return update, work

        def server_step(state: Any, weights: Any, update: Any, extra: Any) -> tuple[Any, Any]:
            number = state.round_number - 1  # The client work has counted this round already.
            whole = trees.replaced(trees.zeros_like(weights.trainable), shared, update)
            mean = Update(gradient=whole)
            server = Server(weights, mean, state.shared, extra.sum, extra.mean, number)
            output = returned(step(server), ServerOutput, "server_step")
            update = like(weights.trainable, output.update.gradient, "the update of server_step")
            renewed = new_state("server", self._algorithm.server_state, server.state, output.state)
            # If the state is not finite, neither is the update, which the finalizer then refuses.
            is_finite = trees.is_finite(renewed)
            update = [arrays.where(is_finite, x, np.nan) for x in trees.picked(update, shared)]
            renewed = trees.choose(is_finite, renewed, server.state)
            return update, unpacked(state) | {"shared": renewed}

        measurements, extra = work.measurements
        update, state = federated_map(server_step, (work.state, weights, update, extra))
        return update, ClientWorkOutput(*work)._replace(state=state, measurements=measurements)

    def unless_refused(self, before: Any, after: Any, finalizer_measurements: Any) -> Any:
        """This work's new state, with the server's old one in it if the finalizer took no step."""
        algorithm, outcome = self._algorithm, self._on_client.type_signature.result
        # Clients do not hear of a refusal, and a server's state that adds up theirs must follow.
        follows_clients = algorithm.client_state is not None and part_types(outcome["extra_sum"])
        if algorithm.server_step is None or algorithm.server_state is None or follows_clients:
            return after

        def kept(before: Any, after: Any, measured: Any) -> Any:
            shared = trees.choose(measured.update_non_finite > 0, before.shared, after.shared)
            return unpacked(after) | {"shared": shared}

        return federated_map(kept, (before, after, finalizer_measurements))

    def _traced_client_step(self, weights: Any, data: Any, own: Any = ()) -> Any:
        weighting, private = self.options.client_weighting, self.private_statistics

        def client_step(client: Any) -> Outcome:
            return outcome_of(self._algorithm, Client(*client), weighting, self._averaged, private)

        info, shared = RoundInfo(np.int32, np.int64), infer_type(self._first_shared)
        return federated_computation(client_step, to_type(Client(weights, data, info, shared, own)))

    def _work(self, state: Any, weights: Any, client_data: Any, *own: Any) -> ClientWorkOutput:
        outcome = Outcome(*train_clients(self._on_client, state, weights, client_data, *own))
        result = federated_zip(ClientResult(outcome.model_update, outcome.update_weight))
        reports, extra_mean = self._reports(outcome), outcome.extra_mean
        renewed = unpacked(state)
        renewed["round_number"] = federated_map(lambda number: number + 1, state.round_number)
        if self._extra_aggregation:
            outcome = outcome._replace(extra_mean=federated_value((), CLIENTS))

        if self._guards.is_private and not self.options.release_statistics:
            train = federated_value(collections.OrderedDict(), SERVER)
            measured, extra = {"train": train}, {"sum": nothing(), "mean": nothing()}
            skip = non_trainable = ()
        else:
            outliers: dict[str, Any] = {}
            if self._guards.defence is Defence.BOUNDS:
                old = own[0] if own else ()
                outcome, outliers = without_outliers(outcome, old, is_secure=self._is_secure)
            measured, extra, skip, non_trainable = self._statistics(outcome, outliers)
        if process := self._extra_aggregation:
            weight = [result.update_weight] if process.is_weighted else []
            name = "extra_mean_aggregator"
            renewed[name], extra["mean"], measured[name] = process.next(
                state[name], extra_mean, *weight
            )
        measurements = record(**measured)
        if self._algorithm.server_step:  # It takes the extra values off again.
            measurements = federated_zip((measurements, record(**extra)))
        states = outcome.client_state if own else ()
        return ClientWorkOutput(
            federated_zip(renewed), result, measurements, skip, non_trainable, states, reports
        )

    def _statistics(self, outcome: Outcome, outliers: Mapping[str, Any]) -> tuple[Any, ...]:
        """The measurements, the extra values, whether to skip, and the non-trainable changes."""
        model, weight = self._algorithm.model, outcome.update_weight
        reports = federated_value((), CLIENTS) if self._algorithm.on_examples else outcome.metrics
        summed = federated_zip((reports, outcome.extra_sum))
        averaged = federated_zip((outcome.non_trainable_change, outcome.extra_mean))
        (tally, extra_sum), means, left_out = statistics.sums_and_means(
            summed, averaged, weight, outcome.is_not_finite, is_secure=self._is_secure
        )
        if self._guards.defence is Defence.COHORT and arrays.flatten(averaged):
            means = statistics.median(averaged, weight)
        measured = {**left_out, **outliers}
        is_empty: Any = ()
        if not self._algorithm.on_examples:
            metrics = statistics.metrics(model, reports, tally, is_secure=self._is_secure)
            is_empty = federated_map(lambda count: count == 0, tally.num_examples)
            train = statistics.unless_all_left_out(metrics, tally, left_out)
            skipped = federated_map(lambda skip: arrays.where(skip, NO_EXAMPLES, ""), is_empty)
            measured = {"train": train, **measured, "skipped": skipped}
        non_trainable = federated_map(self._non_trainable, means[0]) if self._averaged else ()
        declared = outcome.extra_mean.type_signature.member
        extra_mean = federated_map(lambda mean: cast_to(declared, arrays.flatten(mean)), means[1])
        return measured, {"sum": extra_sum, "mean": extra_mean}, is_empty, non_trainable

    def _non_trainable(self, means: Any) -> list[Any]:
        """Each non-trainable weight's mean change, rounded if the weight is an integer."""
        weights = self._algorithm.model.initial_weights.non_trainable
        means = trees.zero_unless(trees.is_finite(means), means)  # The mean of no clients is NaN.
        changes = [
            arrays.cast(mean if is_float(weight.dtype) else arrays.round(mean), weight.dtype)
            for weight, mean in zip(trees.picked(weights, self._averaged), means, strict=True)
        ]
        return trees.replaced([()] * len(weights), self._averaged, changes)

    def _reports(self, outcome: Outcome) -> Any:
        reports, private = {}, self.private_statistics
        if self.options.report_client_metrics:
            reports["metrics"] = federated_map(
                lambda tally: tallies.finalized(self._algorithm.model, tally), outcome.metrics
            )
        if self.options.report_client_updates:
            update = outcome.model_update
            reports["update"] = federated_map(private.update_in, update) if private else update
            reports["update_weight"] = outcome.update_weight
        return record(**reports) if reports else ()
