"""Doing the same arithmetic on many small tensors as one op on a stack of them.

An optimizer's step, an update and its checks take a dozen ops for each tensor of a model, and
every loop carries each tensor. For small tensors, building and starting those ops is all the cost.

Slots that are computed alike from slots that are alike form a *family*. No member of a family
depends on another, so all of them can be computed where the first one is.
"""

from __future__ import annotations

import collections
import logging
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import attrs
import numpy as np

from fedcontract.compiler.plan import Aggregate, Block, ClientStage, Fold, Join, Slot, Split, Step
from fedcontract.compiler.recorder import live
from fedcontract.compiler.staging import stage_of
from fedcontract.ir.arithmetic import ELEMENTWISE, Arithmetic
from fedcontract.ir.nodes import Constant
from fedcontract.ir.walk import Origin
from fedcontract.types.algebra import TensorType
from fedcontract.types.dtypes import is_float
from fedcontract.types.parts import tensor_types

# To copy a larger tensor into a stack takes longer than to start an op, and fewer save too little.
_SMALL, _MANY = 1024, 16
_HIGHEST_RANK = 4  # TensorFlow broadcasts over five dimensions at most.

_log = logging.getLogger("fedcontract")

_Item = TypeVar("_Item")
_Slots = tuple[Slot, ...]


@attrs.frozen(eq=False)
class Stacked:
    """A stage that works on stacks, to run in the place of another. It has the same clients' slots.

    `before` gives its broadcasts from the other's, and `after` takes its totals to the other's.
    """

    before: Block
    stage: ClientStage
    after: Block


def stacked(stage: ClientStage) -> Stacked | None:
    """A stage with its families in stacks, or None if no family is large enough."""
    stacker = _Stacker()
    before = stacker.enter(stage.broadcasts)
    local = stacker.enter(stage.inputs)
    stacker.emit(stacker.classified(stage.local))
    aggregates, splits = list[Aggregate](), list[Step]()
    for alike in _grouped(stage.aggregates, stacker.family_of_sum):
        if len(alike) < _MANY:
            aggregates += alike
            continue
        aggregates.append(_sum_of_stacks(alike[0], stacker.join([x.inputs[0] for x in alike])))
        splits.append(_split(aggregates[-1].outputs[0], [x.outputs[0] for x in alike]))
    if not stacker.stacks:
        return None
    read = [*stage.outputs, *(slot for aggregate in aggregates for slot in aggregate.reads)]
    new = stage_of(tuple(live(local, read)), tuple(aggregates), stage.outputs)
    counts = (len(list(x.step.all_steps())) for x in (new, stage))
    _log.debug("stack small tensors: a stage has %d steps in place of %d", *counts)
    return Stacked(
        Block((), tuple(live(before, new.broadcasts)), new.broadcasts),
        attrs.evolve(new, inputs=stage.inputs),
        Block(new.totals, tuple(splits), stage.totals),
    )


@attrs.frozen(eq=False)
class _Family:
    """The mark of slots that are alike. If it `is_uniform`, they all have the same value."""

    is_uniform: bool


