"""The body of a record sum, run for a group of records at once where its steps allow that.

The way and the size of a group depend on the steps and their types alone. If one record could
change them, it could change how the others' results are rounded, and so reach past its clip.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract.compiler.plan import Block, RecordSum, Slot, Step
from fedcontract.ir import lifting, records
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.ir.failures import ComputationError, blaming
from fedcontract.ir.leaves import Leaf
from fedcontract.ir.shares import Marks, Outer, Shares, dense
from fedcontract.types.algebra import TensorType
from fedcontract.types.dtypes import STRING
from fedcontract.types.parts import Array, bytes_of, is_static, tensor_types

RunStep = Callable[[Step, list[Any], Mapping[Slot, Any]], Sequence[Any]]
# From the inputs for all rows to the results for some. Arithmetic is always asked for all.
_Lifted = Callable[[list[Any], Array], Sequence[Shares]]

# The most records in a group, and the most bytes that one tensor may take for all of them.
_WITH_NOISE = 256, 2**23  # A failure takes several runs to find, so these groups are small too.
_PLAIN = 16384, 2**23
_BYTES_WITH_LEAVES = 2**28  # The leaves themselves say how many records they take.


@attrs.frozen(eq=False)
class _InGroups(records.Function):
    """In a noisy sum, `filler` has a made-up record for each row that no real one takes."""

    body: Block
    outer: Mapping[Slot, Any]
    run_step: RunStep
    lifted: Mapping[Step, _Lifted]
    size: int
    filler: records.Group | None = None

    def __call__(self, group: records.Group) -> Sequence[Shares]:
        if self.filler is not None:
            rows = group.lanes(self.size)
            return self.run(group.placed(rows, self.filler), rows)
        if self.body.leaf_kinds and len(group) < self.size:
            rows = np.arange(len(group))
            return self.run(group[np.resize(rows, self.size)], rows)
        return self.run(group, np.arange(len(group)))

    def run(self, full: records.Group, rows: Array) -> Sequence[Shares]:
        """The shares of some rows of a group."""
        arguments = zip(self.body.parameters, (full.seeds, *full.columns), strict=True)
        values = {**self.outer, **dict(arguments)}
        varying, picked = set(self.body.parameters), set[Slot]()
        for step, ended in zip(self.body.steps, self.body.last_uses, strict=True):
            with blaming(step.origin):
                if (marks := self._marks(step, values, varying)) is not None:
                    outputs: Sequence[Any] = [marks]
                    varying.update(step.outputs)
                elif step in self.lifted:
                    values.update({slot: dense(values[slot]) for slot in step.inputs})
                    inputs, wanted = [values[slot] for slot in step.inputs], np.arange(len(full))
                    if isinstance(step.op, Leaf) and step is self.body.steps[-1]:
                        wanted = rows  # No later step needs the others, so it may skip them.
                        picked.update(step.outputs)
                    outputs = self.lifted[step](inputs, wanted)
                    varying.update(step.outputs)
                else:
                    outputs = self.run_step(step, [values[slot] for slot in step.inputs], values)
            values.update(zip(step.outputs, outputs, strict=True))
            for slot in ended:
                del values[slot]
        in_order = self.filler is None  # A slice copies nothing.
        for slot in set(self.body.results) - picked:
            if slot in varying:
                values[slot] = values[slot][slice(len(rows)) if in_order else rows]
            else:
                values[slot] = np.broadcast_to(values[slot], (len(rows), *values[slot].shape))
        return [values[slot] for slot in self.body.results]

    def _marks(self, step: Step, values: Mapping[Slot, Any], varying: set[Slot]) -> Marks | None:
        """A step's one-hot result. Values decide whether it has one, so a noisy sum never does."""
        if self.filler is not None or not isinstance(step.op, Arithmetic):
            return None
        inputs, result = [values[x] for x in step.inputs], tensor_types(step.outputs[0].type)[0]
        return lifting.marked(step.op, inputs, [x in varying for x in step.inputs], result)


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
    held = varying if op.mechanism.is_noisy else varying - _kept_as_factors(body)
    size, lifted = _group_size(held, *limits), {}
    if size == 1:
        return None
    for step in steps:
        if (way := _lifted(step, tuple(x in varying for x in step.inputs), size)) is None:
            return None
        lifted[step] = way
    outer = {slot: values[slot] for slot in body.free}
    function = _InGroups(body, outer, run_step, lifted, size)
    return _with_filler(function) if op.mechanism.is_noisy else function


def _with_filler(function: _InGroups) -> _InGroups | None:
    """The function with made-up records that fail in no row, if zeros or ones are such.

    A real record would not do. It might fail in another's row, and be left out for that.
    """
    size, tensors = function.size, [tensor_types(x.type)[0] for x in function.body.parameters]
    for number in (0, 1):
        seeds, *columns = (_filled(size, tensor, number) for tensor in tensors)
        filler = records.Group(columns, seeds)
        with contextlib.suppress(ComputationError), np.errstate(all="ignore"):
            function.run(filler, np.arange(1))  # What cannot skip the other rows runs them too.
            return attrs.evolve(function, filler=filler)
    return None


def _filled(count: int, tensor: TensorType, number: int) -> Array:
    shape = [count, *(size or 0 for size in tensor.shape or ())]
    return np.full(shape, b"" if tensor.dtype == STRING else number, tensor.dtype)


def _kept_as_factors(body: Block) -> set[Slot]:
    """The results that are a column times a row, and so are never formed for each record."""
    read = {slot for step in body.steps for slot in step.reads}
    return {
        step.outputs[0]
        for step in body.steps
        if isinstance(step.op, Arithmetic) and step.outputs[0] not in read
        if lifting.is_outer(step.op, [tensor_types(x.type)[0] for x in step.inputs])
    }


def _group_size(slots: set[Slot], most: int, budget: int) -> int:
    """A power of two, so that a kernel's wide instructions leave no records over."""
    sizes = (bytes_of(slot.type) for slot in slots)
    largest = max(budget // 64 if size is None else size for size in sizes)
    return min(most, 1 << max(0, (budget // largest).bit_length() - 1))


def _lifted(step: Step, varying: tuple[bool, ...], size: int) -> _Lifted | None:
    match step.op:
        case Arithmetic() as op if lifting.can_lift(op):
            return lambda inputs, _: [lifting.lifted(op, inputs, varying)]
        case Leaf() as leaf:
            mapped = leaf.for_records(varying[: len(varying) - leaf.is_random], size)
            return mapped and functools.partial(_run_leaf, step, leaf, mapped, size)
    return None


def _run_leaf(
    step: Step,
    leaf: Leaf,
    mapped: Callable[..., Sequence[Shares]],
    size: int,
    inputs: list[Any],
    rows: Array,
) -> Sequence[Shares]:
    seeds = np.broadcast_to(inputs.pop(), size) if leaf.is_random else None
    results = mapped(inputs, seeds, rows)
    for slot, result in zip(step.outputs, results, strict=True):
        if isinstance(result, Outer):
            count, *shape = (*result.left.shape, result.right.shape[1])
        else:
            count, *shape = result.shape
        dtype = result.left.dtype if isinstance(result, Outer) else result.dtype
        if count != len(rows) or not slot.type.is_assignable_from(TensorType(dtype, shape)):
            raise TypeError(f"{leaf.name} did not give a {slot.type} for each of its records.")
    return results
