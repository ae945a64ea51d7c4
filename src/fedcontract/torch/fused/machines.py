"""The steps of a plan between PyTorch leaves: in NumPy on a CPU, and on tensors on a GPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fedcontract.compiler.machine import Body, EagerMachine
from fedcontract.compiler.plan import Block, Slot
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.ir.leaves import Leaf
from fedcontract.torch import arithmetic
from fedcontract.torch.fused.routine import Routine
from fedcontract.torch.leaf import TorchLeaf
from fedcontract.torch.tensors import to_array, to_tensor
from fedcontract.types.parts import Array, Elements


class HostMachine(EagerMachine):
    """Runs each block as a `Routine`.

    On a CPU, a tensor and an array share their memory, and NumPy's calls cost less than PyTorch's.
    So the arithmetic stays in NumPy, and has the bits of a stage that is not fused.
    """

    def __init__(self) -> None:
        self._routines: dict[Block, Routine] = {}

    def run(self, block: Block, arguments: Sequence[Any], outer: Mapping[Slot, Any]) -> list[Any]:
        if block not in self._routines:
            self._routines[block] = Routine(block, self)
        return self._routines[block](arguments, outer)


class DeviceMachine(HostMachine):
    """Leaves a leaf's results on its device, with all that is computed from them.

    Sequences hold arrays. So does what no leaf feeds, such as seeds and rates, which the host can
    then read without waiting for the device.
    """

    def constant(self, array: Array) -> Any:
        if array.size > 1 and array.dtype != object and not any(array.strides):
            return to_tensor(array.flat[0]).expand(array.shape)
        return on_device(array)

    def arithmetic(self, op: Arithmetic, *operands: Any) -> Any:
        is_text = any(isinstance(x, np.ndarray) and x.dtype == object for x in operands)
        if is_text or not any(isinstance(x, Tensor) for x in operands):
            return op.evaluate(*map(on_host, operands))
        return arithmetic.apply(op, *operands)

    def leaf(self, leaf: Leaf, parts: Sequence[Any], seed: Any) -> Sequence[Any]:
        assert isinstance(leaf, TorchLeaf)
        return leaf.call(
            [x.contiguous() if isinstance(x, Tensor) else to_tensor(x) for x in parts], seed
        )

    def transform(self, sequence: Elements, body: Body) -> Elements:
        return super().transform(sequence, lambda *parts: list(map(on_host, body(*parts))))

    def unstack(self, tensor: Any) -> Elements:
        return super().unstack(on_host(tensor))


def on_device(part: Any) -> Any:
    """A tensor in place of an array that has axes and holds numbers."""
    is_moved = isinstance(part, np.ndarray) and part.ndim and part.dtype != object
    return to_tensor(part) if is_moved else part


def on_host(part: Any) -> Any:
    """An array in place of a tensor."""
    return to_array(part) if isinstance(part, Tensor) else part
