"""A name for each value of a plan, made of the names that the contract's author chose.

A parameter is named by its path. A value that a function returns is named by its field, or else by
the function, and by the named values that it is computed from. A client's value keeps its name
while it is only scaled, bounded or encoded.
"""

from __future__ import annotations

import bisect
import itertools
import re
from collections.abc import Iterator, Sequence

import attrs

from fedcontract.compiler.disclosure import flow
from fedcontract.compiler.plan import Aggregate, Plan, Slot, Step
from fedcontract.escaping import as_word
from fedcontract.ir.nodes import Constant
from fedcontract.types.algebra import FederatedType, StructType, Type
from fedcontract.types.dtypes import kind_of
from fedcontract.types.parts import parts_of

Path = tuple[str, ...]

_MOST_LEVELS = 8
# A secure sum packs many values into one, so a list of sources is cut only for a hostile file.
_MOST_SOURCES, _MOST_CHARACTERS = 100, 3000
_INDEX = re.compile(r"\[\d+\]")
# After these operations, a value is still what it was, in another unit or form.
_ENCODINGS = {
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "minimum", "maximum"),
    *("cast", "reshape", "round", "floor", "where", "require"),
}


@attrs.frozen
class _Name:
    """`sources` are the named values that this one is, or is computed from.

    A name without `text` belongs to an intermediate value, which is described by its sources.
    """

    text: str
    sources: tuple[str, ...] = ()
    is_parameter: bool = False

    def __str__(self) -> str:
        return self.text or (f"from {_listed(self.sources)}" if self.sources else "unnamed")


def names_of(plan: Plan) -> dict[Slot, str]:
    """The name of each value that crosses in one of the plan's exchanges."""
    fields, functions = _labels(plan)
    private = flow.private_slots(plan)
    names = {plan.seed: _Name("seed of the call"), **dict(_parameters(plan))}
    for item in flow.items_of(plan):
        inherited = _inherited(item, names, private)
        for slot in item.outputs:
            if slot in fields:
                names[slot] = _by_field(fields[slot], inherited)
            elif slot in functions and not _outlasts_a_function(inherited, slot):
                names[slot] = _by_function(functions[slot], inherited)
            else:
                names[slot] = inherited
    bounds = (x for exchange in plan.exchanges for each in exchange.masked for x in each.bounds)
    names |= {slot: _Name("bound of a secure sum") for slot in bounds if not names[slot].sources}

    results = zip(plan.results, map(_field_in, paths(plan.signature.result)), strict=True)
    purposes = flow.traced_back(plan, {slot: field for slot, field in results if field})
    found = {}
    for exchange in plan.exchanges:
        for slot in (*exchange.down, *exchange.up, *(x.inputs[0] for x in exchange.masked)):
            found[slot] = name = str(names.get(slot, _Name("")))
            if name.startswith("from ") and slot.at_clients and slot in purposes:
                found[slot] = f"{name}, for {purposes[slot]}"
            elif name == "constant 1" and slot.at_clients:
                found[slot] = f"{name}, which counts the clients"
    return found


def parameter_names(plan: Plan) -> dict[Slot, str]:
    """The name of each part of the plan's argument."""
    return {slot: str(name) for slot, name in _parameters(plan)}


def paths(whole: Type | None, path: Path = ()) -> Iterator[Path]:
    """The path to each part of a value, as in `(".weights", "[0]")`. A deep one is shortened."""
    if len(path) > _MOST_LEVELS:
        path = (*path[:2], "..", *path[3 - _MOST_LEVELS :])
    if isinstance(whole, FederatedType):
        yield from paths(whole.member, path)
    elif isinstance(whole, StructType):
        for index, (field, member) in enumerate(whole.items()):
            yield from paths(member, (*path, f".{as_word(field)}" if field else f"[{index}]"))
    elif whole is not None:
        yield path


def without_indices(name: str) -> str:
    """The name that all the tensors of a list share."""
    return _INDEX.sub("", name) if "[" in name else name


def _parameters(plan: Plan) -> Iterator[tuple[Slot, _Name]]:
    for slot, path in zip(plan.parameters, paths(plan.signature.parameter), strict=True):
        path = path if path and path[0].startswith(".") else (".argument", *path)
        last_field = max(at for at, level in enumerate(path) if level.startswith("."))
        yield slot, _Name(_field_in(path), (_field_in(path[last_field:]),), is_parameter=True)


