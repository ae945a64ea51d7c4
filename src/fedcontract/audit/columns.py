"""Which columns of a client's data a plan reads. If in doubt, a column counts as read."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Protocol

from fedcontract.compiler.plan import (
    Block,
    Fold,
    Loop,
    Plan,
    RecordSum,
    Slot,
    Stack,
    Step,
    Transform,
)
from fedcontract.ir.leaves import Leaf
from fedcontract.types.algebra import SequenceType, StructType, Type
from fedcontract.types.parts import part_types, parts_by_path


class AnySchema(Protocol):
    """What the audit needs of `fc.Schema`, which is in a higher layer."""

    def columns_for(self, element: Type) -> Sequence[str]:
        """All the columns that a site opens for a sequence of these elements."""


class SchemaMisfit(ValueError):
    """A contract takes data that its schema does not give."""


def columns_read(plan: Plan, schema: AnySchema | None = None) -> tuple[str, ...]:
    """The names of the columns that are read from the clients' data, leaving out their state.

    Under a schema, a column counts even if no step uses it, since a site may refuse its values.
    """
    blocks = [phase if isinstance(phase, Block) else phase.step for phase in plan.phases]
    steps = [step for block in blocks for step in block.all_steps()]
    used = {
        *plan.results,
        *(slot for stage in plan.stages for each in stage.aggregates for slot in each.reads),
        *(slot for step in steps for slot in _used_whole(step)),
    }
    opened = {
        (step.inputs[0], position)
        for step in steps
        for position, column in enumerate(_opened_as(step))
        if column in used
    }
    data = {slot for slot in plan.parameters if slot.at_clients}.difference(plan.state.parameters)
    parameter = plan.signature.parameter or StructType([])
    names: list[str] = []
    for slot, columns in zip(plan.parameters, _columns(parameter, "data"), strict=True):
        if slot not in data:
            continue
        if schema is not None and isinstance(slot.type, SequenceType):
            try:
                names += schema.columns_for(slot.type.element)
            except ValueError as error:
                raise SchemaMisfit(str(error)) from None
        else:
            names += (x for at, x in enumerate(columns) if slot in used or (slot, at) in opened)
    return tuple(dict.fromkeys(names))


def is_read(path: Sequence[str], columns: Collection[str] | None) -> bool:
    """Whether the part of a record at this path is among the `columns_read`. None stands for all.

    A column's name starts with its sequence's, if one parameter holds several.
    """
    name = ".".join(path)
    return columns is None or not path or any(x == name or x.endswith(f".{name}") for x in columns)


def _used_whole(step: Step) -> Sequence[Slot]:
    match step.op:
        case Fold(body) | Transform(body) | RecordSum(body):
            return (*step.inputs[1:], *body.results)
        case Stack():
            return ()
        case Leaf() as leaf:
            unread = leaf.unread_parts()
            return [slot for at, slot in enumerate(step.inputs) if at not in unread]
    return step.inputs


def _opened_as(step: Step) -> Sequence[Slot]:
    """For a step that takes a sequence apart, the slot that each of its columns goes to."""
    if isinstance(step.op, Loop):
        (element,) = step.inputs[0].type.children()
        return step.op.body.parameters[1 : 1 + len(part_types(element))]
    return step.outputs if isinstance(step.op, Stack) else ()


def _columns(whole: Type, name: str) -> Iterator[list[str]]:
    """The names of the columns in each part. A value with no fields has its parameter's name."""
    if isinstance(whole, StructType):
        for field, member in whole.items():
            yield from _columns(member, field or name)
        return
    for path, part in parts_by_path(whole):
        row = part.element if isinstance(part, SequenceType) else part
        yield [".".join(each) or name for each, _ in parts_by_path(row, path)]
