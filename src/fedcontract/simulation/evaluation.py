"""Measuring a run's model, on the clients and centrally."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from fedcontract.learning.templates import LearningProcess
from fedcontract.simulation.history import (
    History,
    Round,
    flat_metrics,
    metrics_of,
    plain_report,
)
from fedcontract.simulation.rounds import Source, caller, run_round


@attrs.frozen(kw_only=True, eq=False)
class Evaluation:
    """How and when a run measures its model."""

    every: int
    process: LearningProcess | None
    source: Source
    centrally: Callable[[Any], Mapping[str, Any]] | None
    raise_if_all_fail: bool

    def added_to(self, record: Round, history: History) -> Round:
        """The round that has just brought a history to its weights, with what they measure."""
        if self.process is not None:
            record = self._on_clients(self.process, record, history)
        if self.centrally is not None:
            record.metrics.update(flat_metrics(self.centrally(history.weights), "central/"))
        return record

    def _on_clients(self, process: LearningProcess, record: Round, history: History) -> Round:
        roster = self.source.roster
        cohort = self.source.client_ids if roster is None else roster.ready()
        absent = {} if roster is None else roster.absent(cohort)
        state = process.set_model_weights(process.initialize(), history.weights)
        tested = run_round(
            caller(process, state, history.client_states),
            self.source.open,
            cohort,
            record.number,
            raise_if_all_fail=self.raise_if_all_fail,
            roster=roster,
            name="The evaluation of round",
        )
        metrics = {
            "eval/" + name.removeprefix("eval/").removeprefix("current_round_metrics/"): value
            for name, value in metrics_of(tested.output).items()
            if "total_rounds_metrics/" not in name
        }
        reports = getattr(tested.output, "client_reports", None) or {}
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
