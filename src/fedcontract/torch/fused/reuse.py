"""Writing a large result over an operand that nothing else reads.

A step of SGD then ends in its gradient's memory, and needs no third copy of the weights.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fedcontract.compiler.plan import Slot, Step
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.ir.leaves import Leaf
from fedcontract.torch.fused.exact import is_basic
from fedcontract.torch.tensors import to_array
from fedcontract.types.parts import bytes_of

_LEAST_BYTES = 2**20


def spare_operands(steps: Sequence[Step], reads: Iterable[Slot]) -> dict[Step, Slot]:
    """For some of the steps, an operand to write over. `reads` has a slot once for each use."""
    uses = collections.Counter(reads)
    makers = (step for step in steps if isinstance(step.op, Leaf) or _can_write(step))
    made = {slot for step in makers for slot in step.outputs}
    return {
        step: slot
        for step in filter(_can_write, steps)
        for slot in step.inputs
        if slot in made and uses[slot] == 1 and slot.type == step.outputs[0].type
    }


@np.errstate(all="ignore")
def write_over(op: Arithmetic, position: int, *operands: Any) -> Any:
    """What `op.evaluate` gives, in the memory of one of the operands."""
    left, right = (to_array(x) if type(x) is Tensor else x for x in operands)
    return getattr(np, op.name)(left, right, out=(left, right)[position])


def call_for_own(leaf: Callable[..., Any], positions: Collection[int], *inputs: Any) -> list[Any]:
    """A leaf's results. Those at the positions are copied if they may share their memory."""
    results = list(leaf(*inputs))
    tensors = [x for x in (*inputs, *results) if type(x) is Tensor]
    holders = collections.Counter(x.untyped_storage().data_ptr() for x in tensors)
    for at in positions:
        storage = results[at].untyped_storage()
        # Memory that is not resizable is an array's, such as a broadcast's or a constant's.
        if holders[storage.data_ptr()] > 1 or not storage.resizable():
            results[at] = results[at].clone()
    return results


def _can_write(step: Step) -> bool:
    return is_basic(step) and (bytes_of(step.outputs[0].type) or 0) >= _LEAST_BYTES
