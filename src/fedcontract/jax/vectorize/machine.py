"""A plan's steps as JAX ops, for one client."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedcontract.compiler.machine import Body
from fedcontract.compiler.plan import Slot
from fedcontract.fusion.driver import NotFusableError
from fedcontract.fusion.pinning import PinningMachine
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.ir.leaves import Leaf
from fedcontract.jax import arithmetic
from fedcontract.jax.leaf import JaxLeaf
from fedcontract.jax.padded import padding
from fedcontract.jax.padded.padding import Padded
from fedcontract.jax.vectorize.layouts import Stream
from fedcontract.types.parts import Array


class JaxMachine(PinningMachine):
    """Adds steps to the program that is being traced.

    A program cannot raise an error, so `failed` says whether NumPy would have. `is_active` is false
    in a lane that has no client, or whose client has run out of batches before its neighbours.
    """

    def __init__(self, is_active: Any = np.True_) -> None:
        self.failed: Any = np.False_
        self._is_active = is_active

    def constant(self, array: Array) -> Any:
        if array.dtype == object:
            raise NotFusableError("a string")
        if array.size > 1 and not any(array.strides):
            return jnp.full(array.shape, array.flat[0])
        return jnp.asarray(array)

    def arithmetic(self, op: Arithmetic, *operands: Any) -> Any:
        def apply(*arrays: Any) -> tuple[Any, Any]:
            with jax.disable_jit():  # Or JAX keeps a trace of each op for each shape, for ever.
                return arithmetic.evaluate(op, *arrays), arithmetic.fails(op, *arrays)

        if any(isinstance(operand, Padded) for operand in operands):
            (rows,) = jax.export.symbolic_shape("rows")
            arguments = [
                jax.ShapeDtypeStruct((rows, *x.array.shape[1:]), x.array.dtype)
                if isinstance(x, Padded)
                else jax.ShapeDtypeStruct(x.shape, x.dtype)
                for x in operands
            ]
            result, fails = self._evaluate(jax.make_jaxpr(apply)(*arguments), operands)
        else:
            result, fails = apply(*operands)
        self.failed |= fails
        return result

    def pinned(self, scalar: Any) -> Any:
        return jnp.sort(jnp.stack([scalar, scalar]))[0]

    def leaf(self, leaf: Leaf, parts: Sequence[Any], seed: Any) -> Sequence[Any]:
        if not isinstance(leaf, JaxLeaf) or leaf.jaxpr is None:
            raise NotFusableError("a leaf that was not traced in this process")
        return self._evaluate(leaf.jaxpr, parts)

    def fold(
        self, slots: Sequence[Slot], sequence: Stream, carried: Sequence[Any], body: Body
    ) -> Sequence[Any]:
        is_active = self._is_active

        def advance(index: Any, state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
            self.failed, self._is_active = state[0], is_active & (index < length)
            renewed = tensors(body(index, *sequence.at(index), *state[1]))
            return self.failed, renewed

        length, start = jnp.asarray(sequence.length, np.int64), (self.failed, tensors(carried))
        self.failed, results = jax.lax.fori_loop(np.int64(0), length, advance, start)
        self._is_active = is_active
        return list(results)

    def transform(self, sequence: Stream, body: Body) -> Stream:
        return Stream(sequence.length, lambda index: body(index, *sequence.at(index)))

    def unstack(self, tensor: Any) -> Stream:
        array, rows = tensor if isinstance(tensor, Padded) else (tensor, len(tensor))
        return Stream(rows, lambda index: [array[index]])

    def _evaluate(self, jaxpr: Any, arguments: Sequence[Any]) -> list[Any]:
        results, sizes_differ = padding.evaluate(jaxpr, arguments, self._is_active)
        self.failed |= sizes_differ
        return results


def tensors(values: Sequence[Any]) -> list[Any]:
    """Refuse values whose shape may differ between clients or between elements."""
    if any(isinstance(value, Padded | Stream) for value in values):
        raise NotFusableError("a sequence or a ragged tensor that is kept or carried")
    return list(values)
