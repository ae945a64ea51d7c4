"""A plan boiled down to what a diagram says: who does what, and what crosses between them."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence

import attrs

from fedcontract.compiler.plan import ClientStage, Collect, Fold, Plan, Slot, Step, Transform, Which
from fedcontract.display.text import counted, size_of
from fedcontract.ir.intrinsics import RULES
from fedcontract.ir.nodes import Constant
from fedcontract.types.algebra import (
    CLIENTS,
    FederatedType,
    FunctionType,
    SequenceType,
    StructType,
    Type,
    contains,
)
from fedcontract.types.parts import bytes_of, part_types

_MAX_ROWS = 6
_MAX_NOTATION = 30
_SENT_UP = {Collect: "collect", Which: "flag"}
_AGGREGATES = {"secure_sum": "secure sum", "custom": "custom aggregate"}


@attrs.frozen
class Row:
    """A line of a card, with a note at its right edge."""

    text: str
    note: str = ""
    is_heading: bool = False


Card = tuple[Row, ...]


@attrs.frozen
class Exchange:
    """What goes down, what each client does, what comes up, and what the server then does."""

    down: Card = ()
    clients: Card = ()
    up: Card = ()
    server: Card = ()


@attrs.frozen
class Ends:
    """The arguments or the results, by lane."""

    server: Card
    clients: Card


@attrs.frozen
class Outline:
    """A computation from left to right. `opening` is the server's work before any exchange."""

    name: str
    takes: Ends
    opening: Card
    exchanges: tuple[Exchange, ...]
    returns: Ends


def outline(plan: Plan, signature: FunctionType) -> Outline:
    """The outline of a plan, with names from the signature of its computation."""
    parameter = signature.parameter or StructType([])
    names = dict(zip(plan.parameters, _part_names(parameter), strict=True)) | {plan.seed: "seed"}
    opening: Card = ()
    exchanges: list[Exchange] = []
    for phase in plan.phases:
        if isinstance(phase, ClientStage):
            names |= {bound: "bound" for each in phase.aggregates for bound in each.bounds}
            down = _crossing("broadcast", phase.broadcasts, names)
            exchanges.append(Exchange(down, _work(phase.local), _aggregates(phase, names)))
            continue
        # A server step that reads the clients' slots takes them as they are, with no aggregate.
        read = [step for step in phase.steps if any(slot.at_clients for slot in step.inputs)]
        work = _work([step for step in phase.steps if step not in read])
        if not read and not exchanges:
            opening = work
            continue
        last = exchanges.pop() if exchanges else Exchange()
        exchanges.append(attrs.evolve(last, up=last.up + _collected(read, names), server=work))

    # A plan leaves a result that is the same at every client in its slot at the server.
    placed = zip(plan.results, _at_clients(signature.result), strict=True)
    if handed_out := [slot for slot, at_clients in placed if at_clients and not slot.at_clients]:
        exchanges.append(Exchange(down=_crossing("broadcast", handed_out, names)))
    takes, returns = _ends("takes", parameter), _ends("returns", signature.result)
    return Outline(plan.name, takes, opening, tuple(exchanges), returns)


def _aggregates(stage: ClientStage, names: Mapping[Slot, str]) -> Card:
    by_kind: dict[str, list[Slot]] = collections.defaultdict(list)
    for aggregate in stage.aggregates:
        by_kind[_AGGREGATES.get(aggregate.kind, aggregate.kind)] += aggregate.inputs
    return tuple(row for kind, slots in by_kind.items() for row in _crossing(kind, slots, names))


def _collected(steps: Iterable[Step], names: Mapping[Slot, str]) -> Card:
    by_kind: dict[str, dict[Slot, None]] = collections.defaultdict(dict)
    for step in steps:
        by_kind[_SENT_UP[type(step.op)]] |= {slot: None for slot in step.inputs if slot.at_clients}
    return tuple(row for kind, slots in by_kind.items() for row in _crossing(kind, [*slots], names))


def _crossing(kind: str, slots: Sequence[Slot], names: Mapping[Slot, str]) -> Card:
    """The values that cross in one way, the largest first. One of unknown size may be any size."""
    counts = collections.Counter((slot.type, names.get(slot, "")) for slot in slots)
    order = sorted(counts, key=lambda key: (bytes_of(key[0]) is not None, -(bytes_of(key[0]) or 0)))
    rows = [Row(_repeated(str(part), counts[part, name]), name) for part, name in order]
    if len(rows) > _MAX_ROWS:
        hidden = sum(counts[key] for key in order[_MAX_ROWS - 1 :])
        rows[_MAX_ROWS - 1 :] = [Row(f"and {hidden:,} more")]
    return _card(kind, size_of(slot.type for slot in slots), rows)


