"""How much memory a contract's own values take at the server, as far as their types tell."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fedcontract.compiler.plan import Block, Plan, Slot, last_uses
from fedcontract.types.parts import bytes_of


def server_bytes(plan: Plan) -> int:
    """The most bytes of tensors that one call holds at once. One of no fixed size counts as 0."""
    uses = list(_uses(plan))
    seen, held, most = set[Slot](), 0, 0
    for used, ended in zip(uses, last_uses(uses, plan.results), strict=True):
        held += sum(bytes_of(slot.type) or 0 for slot in set(used) - seen)
        seen.update(used)
        most = max(most, held)
        held -= sum(bytes_of(slot.type) or 0 for slot in ended)
    return most


def _uses(plan: Plan) -> Iterator[Sequence[Slot]]:
    """The slots that the server reads or writes, step by step. It folds one answer at a time."""
    yield [slot for slot in plan.parameters if not slot.at_clients]
    for phase in plan.schedule:
        if isinstance(phase, Block):
            blocks = [phase]
        else:
            yield (*phase.down, *phase.up, *phase.stage.totals)
            blocks = [block for x in phase.aggregates for block in (x.zero, x.accumulate)]
        yield from ((*step.reads, *step.outputs) for x in blocks for step in x.all_steps())
