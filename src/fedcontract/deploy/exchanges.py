"""A plan as it runs across machines: the server's blocks, and its exchanges with the clients."""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence

import attrs

from fedcontract.audit.kept import kept_slots
from fedcontract.compiler.plan import (
    Aggregate,
    Block,
    ClientStage,
    Fold,
    Plan,
    Slot,
    Step,
    Transform,
    distinct,
)
from fedcontract.compiler.staging import plan_of
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.ir import nodes
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.ir.leaves import Leaf
from fedcontract.types.algebra import FederatedType, StructType, TensorType, Type
from fedcontract.types.parts import part_types

_NOTHING = Block((), (), ())


@attrs.frozen(eq=False)
class Parameter:
    """A parameter that differs from client to client.

    If it is the client's state, or some of it, `in_state` has the places of its parts there.
    """

    name: str | None
    member: Type
    slots: tuple[Slot, ...]
    in_state: range | None


@attrs.frozen(eq=False)
class Exchange:
    """The server sends `down`, each client runs `work` and answers with `up`.

    The server folds what comes up into the `aggregates`, and holds on to the slots in `as_is`.
    The inputs of the secure sums in `masked` are not in `up`: they leave only under a mask.
    `steps` are the plan's. `work` lacks those that make a secret, which is an input there.
    """

    down: tuple[Slot, ...]
    steps: tuple[Step, ...]
    work: ClientStage
    up: tuple[Slot, ...]
    aggregates: tuple[Aggregate, ...]
    as_is: tuple[Slot, ...]
    masked: tuple[Aggregate, ...]


@attrs.frozen(eq=False, slots=False)
class Itinerary:
    """Both ends work this out from the contract. `state` has the results that stay on a client."""

    plan: Plan
    parameters: tuple[Parameter, ...]
    phases: tuple[Block | Exchange, ...]
    state: tuple[Slot, ...]
    state_positions: range
    state_parameters: tuple[Slot, ...]

    @functools.cached_property
    def exchanges(self) -> tuple[Exchange, ...]:
        """The exchanges alone."""
        return tuple(phase for phase in self.phases if isinstance(phase, Exchange))

    @functools.cached_property
    def server_steps(self) -> tuple[Step, ...]:
        """The steps of the server's blocks."""
        return tuple(step for x in self.phases if isinstance(x, Block) for step in x.steps)

    @functools.cached_property
    def weights(self) -> frozenset[Slot]:
        """The clients' scalars by whose sum the server divides another aggregate, as in a mean."""
        sums, aggregated, weights = dict[Slot, Slot](), set[Slot](), set[Slot]()
        for aggregate in (x for exchange in self.exchanges for x in exchange.aggregates):
            aggregated.update(aggregate.outputs)
            if aggregate.kind == "sum" and _is_real_scalar(aggregate.inputs[0].type):
                sums[aggregate.outputs[0]] = aggregate.inputs[0]
        for step in self.server_steps:
            name = step.op.name if isinstance(step.op, Arithmetic) else None
            # The steps that narrow a wide total belong to its sum.
            terms = [sums[slot] for slot in step.inputs if slot in sums]
            if terms and (name == "cast" or step.origin.names[-1] == "federated_sum"):
                sums[step.outputs[0]] = terms[0]
            if name == "divide" and step.inputs[0] in aggregated and step.inputs[1] in sums:
                weights.add(sums[step.inputs[1]])
            if not aggregated.isdisjoint(step.reads):
                aggregated.update(step.outputs)
        return frozenset(weights)

    @functools.cached_property
    def messages(self) -> tuple[pb.Exchange, ...]:
        """Each exchange as the protocol describes it. Slots are numbered as they first appear."""
        numbers: dict[Slot, int] = {}

        def numbered(slots: Iterable[Slot]) -> list[int]:
            return [numbers.setdefault(slot, len(numbers)) for slot in slots]

        def described(slots: Sequence[Slot]) -> list[pb.Slot]:
            pairs = zip(numbered(slots), slots, strict=True)
            return [pb.Slot(number=number, type=str(slot.type)) for number, slot in pairs]

        messages = []
        for index, exchange in enumerate(self.exchanges):
            own = [pb.Parameter(parts=described(x.slots)) for x in self.parameters if index == 0]
            message = pb.Exchange(
                index=index,
                count=len(self.exchanges),
                parameters=own,
                down=described(exchange.down),
            )
            digest = hashlib.sha256()
            for step in exchange.steps:
                inputs, outputs = numbered(step.reads), numbered(step.outputs)
                digest.update(f"{type(step.op).__name__} {inputs} {outputs}\n".encode())
                if isinstance(step.op, Leaf) and step.op.kind == "python":
                    arguments = inputs[: len(inputs) - step.op.is_random]
                    message.calls.add(name=step.op.name, inputs=arguments, outputs=outputs)
            message.up.extend(described(exchange.up))
            for each in exchange.masked:
                message.masked.add(input=described(each.inputs)[0], bound=numbered(each.bounds)[0])
            message.steps = digest.digest()
            messages.append(message)
        return tuple(messages)