def _repeated(text: str, count: int) -> str:
    return text if count == 1 else f"{count:,} \N{MULTIPLICATION SIGN} {text}"


def _work(steps: Iterable[Step]) -> Card:
    """The functions that the steps come from, each followed by the loops in it."""
    functions: dict[str, list[Step]] = collections.defaultdict(list)
    for step in steps:
        if not isinstance(step.op, Constant):
            functions[_function_name(step.origin.names)].append(step)
    rows = []
    for name, own in functions.items():
        rows.append(Row(name, f"{_count(own):,}"))
        loops = dict.fromkeys(filter(None, map(_loop_name, own)))
        rows += [Row(f"└ loop: {loop}") for loop in loops if loop != name]
    total = sum(map(_count, functions.values()))
    return _card("runs", counted(total, "step"), _shortened(rows))


def _count(steps: Iterable[Step]) -> int:
    return sum(
        1 + (_count(step.op.body.steps) if isinstance(step.op, Fold | Transform) else 0)
        for step in steps
        if not isinstance(step.op, Constant)
    )


def _function_name(path: Sequence[str]) -> str:
    """The function that is mapped, or else the intrinsic, that a step belongs to."""
    for index, name in enumerate(path[1:], 1):
        if name in ("federated_map", "federated_eval") and index + 1 < len(path):
            mapped, *inner = path[index + 1 : index + 3]
            if mapped != "lambda":
                return mapped
            if inner and inner[0] in RULES:
                return inner[0]
            return mapped if index == 1 else f"lambda in {path[index - 1]}"
        if name in RULES:
            return name
    return path[:2][-1]


def _loop_name(step: Step) -> str | None:
    if not isinstance(step.op, Fold | Transform):
        return None
    depth = len(step.origin.names)
    inner = (name for x in step.op.body.steps for name in x.origin.names[depth : depth + 1])
    return next(inner, step.origin.names[-1])


def _ends(title: str, whole: Type) -> Ends:
    lanes: dict[bool, list[Row]] = {False: [], True: []}
    for name, value in _placed_values(whole):
        at_clients = isinstance(value, FederatedType) and value.placement is CLIENTS
        member = value.member if isinstance(value, FederatedType) else value
        if part_types(member):
            lanes[at_clients] += _described(name, member)
    return Ends(*(_card(title, "", _shortened(rows)) for rows in lanes.values()))


def _described(name: str, member: Type) -> list[Row]:
    notation = str(member)
    if len(notation) > _MAX_NOTATION:
        if isinstance(member, SequenceType):
            notation = f"sequence of {counted(len(part_types(member.element)), 'field')}"
        elif isinstance(member, StructType):
            parts = part_types(member)
            notation = f"{counted(len(parts), 'value')}, {size_of(parts)}"
    if not name:
        return [Row(notation)]
    fits = len(name) + len(notation) <= _MAX_NOTATION - 6
    return [Row(name, notation)] if fits else [Row(name), Row("", notation)]


def _placed_values(whole: Type, path: str = "") -> Iterator[tuple[str, Type]]:
    if isinstance(whole, StructType) and contains(whole, FederatedType):
        for index, (name, member) in enumerate(whole.items()):
            step = f"[{index}]" if name is None else f".{name}" if path else name
            yield from _placed_values(member, path + step)
    else:
        yield path, whole


def _at_clients(whole: Type) -> Iterator[bool]:
    for _, value in _placed_values(whole):
        is_there = isinstance(value, FederatedType) and value.placement is CLIENTS
        yield from [is_there] * len(part_types(value))


def _part_names(whole: Type, name: str = "") -> Iterator[str]:
    """For each part, the name of the innermost named field around it."""
    if isinstance(whole, StructType):
        for field, member in whole.items():
            yield from _part_names(member, field or name)
    elif isinstance(whole, FederatedType):
        yield from _part_names(whole.member, name)
    else:
        yield name


def _shortened(rows: list[Row]) -> list[Row]:
    if len(rows) <= _MAX_ROWS + 2:
        return rows
    return [*rows[: _MAX_ROWS + 1], Row("and more")]


def _card(title: str, note: str, rows: Sequence[Row]) -> Card:
    return (Row(title, note, is_heading=True), *rows) if rows else ()
