"""The steps of a plan between PyTorch leaves. A value is a tensor or an array, as it was made."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedcontract.compiler.machine import Body
from fedcontract.compiler.plan import Block, Slot
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.ir.leaves import Leaf
from fedcontract.torch import arithmetic
from fedcontract.torch.fused import updates
from fedcontract.torch.fused.caller import Caller
from fedcontract.torch.fused.routine import RoutineMachine
from fedcontract.torch.leaf import TorchLeaf
from fedcontract.torch.tensors import to_array, to_tensor
from fedcontract.types.parts import Array, Elements

FOR_EACH: dict[str, Callable[..., Sequence[Tensor]]] = {
    "add": torch._foreach_add,
    "subtract": torch._foreach_sub,
    "multiply": torch._foreach_mul,
    "divide": torch._foreach_div,
}


class HostMachine(RoutineMachine):
    """Gives the bits of a stage that is not fused, on a CPU.

    Weights stay tensors from batch to batch, and an optimizer's step takes few calls. That matters
    more with threads, which hand over the interpreter's lock at each call. Other arithmetic is
    NumPy's, on the same memory. Sequences hold arrays.
    """

    reuses_memory = True

    def arithmetic(self, op: Arithmetic, *operands: Any) -> Any:
        return op.evaluate(*map(on_host, operands))

    def for_each(self, op: Arithmetic, count: int, *operands: Any) -> Sequence[Any]:
        lefts, rights = operands[:count], operands[count:]
        if Tensor in map(type, operands) and len(rights) == count:
            return FOR_EACH[op.name](_tensors(lefts), _tensors(rights))
        if Tensor in map(type, lefts) and not isinstance(rights[0], Tensor):
            return FOR_EACH[op.name](_tensors(lefts), float(rights[0]))
        return [self.arithmetic(op, *pair) for pair in zip(lefts, itertools.cycle(rights))]

    def leaf(self, leaf: Leaf, parts: Sequence[Any], seed: Any) -> Sequence[Any]:
        assert isinstance(leaf, TorchLeaf)
        return _settled(leaf.call(_tensors(parts), seed))

    def transform(self, sequence: Elements, body: Body) -> Elements:
        return super().transform(sequence, lambda *parts: list(map(on_host, body(*parts))))

    def unstack(self, tensor: Any) -> Elements:
        return super().unstack(on_host(tensor))


class ReplayingMachine(HostMachine):
    """Gives the same bits, but makes one call for a leaf, or for all of a training step."""

    def __init__(self) -> None:
        super().__init__()
        self._usual = HostMachine()
        self._caller = functools.cache(Caller)
        self._split = functools.cache(updates.split)

    def run(self, block: Block, arguments: Sequence[Any], outer: Mapping[Slot, Any]) -> list[Any]:
        if (parts := self._split(block)) is None:
            return super().run(block, arguments, outer)
        before, step, update, rest = parts
        values = dict(zip(before.results, super().run(before, arguments, outer), strict=True))
        inputs = [values[slot] for slot in step.inputs]
        assert isinstance(step.op, TorchLeaf)
        seed = inputs.pop() if step.op.is_random else None
        free = _tensors([values[slot] for slot in update.free])
        if (results := self._caller(step.op, update)(_tensors(inputs), seed, free)) is None:
            return self._usual.run(rest, (), values)
        values.update(zip(update.results, results, strict=True))
        return [values[slot] for slot in block.results]

    def leaf(self, leaf: Leaf, parts: Sequence[Any], seed: Any) -> Sequence[Any]:
        results = self._caller(leaf)(inputs := _tensors(parts), seed)
        return super().leaf(leaf, inputs, seed) if results is None else _settled(results)


class DeviceMachine(HostMachine):
    """Leaves a leaf's results on its device, with all that is computed from them.

    What no leaf feeds, such as seeds and rates, stays on the host, which can then read it without
    waiting for the device.
    """

    reuses_memory = False

    def constant(self, array: Array) -> Any:
        if array.size > 1 and array.dtype != object and not any(array.strides):
            return to_tensor(array.flat[0]).expand(array.shape)
        return on_device(array)

    def arithmetic(self, op: Arithmetic, *operands: Any) -> Any:
        is_text = any(isinstance(x, np.ndarray) and x.dtype == object for x in operands)
        if is_text or Tensor not in map(type, operands):
            return super().arithmetic(op, *operands)
        return arithmetic.apply(op, *operands)

    def leaf(self, leaf: Leaf, parts: Sequence[Any], seed: Any) -> Sequence[Any]:
        assert isinstance(leaf, TorchLeaf)
        return leaf.call(_tensors(parts), seed)


def on_device(part: Any) -> Any:
    """A tensor in place of an array that has axes and holds numbers."""
    is_moved = isinstance(part, np.ndarray) and part.ndim and part.dtype != object
    return to_tensor(part) if is_moved else part


def on_host(part: Any) -> Any:
    """An array in place of a tensor."""
    return to_array(part) if type(part) is Tensor else part


def _settled(results: Sequence[Tensor]) -> list[Any]:
    return [x.contiguous() if x.ndim else to_array(x) for x in results]


def _tensors(parts: Sequence[Any]) -> list[Tensor]:
    return [x.contiguous() if type(x) is Tensor else to_tensor(x) for x in parts]