def itinerary_of(body: nodes.Body) -> Itinerary:
    """How a computation is deployed."""
    plan = plan_of(body)
    kept = kept_slots(body, plan)
    returned = (slot for at, slot in enumerate(plan.results) if at not in kept.result_positions)
    read = (slot for phase in plan.phases if isinstance(phase, Block) for slot in phase.free)
    as_is = distinct(slot for slot in (*read, *returned) if slot.at_clients)
    shared_state = distinct(slot for slot in kept.results if not slot.at_clients)

    stages = _with_empty_stages(plan, as_is, kept.results)
    made = {slot for stage in plan.stages for slot in stage.outputs}
    positions = [at for at, phase in enumerate(stages) if isinstance(phase, ClientStage)]
    phases: list[Block | Exchange] = []
    for at, phase in enumerate(stages):
        if isinstance(phase, Block):
            phases.append(phase)
            continue
        is_first, is_last = at == positions[0], at == positions[-1]
        own = [x for x in as_is if x in phase.outputs or (is_first and x not in made)]
        phases.append(_exchange(plan, phase, tuple(own), shared_state if is_last else ()))
    parameters = _parameters(body.type_signature.parameter, plan, kept.parameter_positions)
    return Itinerary(
        plan, tuple(parameters), tuple(phases), kept.results, kept.result_positions, kept.parameters
    )


def _with_empty_stages(
    plan: Plan, as_is: Sequence[Slot], state: Sequence[Slot]
) -> list[Block | ClientStage]:
    """Values may have to move where clients have no steps: at the very start, or at the end."""
    empty = ClientStage((), (), (), (), (), _NOTHING, _NOTHING, _NOTHING)
    phases = list(plan.phases)
    opens_with_a_read = bool(phases) and isinstance(phases[0], Block) and _reads_clients(phases[0])
    if opens_with_a_read or (as_is and not plan.stages):
        phases.insert(0, empty)
    at_the_end = list(itertools.takewhile(lambda x: isinstance(x, Block), reversed(phases)))
    before = phases[: len(phases) - len(at_the_end)]
    late = {slot for block in at_the_end if isinstance(block, Block) for slot in block.results}
    late.update(slot for x in before[-1:] if isinstance(x, ClientStage) for slot in x.totals)
    if state and not (before and late.isdisjoint(state)):
        phases.append(empty)
    return phases


def _reads_clients(block: Block) -> bool:
    return any(slot.at_clients for slot in block.free)


def _exchange(
    plan: Plan, stage: ClientStage, as_is: tuple[Slot, ...], state: Sequence[Slot]
) -> Exchange:
    """A stage split in two: a client runs its steps, and the server accumulates."""
    masked = tuple(x for x in stage.aggregates if x.kind == "secure_sum")
    plain = tuple(x for x in stage.aggregates if x.kind != "secure_sum")
    terms = (slot for aggregate in plain for slot in aggregate.reads)
    hidden = [slot for aggregate in masked for slot in (*aggregate.inputs, *aggregate.bounds)]
    up = distinct([*(x for x in terms if x.at_clients and x is not plan.client_seeds), *as_is])
    made = {slot for step in stage.local for slot in step.outputs}
    outputs = distinct(slot for slot in (*up, *hidden, *stage.outputs) if slot in made)
    step = Block((), stage.local, outputs)
    broadcasts = tuple(slot for slot in step.free if not slot.at_clients)
    step = _without(plan.secrets, step)
    inputs = tuple(slot for slot in step.free if slot.at_clients)
    work = ClientStage(broadcasts, inputs, step.steps, (), outputs, _NOTHING, step, _NOTHING)
    down = distinct([*broadcasts, *(slot for slot in hidden if not slot.at_clients), *state])
    return Exchange(down, stage.local, work, up, plain, as_is, masked)


def _without(slots: frozenset[Slot], block: Block) -> Block:
    """A block that reads these slots from around it, also in its loops, and computes none."""
    steps = [
        attrs.evolve(step, op=attrs.evolve(step.op, body=_without(slots, step.op.body)))
        if isinstance(step.op, Fold | Transform)
        else step
        for step in block.steps
        if slots.isdisjoint(step.outputs)
    ]
    return attrs.evolve(block, steps=tuple(steps))


def _parameters(whole: Type | None, plan: Plan, state: range) -> Iterator[Parameter]:
    start = 0
    for name, value in _placed_values(whole or StructType([]), None):
        stop = start + len(part_types(value))
        if isinstance(value, FederatedType) and not value.all_equal and stop > start:
            in_state = range(start - state.start, stop - state.start) if start in state else None
            yield Parameter(name, value.member, plan.parameters[start:stop], in_state)
        start = stop


def _placed_values(whole: Type, name: str | None) -> Iterator[tuple[str | None, Type]]:
    if isinstance(whole, StructType):
        for field, member in whole.items():
            yield from _placed_values(member, field)
    else:
        yield name, whole


def _is_real_scalar(part: Type) -> bool:
    return isinstance(part, TensorType) and part.shape == () and part.dtype.kind in "iuf"
