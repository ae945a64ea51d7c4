"""The values that pass between the server and a client, stage by stage."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import attrs

from fedcontract.compiler.disclosure import flow
from fedcontract.compiler.disclosure.clipping import Clipping, clippings_of
from fedcontract.compiler.disclosure.names import names_of, paths, without_indices
from fedcontract.compiler.disclosure.noise import AddedNoise, noise_of
from fedcontract.compiler.disclosure.record_sums import record_sums_of
from fedcontract.compiler.plan import Aggregate, Block, Exchange, Kind, Plan, Slot, Step, Which
from fedcontract.escaping import as_word
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.ir.mechanism import Mechanism
from fedcontract.types.algebra import TensorType
from fedcontract.types.parts import bytes_of

Way = Kind | Literal["broadcast", "flag", "as_is"]


@attrs.frozen
class Crossing:
    """One tensor or sequence on its way. `bytes` is None if the type does not fix its size.

    A value that the server uses in two ways is listed under each. It is sent once, so the later
    entry `is_repeat` and has no bytes. If `record_sums` lists any, the value has the client's data
    only through record sums of those kinds.
    """

    name: str
    how: Way
    type: str
    bytes: int | None
    place: str
    is_repeat: bool = False
    clipping: tuple[Clipping, ...] = ()
    noise: AddedNoise | None = None
    record_sums: tuple[Mechanism, ...] = ()


@attrs.frozen
class Stage:
    """What is sent down to each client in every round, and what then leaves it.

    The `frozen` values go down too, but the round leaves them unchanged, so they are sent once.
    """

    down: tuple[Crossing, ...]
    up: tuple[Crossing, ...]
    frozen: tuple[Crossing, ...] = ()


def stages_of(plan: Plan) -> tuple[Stage, ...]:
    """A description of each of the plan's exchanges."""
    names, clippings, noise = names_of(plan), clippings_of(plan), noise_of(plan)
    record_sums = record_sums_of(plan)
    places, uses = _places_of_server_values(plan), _uses_without_an_aggregate(plan)

    def crossing(slot: Slot, how: Way, place: str, *, is_repeat: bool = False) -> Crossing:
        size = 0 if is_repeat else bytes_of(slot.type)
        safeguards = clippings.get(slot, ()), noise.get(slot), record_sums.get(slot, ())
        return Crossing(names[slot], how, str(slot.type), size, place, is_repeat, *safeguards)

    def up(exchange: Exchange) -> Iterator[Crossing]:
        ways, sent = dict[Slot, set[Way]](), set(exchange.up)
        for aggregate in exchange.stage.aggregates:
            place = _place_of(aggregate, plan)
            if aggregate.kind == "secure_sum":
                yield crossing(aggregate.inputs[0], "secure_sum", place)
                continue
            how: Way = "sum" if _is_quantized_sum(aggregate) else aggregate.kind
            for slot in filter(sent.__contains__, aggregate.reads):
                yield from once(slot, how, place, ways)
        for slot in exchange.as_is:
            for how, place in uses[slot].items():
                yield from once(slot, how, place, ways)

    def once(slot: Slot, how: Way, place: str, ways: dict[Slot, set[Way]]) -> Iterator[Crossing]:
        if how not in (earlier := ways.setdefault(slot, set())):
            yield crossing(slot, how, place, is_repeat=bool(earlier))
            earlier.add(how)

    stages, held = [], set[Slot]()
    for each in plan.exchanges:
        down = (crossing(x, "broadcast", places[x]) for x in each.down if x not in plan.frozen)
        frozen = (crossing(x, "broadcast", places[x], is_repeat=x in held) for x in each.frozen)
        stages.append(Stage(tuple(down), tuple(up(each)), tuple(frozen)))
        held.update(each.frozen)
    return tuple(stages)


def grouped(values: Iterable[Crossing]) -> list[tuple[str, list[Crossing]]]:
    """The values in groups, each with its name. The tensors of a list are one group.

    Values are only grouped if all that is found about them is the same, so that one value cannot
    borrow another's clipping by taking its name.
    """
    groups = collections.defaultdict[object, list[Crossing]](list)
    for x in values:
        findings = x.clipping, x.noise, x.record_sums
        groups[without_indices(x.name), x.how, x.is_repeat, findings].append(x)
    return [
        (without_indices(group[0].name) if group[1:] else group[0].name, group)
        for group in groups.values()
    ]


def place_named(names: Sequence[str]) -> str:
    """The path of calls that leads to a step."""
    return " > ".join(map(as_word, names))


def _places_of_server_values(plan: Plan) -> dict[Slot, str]:
    """Where each value that goes down comes from."""
    down = {slot for exchange in plan.exchanges for slot in exchange.down}
    parameters = zip(plan.parameters, paths(plan.signature.parameter), strict=True)
    places = {slot: "".join(["argument", *path]) for slot, path in parameters} | {plan.seed: "seed"}
    for item in flow.items_of(plan):
        if not down.isdisjoint(item.outputs):
            places |= dict.fromkeys(item.outputs, _place_of(item, plan))
    return places


def _uses_without_an_aggregate(plan: Plan) -> dict[Slot, dict[Way, str]]:
    """The ways in which the server uses each client's own value, and the first place of each."""
    uses = collections.defaultdict[Slot, dict[Way, str]](dict)
    for step in plan.server_steps:
        how: Way = "flag" if isinstance(step.op, Which) else "as_is"
        for slot in step.reads:
            if slot.at_clients and how not in uses[slot]:
                uses[slot][how] = _place_of(step, plan)
    results = zip(plan.results, paths(plan.signature.result), strict=True)
    for position, (slot, path) in enumerate(results):
        if position not in plan.state.result_positions:
            uses[slot].setdefault("as_is", "".join(["result", *path]))
    return uses


def _is_quantized_sum(aggregate: Aggregate) -> bool:
    """Whether it only adds up `low + levels * step`, for integer levels and two scalars.

    That is a plain sum with its terms in fewer bytes. Names prove nothing, so the steps decide.
    """
    match [slot.type for slot in aggregate.inputs], aggregate.outputs:
        case [TensorType(dtype=dtype), TensorType(shape=()), TensorType(shape=())], [_]:
            levels, low, step = aggregate.inputs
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


def _place_of(item: Step | Aggregate, plan: Plan) -> str:
    if isinstance(item, Step):
        return place_named(item.origin.names)
    names = next((step.origin.names for step in reversed(item.accumulate.steps)), (plan.name,))
    if "federated_aggregate" in names:
        names = names[: names.index("federated_aggregate") + 1]
    return place_named(names)
