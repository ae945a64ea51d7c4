"""Why a proof fails, in words: the value that leaves, and the way that it took.

Nothing here decides whether a contract is proved. That is `proof.py` alone.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Container, Iterator, Sequence
from typing import Literal

import attrs

from fedcontract.compiler.disclosure.crossings import place_named
from fedcontract.compiler.disclosure.names import names_of, parameter_names
from fedcontract.compiler.plan import Block, Plan, Slot, Step
from fedcontract.escaping import as_word
from fedcontract.ir.leaves import Leaf
from fedcontract.python.leaf import PythonLeaf
from fedcontract.types.algebra import SequenceType, contains

Cause = Literal["read", "captured", "kept", "impure", "exact", "uncounted", "unplaced", "too_many"]

# Each kind of noisy sum takes the accountant a moment, and a stranger's file could have thousands.
MOST_KINDS = 32
_LONGEST_WAY = 8
_REASONS = {
    "read": "The records in {name} are used outside a record sum.",
    "batches": "The elements of {name} have no fixed shape, so they may be batches of records.",
    "whole": "The data in {name} is not a sequence of records.",
    "state": "The client's state {name} is read, and an earlier call may have put records in it.",
    "captured": "The function of a record sum uses {name}, and not just its one record.",
    "nested": "The function of a record sum holds another record sum.",
    "kept": "The data in {name} is kept as state, which can fail for its size.",
    "python": "The Python leaf {name} can read files, and remember the records that it has seen.",
    "lazy": "The leaf {name} returns a sequence, which can remember how it has been read.",
    "impure": "The leaf {name} has an op that is not known to be pure.",
    "exact": "A record sum over {name} adds no noise.",
    "uncounted": (
        "A noisy sum over {name} is in a loop whose length the contract does not fix. Only a loop "
        "over a sequence_range that the client itself makes is counted."
    ),
    "unplaced": "The sequence {name} is not placed at the clients, so no site guards it.",
    "too_many": f"The noisy sums have more than {MOST_KINDS} kinds of rate and noise multiplier.",
}


@attrs.frozen
class Fault:
    """A breach of the proof's rule, with the step and the raw slot that it concerns, if any."""

    cause: Cause
    step: Step | None = None
    slot: Slot | None = None


@attrs.frozen
class Leak:
    """Why nothing is proved. `value` leaves by the `way`, or is None if no such value was found."""

    value: str | None
    place: str
    reason: str
    way: tuple[str, ...] = ()

    @property
    def sentences(self) -> list[str]:
        """The reason, and what follows from it."""
        if self.value is None:
            return [self.reason]
        return [
            self.reason,
            f"So this value can give records away as it leaves: {self.value}.",
            f"Its way is {' > '.join(self.way)}.",
        ]

    def __str__(self) -> str:
        return " ".join(self.sentences)


@attrs.frozen(eq=False)
class _Trail:
    """How a fault reaches a slot: by a last step, after those of an earlier trail."""

    fault: Fault
    last: Step | None = None
    before: _Trail | None = None

    def steps(self) -> list[Step]:
        steps: list[Step] = []
        trail: _Trail | None = self
        while trail and trail.last:
            steps.append(trail.last)
            trail = trail.before
        return steps[::-1]


class Tracer:
    """Follows faults forward through a plan, to a value that leaves."""

    def __init__(self, plan: Plan, records: Container[Slot]) -> None:
        self._plan, self._records = plan, records
        self._parameters = parameter_names(plan)

    def leak(self, faults: Sequence[Fault]) -> Leak | None:
        """The first value that a fault lets out, or else the first fault."""
        if not faults:
            return None
        at_step = {fault.step: fault for fault in reversed(faults)}
        reached = {x.slot: _Trail(x) for x in faults if x.cause == "read" and not x.step}
        for step in (step for stage in self._plan.stages for step in stage.local):
            inner = (at_step[x] for x in Block((), (step,), ()).all_steps() if x in at_step)
            if fault := next(inner, None):
                reached |= dict.fromkeys(step.outputs, _Trail(fault, step))
            elif before := next((reached[x] for x in step.reads if x in reached), None):
                reached |= dict.fromkeys(step.outputs, _Trail(before.fault, step, before))
        for slot, end in self._leaving():
            if slot in reached:
                fault, way = reached[slot].fault, self._way(reached[slot], end)
                return Leak(self._names[slot], self._place(fault), self._reason(fault), way)
        reason = self._reason(fault := faults[0])
        if fault.step and fault.cause in ("read", "exact"):
            reason += (
                " Nothing that leaves is computed from that. But the server sees whether that step"
                " fails, and the proof does not rule that out."
            )
        return Leak(None, self._place(fault), reason)

    @functools.cached_property
    def _names(self) -> dict[Slot, str]:
        return names_of(self._plan)

    def _leaving(self) -> Iterator[tuple[Slot, str]]:
        for exchange in self._plan.exchanges:
            masked = (each.inputs[0] for each in exchange.masked)
            yield from ((slot, "a secure sum") for slot in masked)
            yield from ((slot, "the server") for slot in exchange.up)

    def _way(self, trail: _Trail, end: str) -> tuple[str, ...]:
        fault, names = trail.fault, [as_word(step.origin.names[-1]) for step in trail.steps()]
        start = [self._parameters[fault.slot]] if fault.slot in self._parameters else []
        way = [name for name, _ in itertools.groupby([*start, *names, end])]
        half = _LONGEST_WAY // 2
        return tuple(way if len(way) <= _LONGEST_WAY else [*way[:half], "...", *way[-half:]])

    def _place(self, fault: Fault) -> str:
        return place_named(fault.step.origin.names if fault.step else [self._plan.name])

    def _reason(self, fault: Fault) -> str:
        slot, cause = fault.slot, str(fault.cause)
        if fault.step and isinstance(leaf := fault.step.op, Leaf) and cause == "impure":
            is_lazy = contains(leaf.type_signature.result, SequenceType)
            cause = "python" if isinstance(leaf, PythonLeaf) else "lazy" if is_lazy else cause
            return _REASONS[cause].format(name=as_word(leaf.name))
        if slot is None:
            return _REASONS[cause]
        if slot not in self._parameters:  # The only other raw slots are the site's own.
            cause = "nested"
        elif slot in self._plan.state.parameters:
            cause = "state"
        elif cause == "read" and slot not in self._records:
            cause = "batches" if isinstance(slot.type, SequenceType) else "whole"
        return _REASONS[cause].format(name=self._parameters.get(slot))