class _Stacker:
    """Rewrites nested blocks. Each stack is split again at once, and dead code is dropped later."""

    def __init__(self) -> None:
        self.stacks: dict[_Slots, Slot] = {}
        self._blocks: list[list[Step]] = []  # The new steps of each open block, outermost first.
        self._depths: dict[Slot, int] = {}
        self._families: dict[Slot, _Family] = collections.defaultdict(lambda: _Family(True))

    def enter(
        self, parameters: _Slots, key: Callable[[Slot], Hashable] = lambda _: 0
    ) -> list[Step]:
        """Open a block, and return the list that its new steps are added to."""
        self._blocks.append([])
        self._depths |= dict.fromkeys(parameters, len(self._blocks) - 1)
        self._relate(parameters, key)
        return self._blocks[-1]

    def _relate(self, slots: _Slots, key: Callable[[Slot], Hashable] = lambda _: 0) -> None:
        """Make a family of the small tensors that have one type and key."""
        # Scalars are left apart, since each has a role of its own, as a rate or a count.
        small = [slot for slot in slots if _is_small(slot) and _shape(slot)]
        for alike in _grouped(small, lambda slot: (slot.type, key(slot))):
            self._families |= dict.fromkeys(alike, _Family(len(alike) == 1))

    def classified(self, steps: Sequence[Step]) -> list[list[Step]]:
        """The steps by the families of their results, in an order in which they can run."""
        groups: dict[object, list[Step]] = {}
        for step in steps:
            self._depths |= dict.fromkeys(step.outputs, len(self._blocks) - 1)
            alike = groups.setdefault(key := self._key(step), [])
            if key is step:
                self._relate(step.outputs)
            elif alike:
                self._families[step.outputs[0]] = self._families[alike[0].outputs[0]]
            else:
                self._families[step.outputs[0]] = _Family(not self._varying(step))
            alike.append(step)
        return list(groups.values())

    def _key(self, step: Step) -> object:
        """What the steps of a family have in common. It is the step itself if it must run alone."""
        if not all(map(_is_small, (*step.inputs, *step.outputs))):
            return step
        if isinstance(step.op, Constant):
            return step.outputs[0].type, step.op.value.tobytes()
        if not isinstance(step.op, Arithmetic):
            return step
        varying = self._varying(step)
        keys = (
            self._families[x] if x in varying or self._is_uniform(x) else x for x in step.inputs
        )
        return step.op, tuple(keys)

    def _varying(self, step: Step) -> list[Slot]:
        """The operands that may differ within a step's family. The others must be the same."""
        return [x for x in step.inputs if not self._is_uniform(x) and _may_be_stack(x, step)]

    def _is_uniform(self, slot: Slot) -> bool:
        return self._families[slot].is_uniform

    def family_of_sum(self, aggregate: Aggregate) -> Hashable:
        """What the aggregates that can be one have in common."""
        if aggregate.kind == "sum" and is_float(_tensor(term := aggregate.inputs[0]).dtype):
            return self._families[term] if _is_small(term) else aggregate
        return aggregate

    def emit(self, groups: Iterable[Sequence[Step]]) -> None:
        """Add steps to the innermost block, with one for each family that is large enough."""
        for alike in groups:
            first = alike[0]
            if isinstance(first.op, Fold) and not first.op.widen:
                self._fold(first, first.op.body)
            elif len(alike) < _MANY or self._is_uniform(first.outputs[0]):
                self._blocks[-1] += alike
            else:
                self._arithmetic(alike)

    def _arithmetic(self, alike: Sequence[Step]) -> None:
        first, results = alike[0], [step.outputs[0] for step in alike]
        columns = zip(*(step.inputs for step in alike), strict=True)
        op, varying = first.op, self._varying(first)
        operands = tuple(self.join(x) if x[0] in varying else x[0] for x in columns)
        if op == Arithmetic("sum"):
            op = Arithmetic("sum", tuple(range(1, len(_shape(operands[0])))))
        stack = _stack_like(results[0], len(results))
        self._blocks[-1] += Step(op, operands, (stack,), first.origin), self._split(stack, results)

    def _fold(self, step: Step, body: Block) -> None:
        """Add a loop that carries stacks."""
        sequence, *start = step.inputs
        given, carried = body.parameters[: -len(start)], body.parameters[-len(start) :]
        origins = {slot: self._families[x] for slot, x in zip(carried, start, strict=True)}
        inner = self.enter(body.parameters, origins.get)
        groups = self.classified(body.steps)
        # A row has what the loop takes in, what a turn starts and ends with, and what comes out.
        rows = list(zip(start, carried, body.results, step.outputs, strict=True))
        kept, merged = list[_Slots](), list[tuple[_Slots, ...]]()
        for alike in _grouped(rows, lambda row: (self._families[row[1]], self._families[row[2]])):
            if len(alike) < _MANY:
                kept += alike
            else:
                merged.append(tuple(zip(*alike, strict=True)))
        starts, turns, ends, outputs = ([row[at] for row in kept] for at in range(4))
        for _, members, _, _ in merged:
            turns.append(_stack_like(members[0], len(members)))
            inner.append(self._split(turns[-1], members))
        self.emit(groups)
        ends += [self.join(columns[2]) for columns in merged]
        new = Block((*given, *turns), tuple(live(self._blocks.pop(), ends)), tuple(ends))
        starts += [self.join(columns[0]) for columns in merged]
        stacks = [_stack_like(columns[3][0], len(columns[3])) for columns in merged]
        self._blocks[-1] += [
            Step(Fold(new), (sequence, *starts), (*outputs, *stacks), step.origin),
            *(self._split(x, columns[3]) for x, columns in zip(stacks, merged, strict=True)),
        ]

    def join(self, slots: Sequence[Slot]) -> Slot:
        """The stack of these slots. If it is new, it is made outside as many loops as can be."""
        members = tuple(slots[:1]) * len(slots) if self._is_uniform(slots[0]) else tuple(slots)
        if members not in self.stacks:
            depth = max(self._depths[slot] for slot in members)
            self.stacks[members] = _stack_like(members[0], len(members), at_clients=depth > 0)
            self._blocks[depth].append(Step(Join(), members, (self.stacks[members],), Origin()))
        return self.stacks[members]

    def _split(self, stack: Slot, members: Sequence[Slot]) -> Step:
        self.stacks[tuple(members)] = stack
        return _split(stack, members)


