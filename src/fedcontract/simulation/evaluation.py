"""Measuring a run's model, on the clients and centrally."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from fedcontract.executors.context import ExecutionContext
from fedcontract.learning.templates import LearningProcess
from fedcontract.simulation.history import (
    History,
    Round,
    flat_metrics,
    metrics_of,
    plain_report,
)
from fedcontract.simulation.rounds import Outcome, Source, by_client, round_argument, run_round


class Evaluated(NamedTuple):
    """A call of an evaluation's process: its state and its clients, and what came of it."""

    process: LearningProcess
    state: Any
    cohort: Sequence[str]
    outcome: Outcome


Count = Callable[[Evaluated], Mapping[str, Any]]


@attrs.frozen(kw_only=True, eq=False)
class Evaluation:
    """How and when a run measures its model."""

    every: int
    process: LearningProcess | None
    source: Source
    centrally: Callable[[Any], Mapping[str, Any]] | None
    raise_if_all_fail: bool

    def state_for(self, weights: Any) -> Any:
        """The first state of the evaluation's process, with these weights."""
        assert self.process is not None
        return self.process.set_model_weights(self.process.initialize(), weights)

    def added_to(
        self, record: Round, history: History, context: ExecutionContext, count: Count
    ) -> Round:
        """The record of the round that has just ended, with the metrics of the new weights.

        `count` gives further metrics about the call on the clients.
        """
        if self.process is not None:
            record = self._on_clients(self.process, record, history, context, count)
        if self.centrally is not None:
            record.metrics.update(flat_metrics(self.centrally(history.weights), "central/"))
        return record

    def _on_clients(
        self,
        process: LearningProcess,
        record: Round,
        history: History,
        context: ExecutionContext,
        count: Count,
    ) -> Round:
        cohort = self.source.ready()
        absent = self.source.absent(cohort)
        state = self.state_for(history.weights)
        tested = run_round(
            process.next,
            functools.partial(round_argument, process, state, history.client_states),
            self.source,
            dict.fromkeys(cohort),
            record.number,
            context=context,
            raise_if_all_fail=self.raise_if_all_fail,
            name="The evaluation of round",
        )
        metrics = {
            "eval/" + name.removeprefix("eval/").removeprefix("current_round_metrics/"): value
            for name, value in metrics_of(tested.output).items()
            if "total_rounds_metrics/" not in name
        }
        metrics |= count(Evaluated(process, state, cohort, tested))
        reports = by_client(process, tested, "client_reports") or {}
        return attrs.evolve(
            record,
            metrics=record.metrics | metrics,
            failures=(
                *record.failures,
                *(attrs.evolve(x, in_evaluation=True) for x in tested.failures),
            ),
            evaluation_reports={client: plain_report(own) for client, own in reports.items()},
            absent={**absent, **record.absent},
        )
