"""Keeping XLA from computing one scalar again for each tensor that it is applied to.

XLA copies cheap ops into every kernel that reads their result. A flag or a norm that has a term
for each of a model's tensors, and is then applied to each, would make the program quadratic.
"""

from __future__ import annotations

import abc
import collections
from collections.abc import Mapping, Sequence
from typing import Any

from fedcontract.compiler.machine import Machine
from fedcontract.compiler.plan import Block, Slot, Step
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.types.algebra import TensorType

# Up to so many steps, or so many readers, the copies cost little.
_FEW = 16
# A chain becomes one kernel, and the time to compile that grows with the square of its length.
_LONGEST = 64


class PinningMachine(Machine):
    """A machine for XLA, which pins each scalar that takes many steps and has many readers.

    It also cuts a long chain of scalars into pieces in that way.
    """

    _to_pin: frozenset[Slot] = frozenset()

    def run(self, block: Block, arguments: Sequence[Any], outer: Mapping[Slot, Any]) -> list[Any]:
        self._to_pin |= _costly_scalars(block)
        return super().run(block, arguments, outer)

    def run_step(self, step: Step, inputs: list[Any], values: Mapping[Slot, Any]) -> Sequence[Any]:
        outputs = super().run_step(step, inputs, values)
        return outputs if self._to_pin.isdisjoint(step.outputs) else [self.pinned(*outputs)]

    @abc.abstractmethod
    def pinned(self, scalar: Any) -> Any:
        """The same scalar, through an op that XLA does not copy.

        A sort of two copies is one. An optimization barrier is not, since it is dropped on a CPU.
        """


def _costly_scalars(block: Block) -> set[Slot]:
    readers = collections.Counter(slot for step in block.steps for slot in step.inputs)
    found, depths = set(), collections.Counter[Slot]()
    for step in block.steps:
        if isinstance(step.op, Arithmetic) and _is_real_scalar(slot := step.outputs[0]):
            depth = 1 + max(depths[operand] for operand in step.inputs)
            if min(depth, readers[slot]) > _FEW:
                found.add(slot)
            else:
                depths[slot] = depth
                if depth % _LONGEST == 0:
                    found.add(slot)
    return found


def _is_real_scalar(slot: Slot) -> bool:
    tensor = slot.type
    return isinstance(tensor, TensorType) and tensor.shape == () and tensor.dtype.kind in "biuf"
