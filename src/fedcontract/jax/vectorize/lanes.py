"""A client stage as one JAX function. Each client has a lane, and `width` lanes run at once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import jax
import jax.numpy as jnp

from fedcontract.compiler.plan import Aggregate, Block, ClientStage, Slot, distinct
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.jax import arithmetic
from fedcontract.jax.vectorize.layouts import Layout
from fedcontract.jax.vectorize.machine import JaxMachine, tensors

Values = Mapping[Slot, Any]


@attrs.frozen(eq=False)
class Lanes:
    """`layouts` has each slot that has a value in every lane. Other broadcasts are `shared`."""

    stage: ClientStage
    layouts: Mapping[Slot, Layout]
    width: int

    @property
    def shared(self) -> list[Slot]:
        """The broadcasts that are passed as they are."""
        return [slot for slot in self.stage.broadcasts if slot not in self.layouts]

    def run(self, words: Any, broadcasts: Sequence[Any], packed: Sequence[Any], count: Any) -> Any:
        """Whether any of the first `count` lanes failed, their totals, and each lane's outputs."""
        shared, width = dict(zip(self.shared, broadcasts, strict=True)), self.width
        lanes = len(jax.tree.leaves(packed)[0])
        machine = JaxMachine()
        zeros = tensors(machine.run(self.stage.zero, (), shared))

        def run_group(number: Any, totals: Sequence[Any]) -> Any:
            own = jax.tree.map(
                lambda x: jax.lax.dynamic_slice_in_dim(x, number * width, width), packed
            )
            if width == 1:
                return self._alone(words, shared, own, totals)
            return self._together(words, shared, own, totals, count - number * width)

        if lanes == width:
            failed, totals, outputs = run_group(0, zeros)
            return machine.failed | failed, totals, outputs

        def advance(number: Any, state: Any) -> Any:
            failed, totals, outputs = run_group(number, state[1])
            pairs = zip(state[2], outputs, strict=True)
            kept = [jax.lax.dynamic_update_slice_in_dim(*x, number * width, 0) for x in pairs]
            return state[0] | failed, totals, kept

        outputs = jax.eval_shape(run_group, 0, zeros)[2] if self.stage.outputs else []
        blank = [jnp.zeros((lanes, *output.shape[1:]), output.dtype) for output in outputs]
        return jax.lax.fori_loop(0, -(-count // width), advance, (machine.failed, zeros, blank))

    def _values(self, words: Any, shared: Values, lane: Sequence[Any]) -> Values:
        pairs = zip(self.layouts.items(), lane, strict=True)
        return {**shared, **{slot: layout.unpack(own, words) for (slot, layout), own in pairs}}

    def _alone(self, words: Any, shared: Values, own: Any, totals: Sequence[Any]) -> Any:
        machine, values = JaxMachine(), self._values(words, shared, _lane(own, 0))
        results = tensors(machine.run(self.stage.step, totals, values))
        return machine.failed, results[: len(totals)], [x[None] for x in results[len(totals) :]]

    def _together(
        self, words: Any, shared: Values, own: Any, totals: Sequence[Any], count: Any
    ) -> Any:
        stage, is_active = self.stage, jnp.arange(self.width) < count
        read = [slot for each in stage.aggregates for slot in each.accumulate.free]
        needed = distinct(slot for slot in (*read, *stage.outputs) if slot not in shared)

        def run_client(lane: Any, is_active: Any) -> Any:
            machine, block = JaxMachine(is_active), Block((), stage.local, needed)
            results = machine.run(block, (), self._values(words, shared, lane))
            return machine.failed & is_active, results

        failures, results = jax.vmap(run_client)(own, is_active)
        values, failed = dict(zip(needed, results, strict=True)), failures.any()
        remaining, renewed = iter(totals), list[Any]()
        for aggregate in stage.aggregates:
            so_far = [next(remaining) for _ in aggregate.zero.results]
            add = _reduce if _is_elementwise(aggregate, values) else _accumulate
            fails, so_far = add(aggregate, so_far, shared, values, is_active)
            failed, renewed = failed | fails, [*renewed, *so_far]
        return failed, renewed, tensors([values[slot] for slot in stage.outputs])


def _lane(packed: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: x[index], packed)


def _is_elementwise(aggregate: Aggregate, values: Values) -> bool:
    return aggregate.kind in ("sum", "min", "max") and aggregate.inputs[0] in values


def _reduce(
    aggregate: Aggregate, so_far: list[Any], shared: Values, values: Values, is_active: Any
) -> tuple[Any, list[Any]]:
    """Take in all lanes at once."""
    machine, (slot,) = JaxMachine(), aggregate.inputs
    zeros = machine.run(aggregate.zero, (), {})

    def alone(term: Any) -> list[Any]:
        return JaxMachine().run(aggregate.accumulate, zeros, {slot: term})

    def total(terms: Any, zero: Any) -> Any:
        terms = jnp.where(is_active.reshape(-1, *[1] * zero.ndim), terms, zero)
        if aggregate.kind == "sum" and terms.dtype.kind == "f":  # Many times faster than a sum.
            return jnp.tensordot(is_active.astype(terms.dtype), terms, 1, precision="highest")
        return arithmetic.evaluate(Arithmetic(aggregate.kind, (0,)), terms)

    totals = map(total, jax.vmap(alone)(*tensors([values[slot]])), zeros)
    return False, machine.run(aggregate.merge, [*so_far, *totals], shared)


def _accumulate(
    aggregate: Aggregate, so_far: list[Any], shared: Values, values: Values, is_active: Any
) -> tuple[Any, list[Any]]:
    """Take in one lane after another."""

    def advance(index: Any, state: Any) -> Any:
        own = {
            slot: _lane(values[slot], index) for slot in aggregate.accumulate.free if slot in values
        }
        machine = JaxMachine()
        renewed = tensors(machine.run(aggregate.accumulate, state[1], {**shared, **own}))
        return state[0] | machine.failed, renewed

    result: tuple[Any, list[Any]] = jax.lax.fori_loop(0, is_active.sum(), advance, (False, so_far))
    return result
