"""A block of a plan as a list of calls, so that each batch does not decide again what to call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from fedcontract.compiler.machine import Machine
from fedcontract.compiler.plan import Block, Slot, Step
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.ir.failures import blaming
from fedcontract.ir.nodes import Constant
from fedcontract.ir.walk import Origin


class _Call(NamedTuple):
    """`function` takes the values in the registers `reads`, and gives those of `target`."""

    function: Callable[..., Any]
    reads: tuple[int, ...]
    target: int | slice
    origin: Origin
    last_used: Sequence[int] = ()


class Routine:
    """Gives what `Machine.run` gives for a block. It holds each value in a register of a list.

    Arithmetic that occurs twice is done once, as Adam's rate is for every weight. A value is let go
    after its last use, so an optimizer's terms take the room of one weight and not of a model.
    """

    def __init__(self, block: Block, machine: Machine) -> None:
        self._free = block.free
        self._register_of = {slot: at for at, slot in enumerate((*block.parameters, *block.free))}
        self._given = len(block.parameters) + len(block.free)
        self._registers: list[Any] = [None] * self._given
        self._known: dict[Hashable, int] = {}
        self._calls: list[_Call] = []
        for step in block.steps:
            self._add(step, machine)
        self._results = [self._register_of[slot] for slot in block.results]
        self._mark_last_uses()

    def __call__(self, arguments: Sequence[Any], outer: Mapping[Slot, Any]) -> list[Any]:
        registers = self._registers.copy()
        registers[: self._given] = [*arguments, *(outer[slot] for slot in self._free)]
        fetch = registers.__getitem__
        for function, reads, target, origin, last_used in self._calls:
            try:
                registers[target] = function(*map(fetch, reads))
            except Exception:
                with blaming(origin):
                    raise
            for register in last_used:
                registers[register] = None
        return list(map(fetch, self._results))

    def _add(self, step: Step, machine: Machine) -> None:
        reads, first = tuple(self._register_of[slot] for slot in step.reads), len(self._registers)
        if (meaning := _meaning(step, reads)) in self._known:
            self._register_of[step.outputs[0]] = self._known[meaning]
            return
        self._known[meaning] = first
        self._register_of.update((slot, at) for at, slot in enumerate(step.outputs, first))
        self._registers += [None] * len(step.outputs)
        match step.op:
            case Constant(array):
                self._registers[first] = machine.constant(array)
            case Arithmetic() as op:
                function = functools.partial(machine.arithmetic, op)
                self._calls.append(_Call(function, reads, first, step.origin))
            case _:
                function = functools.partial(_run_step, machine, step)
                target = slice(first, len(self._registers))
                self._calls.append(_Call(function, reads, target, step.origin))

    def _mark_last_uses(self) -> None:
        needed = set(self._results)
        for at, call in reversed(list(enumerate(self._calls))):
            self._calls[at] = call._replace(last_used=tuple(set(call.reads) - needed))
            needed.update(call.reads)


def _meaning(step: Step, reads: tuple[int, ...]) -> Hashable:
    """Something that two steps share only if they give the same value."""
    match step.op:
        case Arithmetic():
            return step.op, reads
        case Constant(array) if not array.shape and array.dtype != object:
            return array.dtype, array.tobytes()
    return step


def _run_step(machine: Machine, step: Step, *values: Any) -> Sequence[Any]:
    count = len(step.inputs)
    around = dict(zip(step.reads[count:], values[count:], strict=True))
    return machine.run_step(step, list(values[:count]), around)
