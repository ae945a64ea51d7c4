"""The values that pass between the server and a client, stage by stage."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

import attrs

from fedcontract.compiler.plan import (
    Aggregate,
    Block,
    ClientState,
    Kind,
    Plan,
    Slot,
    Which,
    distinct,
)
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.types.algebra import FederatedType, FunctionType, StructType, TensorType, Type
from fedcontract.types.mismatch import fields_by_path
from fedcontract.types.parts import bytes_of

Way = Kind | Literal["broadcast", "flag", "as_is"]

_QUANTIZED_PARTS = 3


@attrs.frozen
class Crossing:
    """One tensor or sequence on its way. `bytes` is None if the type does not fix its size."""

    how: Way
    type: str
    bytes: int | None
    place: str


@attrs.frozen
class Stage:
    """What is sent down to each client, and what then leaves it."""

    down: tuple[Crossing, ...]
    up: tuple[Crossing, ...]


def stages_of(plan: Plan, signature: FunctionType, kept: ClientState) -> tuple[Stage, ...]:
    """The plan's stages. A value that leaves with no aggregate belongs to the one that makes it."""
    parameters = _part_names(signature.parameter or StructType([]), "argument")
    places = dict(zip(plan.parameters, parameters, strict=True)) | {plan.seed: "seed"}
    down: list[dict[Slot, str]] = [{} for _ in range(max(1, len(plan.stages)))]
    up: list[dict[tuple[Slot, Way], str]] = [{} for _ in down]
    made_in = {slot: at for at, stage in enumerate(plan.stages) for slot in stage.outputs}

    def leaves(slot: Slot, how: Way, place: str) -> None:
        if slot.at_clients:
            up[made_in.get(slot, 0)].setdefault((slot, how), place)

    server_steps = [step for x in plan.phases if isinstance(x, Block) for step in x.steps]
    places |= {slot: str(step.origin) for step in server_steps for slot in step.outputs}
    for at, stage in enumerate(plan.stages):
        down[at] = {slot: places[slot] for slot in stage.broadcasts}
        for aggregate in stage.aggregates:
            place = _place_of(aggregate) or plan.name
            places |= dict.fromkeys(aggregate.outputs, place)
            how: Way = "sum" if _is_quantized_sum(aggregate) else aggregate.kind
            for slot in _uploaded(aggregate, plan):
                up[at].setdefault((slot, how), place)
    for step in server_steps:
        for slot in step.reads:
            leaves(slot, "flag" if isinstance(step.op, Which) else "as_is", str(step.origin))
    results = zip(plan.results, _part_names(signature.result, "result"), strict=True)
    for position, (slot, name) in enumerate(results):
        if position not in kept.result_positions:
            leaves(slot, "as_is", name)
        elif not slot.at_clients:
            down[-1].setdefault(slot, name)
    if not (plan.stages or down[0] or up[0]):
        return ()
    return tuple(
        Stage(
            tuple(_crossing(slot, "broadcast", place) for slot, place in sent.items()),
            tuple(_crossing(*key, place) for key, place in given.items()),
        )
        for sent, given in zip(down, up, strict=True)
    )


def _uploaded(aggregate: Aggregate, plan: Plan) -> tuple[Slot, ...]:
    """All that the server needs from a client to accumulate. A client's seed comes from its id."""
    read = (slot for slot in aggregate.reads if slot.at_clients and slot is not plan.client_seeds)
    return distinct([*aggregate.inputs, *read])


def _is_quantized_sum(aggregate: Aggregate) -> bool:
    """Whether it only adds up `low + levels * step`, for integer levels and two scalars.

    That is a plain sum with its terms in fewer bytes. Names prove nothing, so the steps decide.
    """
    if len(aggregate.inputs) != _QUANTIZED_PARTS or len(aggregate.outputs) != 1:
        return False
    levels, low, step = aggregate.inputs
    match levels.type, low.type, step.type:
        case TensorType(dtype=dtype), TensorType(shape=()), TensorType(shape=()):
            term = ("add", low, ("multiply", ("cast", levels), step))
            return (
                dtype.kind == "u"
                and _formulas(aggregate.accumulate)
                == [("add", *aggregate.accumulate.parameters, term)]
                and _formulas(aggregate.merge) == [("add", *aggregate.merge.parameters)]
            )
    return False


def _formulas(block: Block) -> list[object] | None:
    """Each result as nested tuples of an operation's name and its operands, if it is arithmetic."""
    made: dict[Slot, object] = {}
    for step in block.steps:
        if not isinstance(step.op, Arithmetic):
            return None
        made[step.outputs[0]] = (step.op.name, *(made.get(slot, slot) for slot in step.inputs))
    return [made.get(slot, slot) for slot in block.results]


def _place_of(aggregate: Aggregate) -> str:
    names = next((step.origin.names for step in reversed(aggregate.accumulate.steps)), ())
    if "federated_aggregate" in names:
        names = names[: names.index("federated_aggregate") + 1]
    return " > ".join(names)


def _crossing(slot: Slot, how: Way, place: str) -> Crossing:
    return Crossing(how, str(slot.type), bytes_of(slot.type), place)


def _part_names(whole: Type, root: str) -> Iterator[str]:
    for path, field in fields_by_path(whole, root):
        yield from _part_names(field.member, path) if isinstance(field, FederatedType) else [path]
