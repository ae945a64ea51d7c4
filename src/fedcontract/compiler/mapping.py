"""The body of a record sum, run for a group of records at once where its steps allow that.

The way and the size of a group depend on the steps and their types alone. If one record could
change them, it could change how the others' results are rounded, and so reach past its clip.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract.compiler.plan import Block, RecordSum, Slot, Step
from fedcontract.ir import lifting, records
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.ir.failures import blaming
from fedcontract.ir.leaves import Leaf
from fedcontract.ir.shares import Outer, Shares, dense
from fedcontract.types.algebra import TensorType
from fedcontract.types.parts import bytes_of, is_static

RunStep = Callable[[Step, list[Any], Mapping[Slot, Any]], Sequence[Any]]
_Lifted = Callable[[list[Any]], Sequence[Shares]]

# The most records in a group, and the most bytes that one tensor may take for all of them.
_WITH_NOISE = 256, 2**23  # A failure takes several runs to find, so these groups are small too.
_PLAIN = 4096, 2**23
_BYTES_WITH_LEAVES = 2**28  # The leaves themselves say how many records they take.


@attrs.frozen(eq=False)
class _InGroups(records.Function):
    body: Block
    outer: Mapping[Slot, Any]
    run_step: RunStep
    lifted: Mapping[Step, _Lifted]
    size: int
    is_noisy: bool

    def __call__(self, group: records.Group) -> Sequence[Shares]:
        rows = group.lanes(self.size) if self.is_noisy else slice(len(group))
        full = group
        if self.is_noisy or (self.body.leaf_kinds and len(group) < self.size):
            sources = np.zeros(self.size, np.intp)  # The first record fills the empty rows.
            sources[rows] = np.arange(len(group))
            full = group[sources]
        arguments = zip(self.body.parameters, (full.seeds, *full.columns), strict=True)
        values = {**self.outer, **dict(arguments)}
        varying = set(self.body.parameters)
        for step, ended in zip(self.body.steps, self.body.last_uses, strict=True):
            with blaming(step.origin):
                if step in self.lifted:
                    values.update({slot: dense(values[slot]) for slot in step.inputs})
                    outputs = self.lifted[step]([values[slot] for slot in step.inputs])
                    varying.update(step.outputs)
                else:
                    outputs = self.run_step(step, [values[slot] for slot in step.inputs], values)
            values.update(zip(step.outputs, outputs, strict=True))
            for slot in ended:
                del values[slot]
        return [
            values[slot][rows]
            if slot in varying
            else np.broadcast_to(values[slot], (len(group), *values[slot].shape))
            for slot in self.body.results
        ]


def in_groups(
    op: RecordSum, values: Mapping[Slot, Any], run_step: RunStep
) -> records.Function | None:
    """The body as a function of groups, or None if it must take its records one by one."""
    body, varying = op.body, set(op.body.parameters)
    if not all(isinstance(x.type, TensorType) and is_static(x.type) for x in body.parameters):
        return None
    if "python" in body.leaf_kinds:  # It is called exactly once for each record.
        return None
    steps = []
    for step in body.steps:
        if not varying.isdisjoint(step.reads):
            varying.update(step.outputs)
            steps.append(step)
    limits = _WITH_NOISE if op.mechanism.is_noisy else _PLAIN
    if leaves := [step.op for step in steps if isinstance(step.op, Leaf)]:
        limits = min(leaf.records_at_once for leaf in leaves), _BYTES_WITH_LEAVES
    size, lifted = _group_size(varying, *limits), {}
    if size == 1:
        return None
    for step in steps:
        if (way := _lifted(step, tuple(x in varying for x in step.inputs), size)) is None:
            return None
        lifted[step] = way
    outer = {slot: values[slot] for slot in body.free}
    return _InGroups(body, outer, run_step, lifted, size, op.mechanism.is_noisy)


def _group_size(slots: set[Slot], most: int, budget: int) -> int:
    """A power of two, so that a kernel's wide instructions leave no records over."""
    sizes = (bytes_of(slot.type) for slot in slots)
    largest = max(budget // 64 if size is None else size for size in sizes)
    return min(most, 1 << max(0, (budget // largest).bit_length() - 1))


def _lifted(step: Step, varying: tuple[bool, ...], size: int) -> _Lifted | None:
    match step.op:
        case Arithmetic() as op if lifting.can_lift(op):
            return lambda inputs: [lifting.lifted(op, inputs, varying)]
        case Leaf() as leaf:
            mapped = leaf.for_records(varying[: len(varying) - leaf.is_random], size)
            return mapped and functools.partial(_run_leaf, step, leaf, mapped, size)
    return None


def _run_leaf(
    step: Step, leaf: Leaf, mapped: Callable[..., Sequence[Shares]], size: int, inputs: list[Any]
) -> Sequence[Shares]:
    seeds = np.broadcast_to(inputs.pop(), size) if leaf.is_random else None
    results = mapped(inputs, seeds)
    for slot, result in zip(step.outputs, results, strict=True):
        if isinstance(result, Outer):
            count, *shape = (*result.left.shape, result.right.shape[1])
        else:
            count, *shape = result.shape
        dtype = result.left.dtype if isinstance(result, Outer) else result.dtype
        if count != size or not slot.type.is_assignable_from(TensorType(dtype, shape)):
            raise TypeError(f"{leaf.name} did not give a {slot.type} for each of {size} records.")
    return results
