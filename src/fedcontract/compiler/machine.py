"""Running a block of a plan: the one loop behind eager runs and fused graphs."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fedcontract.compiler import mapping
from fedcontract.compiler.plan import (
    Block,
    Collect,
    Fold,
    IsMasked,
    Join,
    Noise,
    RecordSum,
    Slot,
    Split,
    Stack,
    Step,
    Transform,
    Unstack,
    Which,
)
from fedcontract.ir import noise, records
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.ir.failures import blaming
from fedcontract.ir.leaves import Leaf
from fedcontract.ir.nodes import Constant
from fedcontract.types.parts import (
    Array,
    Elements,
    Listed,
    member_at_position,
    stacked,
    tensor_types,
)

Body = Callable[..., Sequence[Any]]


class Machine(abc.ABC):
    """Runs blocks on some kind of tensor."""

    def run(self, block: Block, arguments: Sequence[Any], outer: Mapping[Slot, Any]) -> list[Any]:
        """A block's results, given its arguments and the values of the slots around it."""
        values = {slot: outer[slot] for slot in block.free}
        values.update(zip(block.parameters, arguments, strict=True))
        for step, ended in zip(block.steps, block.last_uses, strict=True):
            try:
                outputs = self.run_step(step, [values[slot] for slot in step.inputs], values)
            except Exception:
                with blaming(step.origin):  # Around every step, it would cost as much as the step.
                    raise
            values.update(zip(step.outputs, outputs, strict=True))
            for slot in ended:  # Each may be as large as a model.
                del values[slot]
        return [values[slot] for slot in block.results]

    def run_step(self, step: Step, inputs: list[Any], values: Mapping[Slot, Any]) -> Sequence[Any]:
        """The outputs of one step."""
        match step.op:
            case Constant(array):
                return [self.constant(array)]
            case Arithmetic() as op:
                return [self.arithmetic(op, *inputs)]
            case Leaf() as leaf:
                seed = inputs.pop() if leaf.is_random else None
                return self.leaf(leaf, inputs, seed)
            case Fold(body, widen, narrow):
                start = self.run(widen, inputs[1:], {}) if widen else inputs[1:]
                slots = body.parameters[-len(start) :]
                last = self.fold(slots, inputs[0], start, lambda *x: self.run(body, x, values))
                return self.run(narrow, last, {}) if narrow else last
            case Transform(body):
                outer = {slot: values[slot] for slot in body.free}  # The body may run much later.
                return [self.transform(inputs[0], lambda *args: self.run(body, args, outer))]
            case Unstack():
                return [self.unstack(inputs[0])]
        raise ValueError(f"{type(self).__name__} cannot run {type(step.op).__name__}.")

    @abc.abstractmethod
    def constant(self, array: Array) -> Any:
        """A tensor with a known value."""

    @abc.abstractmethod
    def arithmetic(self, op: Arithmetic, *operands: Any) -> Any:
        """The result of an arithmetic operation."""

    @abc.abstractmethod
    def leaf(self, leaf: Leaf, parts: Sequence[Any], seed: Any) -> Sequence[Any]:
        """The parts of a leaf's result."""

    @abc.abstractmethod
    def fold(
        self, slots: Sequence[Slot], sequence: Any, carried: Sequence[Any], body: Body
    ) -> Sequence[Any]:
        """Loop over a sequence: `body(index, *element, *carried)` gives the next carried values."""

    @abc.abstractmethod
    def transform(self, sequence: Any, body: Body) -> Any:
        """The sequence of `body(index, *element)`."""

    @abc.abstractmethod
    def unstack(self, tensor: Any) -> Any:
        """The sequence of a tensor's rows."""


class EagerMachine(Machine):
    """Runs one step at a time, on NumPy arrays."""

    def run_step(self, step: Step, inputs: list[Any], values: Mapping[Slot, Any]) -> Sequence[Any]:
        match step.op:
            case Arithmetic() as op:  # Nearly every step is one.
                return [self.arithmetic(op, *inputs)]
            case Stack():
                return stacked(inputs[0], [tensor_types(slot.type)[0] for slot in step.outputs])
            case Join():
                return [np.stack(inputs)]
            case Split(count):
                return [inputs[0][row, ...] for row in range(count)]
            case RecordSum(body, mechanism, path) as op:
                sequence, key, min_records, may_fail, *turns = inputs
                one_by_one = records.OneByOne(lambda *record: self.run(body, record, values))
                function = mapping.in_groups(op, values, self.run_step) or one_by_one
                tensors = [tensor_types(slot.type)[0] for slot in step.outputs]
                own_key = records.sum_key(key, path, turns)
                return records.record_sum(
                    sequence,
                    function,
                    tensors,
                    mechanism,
                    own_key,
                    int(min_records),
                    bool(may_fail),
                )
        return super().run_step(step, inputs, values)

    def constant(self, array: Array) -> Array:
        return array

    def arithmetic(self, op: Arithmetic, *operands: Array) -> Array:
        return op.evaluate(*operands)

    def leaf(self, leaf: Leaf, parts: Sequence[Any], seed: Any) -> Sequence[Any]:
        return leaf.checked(leaf.run(parts, seed))

    def fold(
        self, slots: Sequence[Slot], sequence: Elements, carried: Sequence[Any], body: Body
    ) -> Sequence[Any]:
        for index, element in enumerate(sequence):
            carried = body(np.asarray(index, np.int64), *element, *carried)
        return carried

    def transform(self, sequence: Elements, body: Body) -> Elements:
        return Listed(
            [body(np.asarray(index, np.int64), *element) for index, element in enumerate(sequence)]
        )

    def unstack(self, tensor: Array) -> Elements:
        return Listed([[tensor[index, ...]] for index in range(len(tensor))])


class ServerMachine(EagerMachine):
    """An eager machine that also runs the steps which need the cohort or the secret key.

    Only an executor that really masks its secure sums may say `is_masked`.
    """

    def __init__(
        self, client_ids: Sequence[str], noise_key: bytes, *, is_masked: bool = False
    ) -> None:
        self._client_ids = client_ids
        self._noise_key = noise_key
        self._is_masked = is_masked

    def run_step(self, step: Step, inputs: list[Any], values: Mapping[Slot, Any]) -> Sequence[Any]:
        match step.op:
            case Collect():
                return [Listed(self._members(tuple(inputs)))]
            case Which():
                pairs = zip(self._client_ids, self._members(inputs[0]), strict=True)
                return [np.array([client.encode() for client, flag in pairs if flag], object)]
            case Noise(path):
                (tensor,) = tensor_types(step.outputs[0].type)
                return [noise.standard_normal(self._noise_key, path, tensor)]
            case IsMasked():
                return [np.asarray(self._is_masked)]
        return super().run_step(step, inputs, values)

    def _members(self, value: Any) -> list[Any]:
        return [member_at_position(value, position) for position in range(len(self._client_ids))]
