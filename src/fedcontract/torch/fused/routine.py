"""A block of a plan as a list of calls, so that each batch does not decide again what to call."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import attrs

from fedcontract.compiler.machine import EagerMachine
from fedcontract.compiler.plan import Block, Slot, Step, last_uses
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.ir.failures import blaming
from fedcontract.ir.nodes import Constant
from fedcontract.ir.walk import Origin
from fedcontract.torch.fused import reuse
from fedcontract.torch.fused.groups import grouped, is_scalar


class RoutineMachine(EagerMachine):
    """Turns each block into a routine when it first runs it."""

    reuses_memory: ClassVar[bool] = False
    """Whether values are tensors or arrays on the host, which `reuse` can write over."""

    def __init__(self) -> None:
        self._routines: dict[Block, _Routine] = {}

    def run(self, block: Block, arguments: Sequence[Any], outer: Mapping[Slot, Any]) -> list[Any]:
        if block not in self._routines:
            self._routines[block] = _Routine(block, self)
        return self._routines[block](arguments, outer)

    def function_of(self, step: Step) -> Callable[..., Any]:
        """A step of arithmetic, as a function of its operands."""
        assert isinstance(step.op, Arithmetic)
        return functools.partial(self.arithmetic, step.op)

    @abc.abstractmethod
    def for_each(self, op: Arithmetic, count: int, *operands: Any) -> Sequence[Any]:
        """`op` on the first `count` operands, with as many others or with one scalar."""


class _Call(NamedTuple):
    """`function` takes the values in the registers `reads`, and gives those of `target`."""

    function: Callable[..., Any]
    reads: tuple[int, ...]
    target: int | slice
    origin: Origin


class _Routine:
    """Gives what `Machine.run` gives for a block. It holds each value in a register of a list.

    A value is let go after its last use, so an optimizer's terms do not pile up.
    """

    def __init__(self, block: Block, machine: RoutineMachine) -> None:
        self._free = block.free
        self._register_of = {slot: at for at, slot in enumerate((*block.parameters, *block.free))}
        self._given = len(block.parameters) + len(block.free)
        self._registers: list[Any] = [None] * self._given
        self._calls: list[_Call] = []
        same: dict[Slot, Slot] = {}
        steps = []
        for step in _without_repeats(block.steps, same):
            if isinstance(step.op, Constant):
                self._registers[self._allot([step]).start] = machine.constant(step.op.value)
            else:
                steps.append(step)
        reads = [*(slot for step in steps for slot in step.reads), *block.results]
        reads = [same.get(slot, slot) for slot in reads]
        self._spare = reuse.spare_operands(steps, reads) if machine.reuses_memory else {}
        for group in grouped(steps):
            is_apart = any(step in self._spare for step in group)
            for part in [[step] for step in group] if is_apart else [group]:
                self._add(part, machine, same)
        self._results = [self._register_of[same.get(slot, slot)] for slot in block.results]
        self._last_uses = last_uses([call.reads for call in self._calls], self._results)

    def __call__(self, arguments: Sequence[Any], outer: Mapping[Slot, Any]) -> list[Any]:
        registers = self._registers.copy()
        registers[: self._given] = [*arguments, *map(outer.__getitem__, self._free)]
        fetch = registers.__getitem__
        for call, ended in zip(self._calls, self._last_uses, strict=True):
            function, reads, target, origin = call
            try:
                registers[target] = function(*map(fetch, reads))
            except Exception:
                with blaming(origin):
                    raise
            for register in ended:
                registers[register] = None
        return list(map(fetch, self._results))

    def _allot(self, steps: Sequence[Step]) -> slice:
        """New registers for the outputs of some steps."""
        first, slots = len(self._registers), [slot for step in steps for slot in step.outputs]
        self._register_of.update((slot, at) for at, slot in enumerate(slots, first))
        self._registers += [None] * len(slots)
        return slice(first, len(self._registers))

    def _add(self, group: list[Step], machine: RoutineMachine, same: Mapping[Slot, Slot]) -> None:
        step, registers = group[0], self._allot(group)
        function: Callable[..., Any]
        target: int | slice = registers
        reads: Sequence[Slot] = step.reads
        if not isinstance(step.op, Arithmetic):
            function = functools.partial(_run_step, machine, step)
            if spare := [at for at, x in enumerate(step.outputs) if x in self._spare.values()]:
                function = functools.partial(reuse.call_for_own, function, spare)
        elif step in self._spare:
            position = step.inputs.index(self._spare[step])
            function = functools.partial(reuse.write_over, step.op, position)
            target = registers.start
        elif len(group) == 1:
            function, target = machine.function_of(step), registers.start
        else:
            function = functools.partial(machine.for_each, step.op, len(group))
            sides = sorted(zip(*(x.inputs for x in group), strict=True), key=_are_scalars)
            reads = [*sides[0], *(sides[1][:1] if _are_scalars(sides[1]) else sides[1])]
        places = tuple(self._register_of[same.get(slot, slot)] for slot in reads)
        self._calls.append(_Call(function, places, target, step.origin))


def _without_repeats(steps: Sequence[Step], same: dict[Slot, Slot]) -> Iterator[Step]:
    """The steps but those that give a known value, as Adam's rate does for every weight.

    `same` is filled with the slot to read in place of each that is left out.
    """
    known: dict[object, Step] = {}
    for given in steps:
        step = attrs.evolve(given, inputs=tuple(same.get(slot, slot) for slot in given.inputs))
        if (first := known.setdefault(_meaning(step), step)) is step:
            yield step
        else:
            same[step.outputs[0]] = first.outputs[0]


def _meaning(step: Step) -> object:
    """Something that two steps share only if they give the same value."""
    match step.op:
        case Arithmetic():
            return step.op, step.inputs
        case Constant(array) if not array.shape and array.dtype != object:
            return array.dtype, array.tobytes()
    return step


def _are_scalars(slots: Sequence[Slot]) -> bool:
    return is_scalar(slots[0])


def _run_step(machine: RoutineMachine, step: Step, *values: Any) -> Sequence[Any]:
    count = len(step.inputs)
    around = dict(zip(step.reads[count:], values[count:], strict=True))
    return machine.run_step(step, list(values[:count]), around)
