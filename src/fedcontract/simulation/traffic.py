"""The bytes that a run moves: measured in a deployment, and read from the plan in a simulation."""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from fedcontract.compiler.plan import Plan, Slot
from fedcontract.compiler.staging import plan_of
from fedcontract.executors.arguments import Cohort, from_python
from fedcontract.fingerprints.arrays import content_hash
from fedcontract.learning.templates import LearningProcess
from fedcontract.simulation.evaluation import Evaluated, Evaluation
from fedcontract.simulation.history import History
from fedcontract.simulation.rounds import Outcome
from fedcontract.types.parts import bytes_of, parts_of


class Traffic:
    """Counts a run's bytes. As at a site, a client is not sent a frozen value that it holds."""

    def __init__(self, process: LearningProcess) -> None:
        self._process, self._plan = process, plan_of(process.next.body)
        # The hashes of what each client holds. Only those that training has frozen will come again.
        self._held: dict[str, frozenset[str]] = {}

    def recall(self, history: History, evaluation: Evaluation) -> None:
        """Note who has had the frozen values in the rounds before a checkpoint."""
        if not (history and (own := frozenset(_hashes(self._process, history.state).values()))):
            return
        if evaluation.process and any("eval_bytes_down" in x.metrics for x in history):
            sent = _hashes(evaluation.process, evaluation.state_for(history.weights))
            self._frozen_bytes(sent, evaluation.source.client_ids, own)
        for record in history:
            failed = (x.client_id for x in record.failures if not x.in_evaluation)
            self._held |= dict.fromkeys([*record.clients, *record.dropped, *failed], own)

    def of_round(self, outcome: Outcome, sampled: Collection[str], state: Any) -> dict[str, float]:
        """The bytes of a round of training. Those who drop out have been sent theirs too."""
        sent, down = _hashes(self._process, state), len(sampled) * _size_of_each_call(self._plan)
        down += self._frozen_bytes(sent, sampled, frozenset(sent.values()))
        return _counts("", self._plan, outcome, down)

    def of_evaluation(self, evaluated: Evaluated, state: Any) -> dict[str, float]:
        """The bytes of an evaluation, whose weights are new unless training has them frozen."""
        plan, cohort = plan_of(evaluated.process.next.body), evaluated.cohort
        if own := frozenset(_hashes(self._process, state).values()):
            frozen = self._frozen_bytes(_hashes(evaluated.process, evaluated.state), cohort, own)
        else:
            frozen = len(cohort) * _size(plan.frozen)
        down = len(cohort) * _size_of_each_call(plan) + frozen
        return _counts("eval_", plan, evaluated.outcome, down)

    def _frozen_bytes(
        self, sent: Mapping[Slot, str], clients: Collection[str], lasting: frozenset[str]
    ) -> float:
        """The bytes of what the clients lack. From now on they hold the `lasting` part of it."""
        if not sent:
            return 0
        before = {client: self._held.get(client, frozenset()) for client in clients}
        counts = collections.Counter(before.values())
        after = {held: lasting & held.union(sent.values()) for held in counts}
        self._held |= {client: after[held] for client, held in before.items()}
        return sum(n * _size(x for x in sent if sent[x] not in held) for held, n in counts.items())


def _counts(prefix: str, plan: Plan, outcome: Outcome, down: float) -> dict[str, float]:
    up = _size(slot for exchange in plan.exchanges for slot in exchange.up)
    up += _size(x.inputs[0] for exchange in plan.exchanges for x in exchange.masked)
    moved = outcome.attendance
    return {
        f"{prefix}bytes_down": moved.bytes_down if moved else down,
        f"{prefix}bytes_up": moved.bytes_up if moved else up * len(outcome.clients),
    }


def _size_of_each_call(plan: Plan) -> float:
    return _size(x for exchange in plan.exchanges for x in exchange.down if x not in plan.frozen)


def _hashes(process: LearningProcess, state: Any) -> dict[Slot, str]:
    """The hash of each frozen value in a process's state, which is its first parameter."""
    if not (plan := plan_of(process.next.body)).frozen:
        return {}
    parts = parts_of(from_python(state, process.state_type, Cohort()))
    pairs = zip(plan.parameters, parts, strict=False)
    return {slot: content_hash(part) for slot, part in pairs if slot in plan.frozen}


def _size(slots: Iterable[Slot]) -> float:
    """The bytes of the slots' tensor data, or NaN if their types do not fix it."""
    sizes = (bytes_of(slot.type) for slot in slots)
    return sum(math.nan if size is None else size for size in sizes)
