"""A client stage of PyTorch leaves for a whole cohort, as many clients at a time as fit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fedcontract.compiler.plan import (
    Aggregate,
    Block,
    ClientStage,
    Fold,
    Slot,
    Stack,
    Step,
    Transform,
)
from fedcontract.compiler.profiling import section
from fedcontract.fusion.driver import ChunkResult, Fuser, NotFusableError, Runner
from fedcontract.fusion.lanes import budget_of, fitting, is_elementwise, longest_first, own_steps
from fedcontract.fusion.loop import Chunk
from fedcontract.ir.nodes import Constant
from fedcontract.torch import devices
from fedcontract.torch.fused.machines import on_device
from fedcontract.torch.lanes import rules
from fedcontract.torch.lanes.values import (
    Lanes,
    download,
    downloaded_members,
    member,
    picked,
    rows_of,
    stacked,
)
from fedcontract.torch.leaf import TorchLeaf
from fedcontract.torch.vectorize import arithmetic
from fedcontract.torch.vectorize.machine import LaneMachine
from fedcontract.types.parts import Rows, bytes_of

Values = Mapping[Slot, Any]
Columns = list[list[Any]]
# The partial totals of each aggregate.
Totals = dict[Aggregate, Sequence[Any]]


class TorchVectorizer(Fuser):
    """Refuses a stage before it reads any data, or not at all, since a loader cannot go back."""

    refusal = "not vectorized: it has"

    def lay_out(self, chunk: Chunk) -> tuple[int, Chunk]:
        return budget_of(devices.memory()), chunk

    def compile(self, stage: ClientStage, layout: int) -> Runner:
        for step in stage.step.all_steps():
            if isinstance(step.op, Transform | Stack):
                raise NotFusableError("a sequence that each client would hold in memory")
            for graph in step.op.stored[0] if isinstance(step.op, TorchLeaf) else ():
                if obstacle := next(rules.obstacles(graph), None):
                    raise NotFusableError(obstacle)
        return _Program(own_steps(stage, set(stage.broadcasts)), layout)


class _Program:
    def __init__(self, steps: Block, budget: int) -> None:
        self._steps, self._budget, self._machine = steps, budget, LaneMachine(budget)
        self._size = _bytes_made(steps.steps)

    def __call__(self, chunk: Chunk) -> ChunkResult:
        held = sum(max(getattr(x, "nbytes", 0) for x in own) for own in chunk.inputs.values())
        if (width := fitting(self._budget, self._size + held)) == 1:
            raise NotFusableError("weights too large for two clients at once")
        # The caller's modes must not reach the leaves, as they do not on the executor's threads.
        with (
            devices.LOCK,
            section("run many clients at once"),
            torch.inference_mode(False),
            torch._C._DisableAutocast(),
        ):
            return self._run(chunk, width)

    def _run(self, chunk: Chunk, width: int) -> ChunkResult:
        stage, machine = chunk.stage, self._machine
        machine.start(chunk.count)
        shared = {slot: on_device(value) for slot, value in chunk.shared.items()}
        totals: Totals = {x: machine.run(x.zero, (), shared) for x in stage.aggregates}
        columns: Columns = [[None] * chunk.count for _ in stage.outputs]
        order = longest_first(stage, [_examples(chunk, at) for at in range(chunk.count)])
        for first in range(0, chunk.count, width):
            with machine.only(clients := order[first : first + width]):
                totals, outputs = self._run_group(chunk.only(clients), shared, totals)
                for column, members in zip(columns, outputs, strict=True):
                    for lane in machine.sound_lanes():
                        column[clients[lane]] = members[lane]
        flat = [download(part) for parts in totals.values() for part in parts]
        return ChunkResult(flat, columns, dict(sorted(machine.failures.items())))

    def _run_group(self, group: Chunk, shared: Values, totals: Totals) -> tuple[Totals, Columns]:
        """The totals once they have taken in some more clients, and those clients' outputs."""
        machine, stage, totals = self._machine, group.stage, dict(totals)
        inputs = {slot: stacked(column) for slot, column in group.inputs.items()}
        results = machine.run(self._steps, (), {**shared, **inputs})
        values = {**shared, **dict(zip(self._steps.results, results, strict=True))}
        in_lanes = {slot for slot, x in values.items() if type(x) is Lanes and x.is_stacked}
        together = [x for x in stage.aggregates if is_elementwise(x, in_lanes)]
        # These come first, since a client that fails in one must add to no other.
        apart = [x for x in stage.aggregates if x not in together]
        for lane in machine.sound_lanes() if apart else ():
            with machine.only([lane]):
                totals.update({x: self._accumulated(x, totals[x], values, lane) for x in apart})
        if lanes := machine.sound_lanes():
            totals.update({x: self._reduced(x, totals[x], values, lanes) for x in together})
        return totals, [downloaded_members(values[slot], group.count) for slot in stage.outputs]

    def _accumulated(
        self, aggregate: Aggregate, so_far: Sequence[Any], values: Values, lane: int
    ) -> Sequence[Any]:
        own = {slot: member(values[slot], lane) for slot in aggregate.accumulate.free}
        return self._machine.run(aggregate.accumulate, so_far, own)

    def _reduced(
        self, aggregate: Aggregate, so_far: Sequence[Any], values: Values, lanes: Sequence[int]
    ) -> Sequence[Any]:
        machine, slots = self._machine, aggregate.accumulate.free
        own = dict(zip(slots, picked([values[slot] for slot in slots], lanes), strict=True))
        terms = machine.run(aggregate.accumulate, machine.run(aggregate.zero, (), values), own)
        more = [arithmetic.reduced(aggregate.kind, rows_of(x, range(len(lanes)))) for x in terms]
        return machine.run(aggregate.merge, [*so_far, *more], values)


def _examples(chunk: Chunk, position: int) -> int:
    """How many rows a client has, as far as that is known without reading them."""
    parts = (column[position] for column in chunk.inputs.values())
    return sum(int(x.bounds[-1, 1]) for x in parts if isinstance(x, Rows) and len(x.bounds))


def _bytes_made(steps: Sequence[Step]) -> int:
    """The size of all that some steps make, with the largest of their loops: a generous bound."""
    made = (slot for x in steps if not isinstance(x.op, Constant) for slot in x.outputs)
    loops = (_bytes_made(x.op.body.steps) for x in steps if isinstance(x.op, Fold))
    return sum(bytes_of(slot.type) or 0 for slot in made) + max(loops, default=0)
