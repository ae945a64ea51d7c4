"""What a deployment adds to a plan's exchanges: their messages, and a site's share of the work."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Sequence

import attrs

from fedcontract.compiler.plan import (
    NOTHING,
    Block,
    ClientStage,
    Exchange,
    Loop,
    Plan,
    Slot,
    distinct,
)
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.python.leaf import PythonLeaf
from fedcontract.types.algebra import FederatedType, StructType, TensorType, Type
from fedcontract.types.dtypes import kind_of
from fedcontract.types.parts import part_types


@attrs.frozen(eq=False)
class Parameter:
    """A parameter that differs from client to client.

    If it is all or some of the client's state, `in_state` has its parts' positions in that state.
    """

    name: str | None
    member: Type
    slots: tuple[Slot, ...]
    in_state: range | None


def client_parameters(plan: Plan) -> Iterator[Parameter]:
    """The parameters that a task must bind to a site's data, to its state, or to a sent value."""
    start, state = 0, plan.state.parameter_positions
    for name, value in _placed_values(plan.signature.parameter or StructType([]), None):
        stop = start + len(part_types(value))
        if isinstance(value, FederatedType) and not value.all_equal and stop > start:
            in_state = range(start - state.start, stop - state.start) if start in state else None
            yield Parameter(name, value.member, plan.parameters[start:stop], in_state)
        start = stop


def messages(plan: Plan, parameters: Sequence[Parameter]) -> Iterator[pb.Exchange]:
    """Each exchange as the protocol describes it. Slots are numbered as they first appear.

    A site refuses a task whose message differs from its own, so these bytes must never change.
    """
    numbers: dict[Slot, int] = {}

    def numbered(slots: Iterable[Slot]) -> list[int]:
        return [numbers.setdefault(slot, len(numbers)) for slot in slots]

    def described(slots: Sequence[Slot]) -> list[pb.Slot]:
        pairs = zip(numbered(slots), slots, strict=True)
        return [pb.Slot(number=number, type=str(slot.type)) for number, slot in pairs]

    for exchange in plan.exchanges:
        own = [pb.Parameter(parts=described(x.slots)) for x in parameters if exchange.index == 0]
        message = pb.Exchange(
            index=exchange.index,
            count=len(plan.exchanges),
            parameters=own,
            down=described(exchange.down),
        )
        digest = hashlib.sha256()
        for step in exchange.stage.local:
            inputs, outputs = numbered(step.reads), numbered(step.outputs)
            digest.update(f"{type(step.op).__name__} {inputs} {outputs}\n".encode())
            if isinstance(step.op, PythonLeaf):
                arguments = inputs[: len(inputs) - step.op.is_random]
                message.calls.add(name=step.op.name, inputs=arguments, outputs=outputs)
        message.up.extend(described(exchange.up))
        for each in exchange.masked:
            message.masked.add(input=described(each.inputs)[0], bound=numbered(each.bounds)[0])
        message.steps = digest.digest()
        yield message


def site_stage(plan: Plan, exchange: Exchange) -> ClientStage:
    """The exchange's stage without its aggregates, which the server computes.

    The steps that make a secret are left out too. A site draws each secret, and gives it as input.
    """
    stage = exchange.stage
    hidden = (slot for each in exchange.masked for slot in (*each.inputs, *each.bounds))
    made = {slot for step in stage.local for slot in step.outputs}
    outputs = distinct(slot for slot in (*exchange.up, *hidden, *stage.outputs) if slot in made)
    step = Block((), stage.local, outputs)
    broadcasts = tuple(slot for slot in step.free if not slot.at_clients)
    step = _without(plan.secrets, step)
    inputs = tuple(slot for slot in step.free if slot.at_clients)
    return ClientStage(broadcasts, inputs, step.steps, (), outputs, NOTHING, step, NOTHING)


def weights(plan: Plan) -> frozenset[Slot]:
    """The clients' scalars by whose sum the server divides another aggregate.

    What comes from a record sum is left out: noise can make it negative, and it may be withheld.
    """
    sums, aggregated, found = dict[Slot, Slot](), set[Slot](), set[Slot]()
    for aggregate in (x for exchange in plan.exchanges for x in exchange.aggregates):
        aggregated.update(aggregate.outputs)
        if aggregate.kind == "sum" and _is_real_scalar(aggregate.inputs[0].type):
            sums[aggregate.outputs[0]] = aggregate.inputs[0]
    for step in plan.server_steps:
        name = step.op.name if isinstance(step.op, Arithmetic) else None
        # The steps that narrow a wide total belong to its sum.
        terms = [sums[slot] for slot in step.inputs if slot in sums]
        if terms and (name == "cast" or step.origin.names[-1] == "federated_sum"):
            sums[step.outputs[0]] = terms[0]
        if name == "divide" and step.inputs[0] in aggregated and step.inputs[1] in sums:
            found.add(sums[step.inputs[1]])
        if not aggregated.isdisjoint(step.reads):
            aggregated.update(step.outputs)
    return frozenset(found - _from_record_sums(plan))


def _from_record_sums(plan: Plan) -> set[Slot]:
    """The clients' slots that depend on a record sum, which are those that depend on its key."""
    slots = set() if plan.site is None else {plan.site.key}
    for step in (step for exchange in plan.exchanges for step in exchange.stage.local):
        if not slots.isdisjoint(step.reads):
            slots.update(step.outputs)
    return slots


def _without(slots: frozenset[Slot], block: Block) -> Block:
    """The block without the steps that compute these slots, which become its free slots."""
    steps = [
        attrs.evolve(step, op=attrs.evolve(step.op, body=_without(slots, step.op.body)))
        if isinstance(step.op, Loop)
        else step
        for step in block.steps
        if slots.isdisjoint(step.outputs)
    ]
    return attrs.evolve(block, steps=tuple(steps))


def _placed_values(whole: Type, name: str | None) -> Iterator[tuple[str | None, Type]]:
    if isinstance(whole, StructType):
        for field, member in whole.items():
            yield from _placed_values(member, field)
    else:
        yield name, whole


def _is_real_scalar(part: Type) -> bool:
    return isinstance(part, TensorType) and part.shape == () and kind_of(part.dtype) in "iuf"
