"""A plan's steps as ops for XLA, with flags in place of the errors that XLA cannot raise."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from fedcontract.compiler.machine import Body
from fedcontract.compiler.plan import Block, ClientStage, Slot
from fedcontract.fusion.driver import NotFusableError
from fedcontract.fusion.pinning import PinningMachine
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.ir.leaves import Leaf
from fedcontract.tensorflow import arithmetic
from fedcontract.tensorflow.data.streams import Stream
from fedcontract.tensorflow.fused.machine import GraphMachine, shaped_as
from fedcontract.tensorflow.leaf import TensorFlowLeaf
from fedcontract.tensorflow.specs import spec_of
from fedcontract.tensorflow.xla import guards
from fedcontract.tensorflow.xla.padding import fixed
from fedcontract.tensorflow.xla.products import Products


class GuardedMachine(PinningMachine, GraphMachine):
    """A graph machine that gathers the conditions under which XLA computes the usual result.

    Each step adds its conditions to a list, and `verdict` empties that list into one flag. A flag
    cannot be read outside the loop in which it was made, so a fold carries it beside its state.
    """

    def __init__(self, stage: ClientStage, products: Products) -> None:
        self._conditions: list[tf.Tensor] = []
        self._products = products
        # All leaves are remade first, since that decides which matrices the loops hold sideways.
        ops = [step.op for block in (stage.zero, stage.step) for step in block.all_steps()]
        leaves = dict.fromkeys(op for op in ops if isinstance(op, TensorFlowLeaf))
        self._functions = {leaf: guards.guarded(leaf, products.remake) for leaf in leaves}

    def run(self, block: Block, arguments: Sequence[Any], outer: Mapping[Slot, Any]) -> list[Any]:
        captured = {slot: self._products.captured(outer[slot]) for slot in block.free}
        return super().run(block, arguments, captured)

    def verdict(self, *earlier: tf.Tensor) -> tf.Tensor:
        """Whether the `earlier` flags hold, and all conditions gathered since the last verdict."""
        conditions, self._conditions = self._conditions, []
        return guards.all_of([*earlier, *conditions])

    def arithmetic(self, op: Arithmetic, *operands: Any) -> tf.Tensor:
        if op.name == "require":
            condition, value = operands
            self._conditions.append(condition)
            return value
        if op.name == "sum":  # Its check for overflow is a `require`, which must come back here.
            return arithmetic.add_up(op, operands[0], self.arithmetic)
        graph = tf.compat.v1.get_default_graph()
        before = len(graph.get_operations())
        result = super().arithmetic(op, *operands)
        self._conditions += guards.conditions(graph.get_operations()[before:])
        return result

    def pinned(self, scalar: tf.Tensor) -> tf.Tensor:
        # XLA fuses nothing across a sort.
        return xla.sort(tf.stack([scalar, scalar]))[0]

    def leaf(self, leaf: Leaf, parts: Sequence[Any], seed: Any) -> Sequence[Any]:
        assert isinstance(leaf, TensorFlowLeaf)
        if any(isinstance(part, Stream) for part in parts):
            raise NotFusableError(f"{leaf.name} takes a whole dataset")
        *results, is_sound = self._functions[leaf](*parts)
        self._conditions.append(is_sound)
        return list(results)

    def fold(
        self, slots: Sequence[Slot], sequence: Stream, carried: Sequence[Any], body: Body
    ) -> Sequence[Any]:
        def advance(*arguments: Any) -> list[tf.Tensor]:
            *own, was_sound = arguments
            state = shaped_as(body(*own), slots)
            return [*state, self.verdict(was_sound)]

        shapes = [spec_of(fixed(slot.type)).shape for slot in slots]
        start = [*shaped_as(carried, slots), self.verdict()]
        *results, is_sound = self._products.fold(sequence, start, [*shapes, []], advance)
        self._conditions.append(is_sound)
        return results

    def unstack(self, tensor: tf.Tensor) -> Stream:
        raise NotFusableError("it loops over the rows of a tensor")