def _split(stack: Slot, members: Sequence[Slot]) -> Step:
    return Step(Split(len(members)), (stack,), tuple(members), Origin())


def _may_be_stack(operand: Slot, step: Step) -> bool:
    """Whether a step would work row by row on a stack of this operand, and cannot fail."""
    (result,) = step.outputs
    dtypes = {_tensor(slot).dtype for slot in (*step.inputs, result)}
    if not isinstance(step.op, Arithmetic) or not all(is_float(x) or x.kind == "b" for x in dtypes):
        return False
    if step.op == Arithmetic("sum"):
        return bool(_shape(operand))
    return step.op.name in ELEMENTWISE and _shape(operand) == _shape(result)


def _sum_of_stacks(one: Aggregate, stack: Slot) -> Aggregate:
    """The sum of one tensor of floats, with a stack in the place of each of its slots."""
    count, stacks = _shape(stack)[0], {one.inputs[0]: stack}

    def slots(old: _Slots) -> _Slots:
        new = (_stack_like(x, count, at_clients=x.at_clients) for x in old)
        return tuple(map(stacks.setdefault, old, new))

    def step(old: Step) -> Step:
        op = old.op
        if isinstance(op, Constant):
            op = Constant(np.broadcast_to(op.value, (count, *op.value.shape)))
        return Step(op, slots(old.inputs), slots(old.outputs), old.origin)

    def block(old: Block) -> Block:
        return Block(slots(old.parameters), tuple(map(step, old.steps)), slots(old.results))

    zero, accumulate, merge = map(block, (one.zero, one.accumulate, one.merge))
    return Aggregate("sum", (stack,), slots(one.outputs), zero, accumulate, merge)


def _stack_like(slot: Slot, count: int, *, at_clients: bool = True) -> Slot:
    return Slot(-1, TensorType(_tensor(slot).dtype, (count, *_shape(slot))), at_clients)


def _is_small(slot: Slot) -> bool:
    tensor = slot.type
    if not isinstance(tensor, TensorType) or tensor.shape is None or tensor.dtype.kind in "OU":
        return False
    size = math.prod(size or 0 for size in tensor.shape)  # An unknown size counts as none.
    return 0 < size <= _SMALL and len(tensor.shape) <= _HIGHEST_RANK


def _tensor(slot: Slot) -> TensorType:
    return tensor_types(slot.type)[0]


def _shape(slot: Slot) -> Any:
    return _tensor(slot).shape


def _grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    """The items that have each key, in the order in which the keys first come."""
    groups: dict[Hashable, list[_Item]] = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
