"""The cards of a diagram, as text: who does what, and what crosses between them."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Sequence

import attrs

from fedcontract.compiler.disclosure.clipping import Clipping
from fedcontract.compiler.disclosure.crossings import Crossing, Way, grouped
from fedcontract.compiler.plan import Loop, Step
from fedcontract.display.text import counted, total_size
from fedcontract.ir.intrinsics import RULES
from fedcontract.ir.nodes import Constant
from fedcontract.types.algebra import (
    CLIENTS,
    FederatedType,
    SequenceType,
    StructType,
    Type,
    contains,
)
from fedcontract.types.parts import bytes_of, part_types

_MAX_ROWS = 6
_MAX_NOTATION = 30
_WAYS = {"secure_sum": "secure sum", "custom": "custom aggregate", "as_is": "as it is"}


@attrs.frozen
class Row:
    """A line of a card, with a note at its right edge."""

    text: str
    note: str = ""
    is_heading: bool = False


Card = tuple[Row, ...]


def crossings(values: Iterable[Crossing], suffix: str = "") -> Card:
    """For each way in which values cross, a heading and those values, the largest first."""
    by_way: dict[Way, list[Crossing]] = collections.defaultdict(list)
    for value in values:
        by_way[value.how].append(value)
    card: Card = ()
    for how, same_way in by_way.items():
        groups = sorted(grouped(same_way), key=lambda group: _largest_first(group[1]))
        shown = groups if len(groups) <= _MAX_ROWS + 2 else groups[: _MAX_ROWS + 1]
        rows = [row for name, group in shown for row in _value(name, group)]
        if hidden := sum(len(group) for _, group in groups[len(shown) :]):
            rows.append(Row(f"and {hidden:,} more"))
        card += _card(_WAYS.get(how, how) + suffix, _size(same_way), rows)
    return card


def _largest_first(values: Sequence[Crossing]) -> tuple[bool, int]:
    """A key that sorts values by falling size, with those of unknown size first."""
    sizes = [value.bytes for value in values]
    return None not in sizes, -sum(filter(None, sizes))


def _size(values: Sequence[Crossing]) -> str:
    is_repeat = all(value.is_repeat for value in values)
    return "sent once" if is_repeat else total_size([value.bytes for value in values])


def _value(name: str, group: Sequence[Crossing]) -> Iterator[Row]:
    """A row for a value, and one for each thing that is done to protect it."""
    first = group[0]
    yield Row(name, f"{len(group):,} tensors" if group[1:] else first.type)
    for mechanism in first.record_sums:
        yield Row("└ record sum", str(mechanism))
    for found in first.clipping:
        limits = ["unless NaN"] * found.skips_nan + [f"then {found.then}"] * found.is_changed_later
        yield Row(f"└ {_clipping(found)}", ", ".join(limits))
    if first.noise:
        claim = first.noise.declared_multiplier
        yield Row(
            "└ server is to add noise", "" if claim is None else f"claims multiplier {claim:g}"
        )


def _clipping(found: Clipping) -> str:
    bound = "bound" if found.high is None else f"{found.high:g}"
    if found.kind == "clamped":
        bound = "range" if None in (found.low, found.high) else f"[{found.low:g}, {bound}]"
    bound = f"server's {bound}" if found.bound_is_sent else bound
    return {
        "scaled": f"clipped to {found.norm} norm ≤ {bound}",
        "zeroed": f"zeroed if {found.norm} norm > {bound}",
        "clamped": f"clipped to {bound}",
    }[found.kind]


def work(steps: Iterable[Step]) -> Card:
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
        1 + (_count(step.op.body.steps) if isinstance(step.op, Loop) else 0)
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
    if not isinstance(step.op, Loop):
        return None
    depth = len(step.origin.names)
    inner = (name for x in step.op.body.steps for name in x.origin.names[depth : depth + 1])
    return next(inner, step.origin.names[-1])


def ends(title: str, whole: Type) -> list[Card]:
    """The card of the server's arguments or results, and then that of the clients'."""
    lanes: dict[bool, list[Row]] = {False: [], True: []}
    for name, value in _placed_values(whole):
        at_clients = isinstance(value, FederatedType) and value.placement is CLIENTS
        member = value.member if isinstance(value, FederatedType) else value
        if part_types(member):
            lanes[at_clients] += _described(name, member)
    return [_card(title, "", _shortened(rows)) for rows in lanes.values()]


def _described(name: str, member: Type) -> list[Row]:
    notation = str(member)
    if len(notation) > _MAX_NOTATION:
        if isinstance(member, SequenceType):
            notation = f"sequence of {counted(len(part_types(member.element)), 'field')}"
        elif isinstance(member, StructType):
            parts = part_types(member)
            notation = f"{counted(len(parts), 'value')}, {total_size([*map(bytes_of, parts)])}"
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


def _shortened(rows: list[Row]) -> list[Row]:
    return rows if len(rows) <= _MAX_ROWS + 2 else [*rows[: _MAX_ROWS + 1], Row("and more")]


def _card(title: str, note: str, rows: Sequence[Row]) -> Card:
    return (Row(title, note, is_heading=True), *rows) if rows else ()
