"""How values flow through a plan. Each pass takes linear time, since plans come from strangers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import TypeVar

import numpy as np

from fedcontract.compiler.plan import Aggregate, Block, Loop, Plan, Slot, Step
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.ir.leaves import Leaf
from fedcontract.ir.nodes import Constant
from fedcontract.types.algebra import TensorType
from fedcontract.types.dtypes import is_float, kind_of
from fedcontract.types.parts import Array, tensor_types

Tag = TypeVar("Tag")


def items_of(plan: Plan) -> Iterator[Step | Aggregate]:
    """The steps and aggregates in the order in which they run, without the bodies of loops."""
    for phase in plan.phases:
        if isinstance(phase, Block):
            yield from phase.steps
        else:
            yield from phase.local
            # An aggregate that is there only for its effects has no outputs to follow.
            yield from (aggregate for aggregate in phase.aggregates if aggregate.outputs)


def operation_of(item: Step | Aggregate | None) -> str | None:
    """The name of a step's arithmetic, or None for anything else."""
    return item.op.name if isinstance(item, Step) and isinstance(item.op, Arithmetic) else None


def size_of(slot: Slot) -> int | None:
    """The number of a tensor's elements, or None if its type does not fix that."""
    shape = slot.type.shape if isinstance(slot.type, TensorType) else None
    return None if shape is None or None in shape else math.prod(size or 0 for size in shape)


def is_scalar(slot: Slot) -> bool:
    """Whether a slot holds a tensor of rank 0."""
    return isinstance(slot.type, TensorType) and slot.type.shape == ()


def keeps_value(step: Step) -> bool:
    """Whether a step is a cast that changes no more than a float's last bits."""
    if operation_of(step) != "cast":
        return False
    source, target = (tensor_types(x.type)[0].dtype for x in (*step.inputs, *step.outputs))
    return is_float(target) or np.can_cast(source, target)


def known_numbers(plan: Plan) -> dict[Slot, float]:
    """The number in each real constant that has one throughout, and in its casts and negations.

    Other arithmetic is not followed. Frameworks differ from NumPy in rounding, in tiny numbers and
    in casts that overflow, and a contract could turn such a difference into any other number.
    """
    found, by_array = dict[Slot, Array](), dict[int, Array | None]()
    for step in (item for item in items_of(plan) if isinstance(item, Step)):
        if isinstance(step.op, Constant):
            if (key := id(step.op.value)) not in by_array:
                by_array[key] = _only_number(step.op.value)
            if (number := by_array[key]) is not None:
                found[step.outputs[0]] = number
        elif operation_of(step) == "require" and step.inputs[1] in found:
            found[step.outputs[0]] = found[step.inputs[1]]
        elif isinstance(step.op, Arithmetic) and (keeps_value(step) or step.op.name == "negative"):
            if step.inputs[0] in found:
                found[step.outputs[0]] = step.op.evaluate(found[step.inputs[0]])
    return {slot: float(x) for slot, x in found.items() if kind_of(x.dtype) in "biuf"}


def private_slots(plan: Plan) -> set[Slot]:
    """The clients' slots that may depend on a client's own data or state."""
    private = {slot for slot in plan.parameters if slot.at_clients}
    for stage in plan.stages:
        for step in stage.local:
            # A Python leaf can read a site's data without being given any.
            loops_a_leaf = isinstance(step.op, Loop) and step.op.body.leaf_kinds
            if isinstance(step.op, Leaf) or loops_a_leaf or not private.isdisjoint(step.reads):
                private.update(step.outputs)
    return private


def traced_back(plan: Plan, tags: Mapping[Slot, Tag]) -> dict[Slot, Tag]:
    """The tags of some server slots, handed back to the clients' values that they are made from.

    A scalar that only scales a larger tensor gets no tag from it.
    """
    found = dict(tags)
    for item in reversed(list(items_of(plan))):
        tagged = next((slot for slot in item.outputs if slot in found), None)
        if tagged is None or tagged.at_clients:
            continue
        operands = item.inputs if isinstance(item, Aggregate) else item.reads
        for slot in operands:
            if isinstance(item, Aggregate) or is_scalar(tagged) or not is_scalar(slot):
                found.setdefault(slot, found[tagged])
    return found


def _only_number(array: Array) -> Array | None:
    is_real = array.size and kind_of(array.dtype) in "biuf"
    if is_real and (not any(array.strides) or (array == array.flat[0]).all()):
        return np.asarray(array.flat[0])
    return None