def _labels(plan: Plan) -> tuple[dict[Slot, str], dict[Slot, str]]:
    """The first field that holds each slot, and the first function that returns it."""
    fields, functions = dict[Slot, str](), dict[Slot, str]()
    for label in plan.labels:
        for slot, path in zip(parts_of(label.value), paths(label.type), strict=True):
            if label.role == "argument" and slot.at_clients:
                continue
            # A field that is only called `value` says less than the name that its value has.
            field = _field_in(path[1:] if path[:1] == (".value",) else path)
            if field and label.role != "aggregate":
                fields.setdefault(slot, field)
            elif label.role != "argument" and label.function:
                name = as_word(label.function) + "".join(path)
                functions.setdefault(slot, "" if label.function == "lambda" else name)
    for slot, path in zip(plan.results, paths(plan.signature.result), strict=True):
        if slot not in functions and (field := _field_in(path)):
            fields.setdefault(slot, field)
    return fields, functions


def _field_in(path: Path) -> str:
    """A path from its first named field on, or nothing if it has only positions."""
    return "".join(itertools.dropwhile(lambda level: level.startswith("["), path))[1:]


def _inherited(item: Step | Aggregate, names: dict[Slot, _Name], private: set[Slot]) -> _Name:
    """The name that a step's outputs get from its operands."""
    if isinstance(item, Step) and isinstance(item.op, Constant):
        is_number = flow.is_scalar(item.outputs[0]) and kind_of(item.op.value.dtype) in "biuf"
        return _Name(f"constant {item.op.value!s}" if is_number else "constant")
    operation = flow.operation_of(item)
    operands = [x for x in _main_operands(item, operation, names, private) if x in names]
    found = [names[slot] for slot in operands]
    is_a_product = operation in ("multiply", "divide") and len(operands) > 1
    is_same_size = all(flow.size_of(x) == flow.size_of(item.outputs[0]) for x in operands[:1])
    if operation in _ENCODINGS and len(set(found)) == 1 and is_same_size and not is_a_product:
        return found[0]
    sources = tuple(dict.fromkeys(source for name in found for source in name.sources))
    if len(sources) > 1:
        sources = tuple(dict.fromkeys(map(without_indices, sources)))
    # One source more than is shown tells that there are others.
    return _Name("", sources[: _count_shown(sources) + 1], all(name.is_parameter for name in found))


def _main_operands(
    item: Step | Aggregate, operation: str | None, names: dict[Slot, _Name], private: set[Slot]
) -> Sequence[Slot]:
    """The operands that a result is about, as opposed to its conditions, factors and settings."""
    operands = item.reads if isinstance(item, Step) else item.inputs
    if operation in ("where", "require"):
        values = operands[1:]
        operands = values if any(x in names and names[x].sources for x in values) else operands
    for is_main in (
        private.__contains__,
        lambda slot: slot in names and bool(names[slot].sources),
        lambda slot: operation is None or not flow.is_scalar(slot),
        lambda slot: operation != "multiply" or (slot in names and bool(names[slot].text)),
    ):
        operands = tuple(filter(is_main, operands)) or operands
    return operands[1:] if operation == "require" and len(operands) > 1 else operands


def _outlasts_a_function(name: _Name, slot: Slot) -> bool:
    """Whether a function only encoded a value that has a better name than the function's."""
    if not name.text or name.is_parameter:
        return False
    return slot.at_clients or not name.sources


def _by_field(field: str, inherited: _Name) -> _Name:
    if inherited.text == field or inherited.text.endswith(f".{field}"):
        return attrs.evolve(inherited, is_parameter=False)
    sources = [x for x in inherited.sources if without_indices(x) != without_indices(field)]
    tells_more = sources and not inherited.is_parameter
    return _Name(f"{field} (from {_listed(sources)})" if tells_more else field, (field,))


def _by_function(function: str, inherited: _Name) -> _Name:
    if not inherited.sources:
        return _Name(function, (function,)) if function else inherited
    origin = f"from {_listed(inherited.sources)}"
    return _Name(f"{function} ({origin})" if function else origin, inherited.sources)


def _listed(sources: Sequence[str]) -> str:
    count = _count_shown(sources)
    return ", ".join(sources[:count]) + (" and more" if sources[count:] else "")


def _count_shown(sources: Sequence[str]) -> int:
    ends = itertools.accumulate(map(len, sources[:_MOST_SOURCES]))
    return bisect.bisect(list(ends), _MOST_CHARACTERS)
