"""Which of a client's values are made of record sums alone. This describes, and proves nothing."""

from __future__ import annotations

from collections.abc import Container

from fedcontract.compiler.plan import Block, Loop, Plan, RecordSum, Slot, Step
from fedcontract.ir.mechanism import Mechanism

_MOST_MECHANISMS = 4


def record_sums_of(plan: Plan) -> dict[Slot, tuple[Mechanism, ...]]:
    """The kinds of record sum behind each value that has a client's data in no other way.

    A value with more kinds than are worth listing has none.
    """
    unsummed = {slot for slot in plan.parameters if slot.at_clients}
    data = unsummed.difference(plan.state.parameters)
    found: dict[Slot, tuple[Mechanism, ...]] = {}
    for step in (step for stage in plan.stages for step in stage.local):
        inner = list(Block((), (step,), ()).all_steps())
        own = [x.op.mechanism for x in inner if isinstance(x.op, RecordSum) and x.inputs[0] in data]
        kinds = dict.fromkeys([*(kind for x in step.reads for kind in found.get(x, ())), *own])
        if len(kinds) > _MOST_MECHANISMS or any(_reads(x, unsummed, data) for x in inner):
            unsummed.update(step.outputs)
        elif kinds:
            found |= dict.fromkeys(step.outputs, tuple(kinds))
    return found


def _reads(step: Step, unsummed: set[Slot], data: Container[Slot]) -> bool:
    """Whether a step itself, apart from those in its body, reads such a slot except to sum it."""
    is_summing = isinstance(step.op, RecordSum) and step.inputs[0] in data
    results = step.op.body.results if isinstance(step.op, Loop) else ()
    return not unsummed.isdisjoint([*step.inputs[is_summing:], *results])
