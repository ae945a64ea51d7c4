"""The bytes that a run moves: measured in a deployment, and read from the plan in a simulation."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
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
    """Counts a run's bytes. A client gets each frozen value once, for training or evaluation."""

    def __init__(self, process: LearningProcess) -> None:
        self._process, self._plan = process, plan_of(process.next.body)
        self._trained, self._evaluated = set[str](), set[str]()
        self._shared: frozenset[Slot] | None = None

    def recall(self, history: History, evaluation: Evaluation) -> None:
        """Note who has had the frozen values in the rounds before a checkpoint."""
        if not self._plan.frozen:
            return
        for record in history:
            failed = (x.client_id for x in record.failures if not x.in_evaluation)
            self._trained.update(record.clients, record.dropped, failed)
        if evaluation.process and any("eval_bytes_down" in x.metrics for x in history):
            self._share(history.state, evaluation.process, evaluation.state_for(history.weights))
            self._evaluated.update(evaluation.source.client_ids)

    def of_round(self, outcome: Outcome, sampled: Collection[str]) -> dict[str, float]:
        """The bytes of a round of training. Those who drop out have been sent theirs too."""
        plan, shared = self._plan, self._plan.frozen.intersection(self._shared or ())
        new = set(sampled) - self._trained if plan.frozen else set()
        self._trained |= new
        down = len(sampled) * _size_of_each_call(plan) + len(new) * _size(plan.frozen - shared)
        return _counts("", plan, outcome, down + len(new - self._evaluated) * _size(shared))

    def of_evaluation(self, evaluated: Evaluated, state: Any) -> dict[str, float]:
        """The bytes of an evaluation, whose weights are new unless training has them frozen."""
        plan, cohort = plan_of(evaluated.process.next.body), evaluated.cohort
        shared = plan.frozen & self._share(state, evaluated.process, evaluated.state)
        new = set(cohort) - self._evaluated if shared else set()
        self._evaluated |= new
        down = len(cohort) * (_size_of_each_call(plan) + _size(plan.frozen - shared))
        down += len(new - self._trained) * _size(shared)
        return _counts("eval_", plan, evaluated.outcome, down)

    def _share(self, state: Any, other: LearningProcess, other_state: Any) -> frozenset[Slot]:
        """The frozen values that both processes send. As at a site, their hashes decide."""
        if self._shared is None:
            own = _hashes(self._process, state) if self._plan.frozen else {}
            others = _hashes(other, other_state) if own else {}
            both = {*own.values()} & {*others.values()}
            self._shared = frozenset(x for x, name in (own | others).items() if name in both)
        return self._shared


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
    plan = plan_of(process.next.body)
    parts = parts_of(from_python(state, process.state_type, Cohort()))
    pairs = zip(plan.parameters, parts, strict=False)
    return {slot: content_hash(part) for slot, part in pairs if slot in plan.frozen}


def _size(slots: Iterable[Slot]) -> float:
    """The bytes of the slots' tensor data, or NaN if their types do not fix it."""
    sizes = (bytes_of(slot.type) for slot in slots)
    return sum(math.nan if size is None else size for size in sizes)
