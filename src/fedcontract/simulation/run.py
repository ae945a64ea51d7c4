"""A run in progress: its settings, and what it does before, in and after each round."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from fedcontract.aggregators.building import is_secure
from fedcontract.compiler.staging import plan_of
from fedcontract.executors.context import ExecutionContext
from fedcontract.executors.local import LocalExecutor, device_of
from fedcontract.executors.reference import ReferenceExecutor
from fedcontract.executors.remote import QuorumError
from fedcontract.fingerprints.functions import function_settings, plain
from fedcontract.fingerprints.settings import Settings, digest
from fedcontract.learning.accounting import PrivacyAccountant
from fedcontract.learning.client_states import ClientStates
from fedcontract.learning.templates import LearningProcess
from fedcontract.simulation.accounts import Accounts, OverBudgetError, spent_budget
from fedcontract.simulation.checkpoints import Checkpoints, Snapshot
from fedcontract.simulation.evaluation import Evaluated, Evaluation
from fedcontract.simulation.guarantees import Guarantee
from fedcontract.simulation.history import History, Round, metrics_of
from fedcontract.simulation.ledgers import Ledger, including, without_credit, without_noise
from fedcontract.simulation.private_sampling import PrivateSampler
from fedcontract.simulation.provenance import Provenance
from fedcontract.simulation.rounds import Outcome, Source, by_client, round_argument, run_round
from fedcontract.simulation.sampling import Sampler, seed_of
from fedcontract.simulation.settings.data import (
    column_settings,
    data_settings,
    restore_server,
    site_settings,
)
from fedcontract.simulation.settings.process import process_settings, release_settings
from fedcontract.simulation.settings.resuming import (
    carry_on,
    first_weights_settings,
    sampler_settings,
    state_settings,
)
from fedcontract.simulation.stopping import EarlyStopping
from fedcontract.simulation.storage import CheckpointError
from fedcontract.simulation.traffic import Traffic
from fedcontract.tracing.context import use_context

_BY_POSITION = "release.rounds_by_position"

_log = logging.getLogger("fedcontract")


@attrs.define(kw_only=True, eq=False)
class Run:
    """Carries a history forward, one round at a time."""

    process: LearningProcess
    guarantee: Guarantee
    source: Source
    sampler: Sampler
    context: ExecutionContext
    evaluation: Evaluation
    rounds: int
    shuffle: bool
    raise_if_all_fail: bool
    early_stopping: EarlyStopping | None
    delta: float
    max_epsilon: float | None
    allowed_changes: Collection[str]
    history: History = attrs.field(init=False)
    _traffic: Traffic = attrs.field(init=False)
    _checkpoints: Checkpoints | None = attrs.field(default=None, init=False)
    _accounts: Accounts | None = attrs.field(default=None, init=False)
    _absent: dict[str, str] = attrs.field(factory=dict, init=False)
    _settings: Settings = attrs.field(factory=dict, init=False)

    def start(
        self, checkpoints: Checkpoints | None, initial_state: Any, spent: Ledger | None
    ) -> None:
        """Begin from the last checkpoint if there is one, and otherwise from the first state."""
        process, self._checkpoints = self.process, checkpoints
        with use_context(self._context("initialize")):
            own = process.initialize_client and ClientStates(process)
            self.history = History([], client_states=own)
            self._set_state(process.initialize() if initial_state is None else initial_state)
            first_weights, is_given = self.history.weights, initial_state is not None
            saved = None if checkpoints is None else checkpoints.load(self.history.state)
            if checkpoints is not None:
                self._settings = self._first_settings(has_given_state=is_given)
                if saved is not None:
                    self._resume(checkpoints.folder, saved)
                self.history.rounds = checkpoints.first_rounds(saved)
            if self.guarantee.holds:
                provenance = Provenance(first_weights, has_fixed_noise=self._has_fixed_noise)
                if saved is None:
                    spent = provenance.spent(process, self.history, spent, is_given=is_given)
                self._accounts = self._open_accounts(saved, spent or [], provenance)
            self._note_cost(len(self.history))
            self._traffic = Traffic(process)
            self._traffic.recall(self.history, self.evaluation)
        is_here = isinstance(self.context.executor, LocalExecutor | ReferenceExecutor)
        if is_here and self.source.server is None:
            self.history.device = device_of(plan_of(process.next.body))

    def take_roll(self) -> None:
        """Find out which sites are absent. A server first waits for enough clients to draw from."""
        if self.source.server is None:  # Listing a large population would slow every round.
            return
        present = self.source.ready() if isinstance(self.sampler.scheme, str) else None
        self._absent = self.source.absent(present)
        if self.source.is_live and present is not None:
            self.sampler = attrs.evolve(self.sampler, population=present, absent=len(self._absent))
        if not self.history and (self.raise_if_all_fail or self.process.privacy is not None):
            fewest = self.source.server.min_cohort()
            self.sampler.check_draws(self.rounds, fewest, is_secure=is_secure(self.process))

    def reason_to_stop(self) -> str | None:
        """Why the next round should not run, or None."""
        if self._accounts and (reason := self._accounts.over_budget(len(self.history) + 1)):
            return reason
        is_measured = len(self.history) >= self.evaluation.every
        return (
            self.early_stopping.reason(self.history)
            if self.early_stopping and is_measured
            else None
        )

    def advance(self) -> bool:
        """Run the next round, and add it to the history. It is false if the budget ran out."""
        number, started = len(self.history) + 1, time.perf_counter()
        cohort, dropped = self.sampler.cohort(number)
        if not isinstance(self.sampler.scheme, str):
            self.source.check_known([*cohort, *dropped])
        if self._accounts is not None:
            self._accounts.spend(number)
        with use_context(context := self._context(number)):
            try:
                with self._without_weights():
                    outcome = self._train(cohort, number)
            except (OverBudgetError, QuorumError) as error:
                if not (reason := spent_budget(error, number)):
                    raise
                _log.warning("The run ends, because %s.", reason)
                self.history.stop_reason = reason
                self._note_cost(number)
                return False
            self._note_cost(number)
            metrics = metrics_of(outcome.output, self.process.withheld)
            if self._accounts is not None or self.guarantee.gap:
                metrics["epsilon"] = self._accounts.epsilon if self._accounts else math.inf
            # Who took part, and even how many or for how long, is what such noise hides.
            if self.guarantee.covers_clients:
                outcome, dropped = attrs.evolve(outcome, clients=[]), []
            else:
                metrics |= self._counts(outcome, [*cohort, *dropped])
                metrics["seconds"] = time.perf_counter() - started
            record = Round(
                number, metrics, outcome.clients, dropped, outcome.failures, {}, self._absent
            )
            if number == self.rounds or number % self.evaluation.every == 0:
                record = self.evaluation.added_to(
                    record, self.history, context, self._evaluation_counts
                )
        _warn_of_clients_left_out(number, record.metrics)
        self.history.rounds.append(record)
        return True

    def save(self) -> None:
        """Write a checkpoint, if the run keeps any."""
        if self._checkpoints is not None:
            history, sampler = self.history, self.sampler.description()
            states = history.client_states or {}
            ledger = history.privacy_spent if self._accounts else []
            settings = self._settings_after(len(history)) | site_settings(self.source)
            self._checkpoints.save(
                Snapshot(history.state, history.rounds, states, sampler, ledger, settings)
            )

    @property
    def _has_fixed_noise(self) -> bool:
        """Whether a `noise_key` decides the noise. No key of a server's decides a site's."""
        is_sites_own = bool(self.guarantee.noisy_sums) and self.source.server is not None
        return self.context.has_fixed_noise and not is_sites_own

    def _open_accounts(self, saved: Snapshot | None, spent: Ledger, costs: Provenance) -> Accounts:
        """Accounts that start from all that is known to be spent."""
        # A round that is lost when the process is killed has drawn its noise, and may have been
        # seen. So it counts again when it is run again, unless a fixed key makes both the same.
        journal = None if self._has_fixed_noise else self._checkpoints
        stored = [(journal and journal.noted_privacy()) or [], saved.privacy if saved else []]
        is_open = isinstance(self.sampler, PrivateSampler) and not self.sampler.is_secret
        if saved and _drew_by_position(saved) and is_open:
            stored = list(map(without_credit, stored))  # Such runs took it regardless.
        return Accounts(
            accountant=PrivacyAccountant(functools.reduce(including, [*stored, spent])),
            provenance=costs,
            count=self._count,
            journal=journal,
            delta=self.delta,
            max_epsilon=self.max_epsilon,
        )

    def _count(self, accountant: PrivacyAccountant, number: int) -> None:
        if isinstance(self.sampler, PrivateSampler):
            accountant.record(self.process.privacy, **self.sampler.accounted_as(number))
        else:  # The server sees who is drawn, so every round counts in full for every client.
            accountant.record_noisy_sums(self.guarantee.noisy_sums)

    def _note_cost(self, rounds: int) -> None:
        """Record the privacy that the present state has cost, for a run that starts from it."""
        if self._accounts is None:
            self.history.privacy_spent = without_noise(rounds)
        else:
            self.history.privacy_spent = self._accounts.accountant.ledger
            if self._checkpoints is None or self._checkpoints.shares_states:
                self._accounts.provenance.remember(self.history)

    def _context(self, step: object) -> ExecutionContext:
        return self.context.derive(seed=seed_of("context", self.sampler.seed, step))

    def _set_state(self, state: Any) -> None:
        self.history.state, self.history.weights = state, self.process.get_model_weights(state)

    @contextlib.contextmanager
    def _without_weights(self) -> Iterator[None]:
        """Drop the history's weights while clients train, since they are a copy of the model."""
        self.history.weights = None
        try:
            yield
        except BaseException:
            with contextlib.suppress(Exception):  # An executor that broke must not hide the cause.
                self._set_state(self.history.state)
            raise
        self._set_state(self.history.state)

    def _first_settings(self, *, has_given_state: bool) -> Settings:
        """All that decides the run's numbers. The history must still hold the first state."""
        process, history, source = self.process, self.history, self.source
        data = data_settings(source, "client_data", is_private=self.guarantee.holds)
        settings = {
            **release_settings(),
            "rounds": plain(self.rounds),
            "batch_size": plain(source.batch_size),
            "epochs": plain(source.epochs),
            "dropout_rate": plain(self.sampler.dropout_rate),
            **process_settings(process, "process"),
            **state_settings(process, history.state, history.weights),
            **data,
            **self._evaluation_settings(data),
        }
        if has_given_state:
            settings |= first_weights_settings(history.weights)
        if source.batch_size is not None:
            settings["shuffle"] = bool(self.shuffle)
        if self.guarantee.holds:
            settings["delta"] = plain(self.delta)
            settings["noise_key"] = "fixed" if self._has_fixed_noise else "secret"
        if self.context.has_fixed_noise:
            settings["noise_key.value"] = digest([self.context.derive(seed=0).secret()])
        choices = {"sampling": self.sampler.scheme, "clients_per_round": self.sampler.size}
        for name, given in choices.items():
            if callable(given):
                settings |= function_settings(given, name)
        return settings

    def _evaluation_settings(self, training_data: Settings) -> Settings:
        evaluation, settings = self.evaluation, Settings()
        if evaluation.process is not None:
            settings |= process_settings(evaluation.process, "evaluation")
            if (source := evaluation.source).data is self.source.data:
                for name, value in training_data.items():
                    settings[name.replace("client", "evaluation", 1)] = value
            else:
                is_private = self.guarantee.holds
                settings |= data_settings(source, "evaluation_data", is_private=is_private)
        if evaluation.centrally is not None:  # What it reads is often a clock or a best score.
            path = "central_evaluation.code"
            settings[path] = function_settings(evaluation.centrally, "central_evaluation")[path]
        return settings

    def _settings_after(self, rounds: int) -> Settings:
        cohorts = _cohort_settings(self.sampler.scheme, rounds)
        return self._settings | cohorts | column_settings(self.source)

    def _resume(self, folder: Path, saved: Snapshot) -> None:
        is_other_kind = bool(saved.privacy) != self.guarantee.holds
        if saved.rounds and is_other_kind and not self.guarantee.gap:
            raise CheckpointError(
                "The checkpoint and this run differ in whether they are private."
                " Use another folder."
            )
        if "client_data" not in self.allowed_changes:
            restore_server(self.source, saved)
        settings = sampler_settings(self.sampler.description())
        settings |= self._settings_after(len(saved.rounds))
        (state_type,) = self.process.state_type.children()
        state, kept = carry_on(folder, saved, state_type, settings, self.allowed_changes)
        self._settings |= kept
        is_sampled = saved.sampler.get("clients_per_round") or self.sampler.dropout_rate
        is_by_position = is_sampled and _drew_by_position(saved)
        if count := len(saved.rounds) if is_by_position else saved.settings.get(_BY_POSITION):
            self._settings[_BY_POSITION] = count
            _log.warning(
                "The first %s rounds in %s drew clients by position. For them, epsilon hides "
                "whether a client sent its update or zeros, but not its presence.",
                *(count, folder),
            )
        if self.history.client_states is not None:
            self.history.client_states.update(saved.client_states)
        self._set_state(state)

    def _train(self, cohort: Sequence[str], number: int) -> Outcome:
        process, history, sampler = self.process, self.history, self.sampler
        argument_of = functools.partial(
            round_argument, process, history.state, history.client_states
        )

        def before_repeat() -> None:
            if self._accounts and self.guarantee.noisy_sums and self.source.server is not None:
                self._accounts.spend_again(number)

        shuffle_seeds = {
            client: seed_of("shuffle", sampler.seed, number, client) if self.shuffle else None
            for client in cohort
        }
        outcome = run_round(
            process.next,
            argument_of,
            self.source,
            shuffle_seeds,
            number,
            context=self._context(number),
            raise_if_all_fail=self.raise_if_all_fail,
            is_private=isinstance(sampler, PrivateSampler),
            has_fixed_size=isinstance(sampler, PrivateSampler) and sampler.displaces,
            before_repeat=before_repeat,
        )
        if outcome.output is None and self.guarantee.covers_clients:  # It still adds its noise.
            context = self.source.runs_in(self._context(number))
            outcome = attrs.evolve(outcome, output=context.invoke(process.next, argument_of({})))
        if outcome.output is not None:
            history.state = outcome.output.state
            if history.client_states is not None:
                history.client_states.update(by_client(process, outcome, "client_states"))
            if "client_reports" not in process.withheld:
                history.client_reports = by_client(process, outcome, "client_reports") or None
        return outcome

    def _counts(self, outcome: Outcome, sampled: Sequence[str]) -> dict[str, Any]:
        return {
            "clients": len(outcome.clients),
            "dropped": len(sampled) - len(outcome.clients) - len(outcome.failures),
            "failed": len(outcome.failures),
            **self._traffic.of_round(outcome, sampled, self.history.state),
        }

    def _evaluation_counts(self, evaluated: Evaluated) -> dict[str, float]:
        if self.guarantee.covers_clients:  # The bytes would show who has trained.
            return {}
        return self._traffic.of_evaluation(evaluated, self.history.state)


def _cohort_settings(sampling: Any, rounds: int) -> Settings:
    """A digest of the given cohorts that have run. The rest of the list is free to change."""
    if isinstance(sampling, str) or callable(sampling) or len(sampling) < rounds:
        return {}
    return {"sampling.cohorts": digest(repr(list(map(str, x))) for x in sampling[:rounds])}


def _drew_by_position(saved: Snapshot) -> bool:
    protects_clients = any("protects" not in entry for entry in saved.privacy)
    return protects_clients and "lots" not in saved.sampler


def _warn_of_clients_left_out(number: int, metrics: Mapping[str, Any]) -> None:
    for name, why in (
        ("non_finite_clients", "update is not finite"),
        ("eval/non_finite_clients", "evaluation is not finite"),
        ("outlier_clients", "statistics are far from the others'"),
    ):
        if clients := metrics.get(name):
            _log.warning("Round %d leaves out %s, whose %s.", number, clients, why)
    if count := metrics.get("outlier_count"):
        _log.warning("Round %d leaves out the statistics of %d outlying client(s).", number, count)
