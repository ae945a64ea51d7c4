"""The steps of a plan as TensorFlow ops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from fedcontract.compiler.machine import Body, Machine
from fedcontract.compiler.plan import Join, Slot, Split, Step
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.ir.leaves import Leaf
from fedcontract.tensorflow import arithmetic
from fedcontract.tensorflow.data.datasets import direct_reading
from fedcontract.tensorflow.data.streams import Indexed, Iterated, Stream
from fedcontract.tensorflow.leaf import TensorFlowLeaf
from fedcontract.tensorflow.specs import shaped, spec_of, to_tensor
from fedcontract.types.algebra import SequenceType
from fedcontract.types.parts import Array, part_types

# Grappler would turn the three nodes that fill so few elements back into one constant.
_SMALL = 1024


def shapes_of(slots: Sequence[Slot]) -> list[tf.TensorShape]:
    """The shapes that the types of these slots guarantee."""
    return [spec_of(slot.type).shape for slot in slots]


def shaped_as(tensors: Sequence[tf.Tensor], slots: Sequence[Slot]) -> list[tf.Tensor]:
    """The tensors, each known to have the shape of its slot."""
    return [shaped(*pair) for pair in zip(tensors, shapes_of(slots), strict=True)]


class GraphMachine(Machine):
    """Adds a block's steps to the graph that is being built."""

    def run_step(self, step: Step, inputs: list[Any], values: Mapping[Slot, Any]) -> Sequence[Any]:
        match step.op:
            case Join():
                return [tf.raw_ops.Pack(values=inputs)]
            case Split(count):
                return list(tf.raw_ops.Unpack(value=inputs[0], num=count))
        return super().run_step(step, inputs, values)

    def constant(self, array: Array) -> tf.Tensor:
        if array.size > _SMALL and not any(array.strides):
            return tf.fill(array.shape, array.flat[0])
        return to_tensor(array)

    def arithmetic(self, op: Arithmetic, *operands: Any) -> tf.Tensor:
        return arithmetic.apply(op, *operands)

    def leaf(self, leaf: Leaf, parts: Sequence[Any], seed: Any) -> Sequence[Any]:
        assert isinstance(leaf, TensorFlowLeaf)
        tensors = leaf.inline(parts, seed, tuned=True)
        results = zip(tensors, part_types(leaf.type_signature.result), strict=True)
        return [
            Iterated.of(tensor, direct_reading(part)) if isinstance(part, SequenceType) else tensor
            for tensor, part in results
        ]

    def fold(
        self, slots: Sequence[Slot], sequence: Stream, carried: Sequence[Any], body: Body
    ) -> Sequence[Any]:
        def advance(*arguments: Any) -> list[tf.Tensor]:
            return shaped_as(body(*arguments), slots)

        return sequence.fold(shaped_as(carried, slots), shapes_of(slots), advance)

    def transform(self, sequence: Stream, body: Body) -> Stream:
        return sequence.transform(body)

    def unstack(self, tensor: tf.Tensor) -> Stream:
        return Indexed(tf.shape(tensor, tf.int64)[0], lambda index: [tf.gather(tensor, index)])
