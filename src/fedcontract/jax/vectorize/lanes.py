"""A client stage as one JAX function. Each client has a lane, and `width` lanes run at once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fedcontract.compiler.plan import Aggregate, ClientStage, Slot
from fedcontract.fusion.lanes import is_elementwise, own_steps
from fedcontract.fusion.loop import Chunk, ClientLoop, Results
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.jax import arithmetic
from fedcontract.jax.vectorize.layouts import Layout
from fedcontract.jax.vectorize.machine import JaxMachine, tensors
from fedcontract.types.dtypes import is_float

Values = Mapping[Slot, Any]


def run_lanes(
    stage: ClientStage,
    layouts: Mapping[Slot, Layout],
    width: int,
    words: Any,
    broadcasts: Sequence[Any],
    packed: Sequence[Any],
    count: Any,
) -> Results:
    """The totals of the first `count` lanes, each lane's outputs, and last whether it failed.

    `layouts` has each slot that has a value in every lane. The other slots are the `broadcasts`.
    """
    plain = [slot for slot in stage.broadcasts if slot not in layouts]
    shared = dict(zip(plain, broadcasts, strict=True))
    chunk = Chunk(stage, count, shared, dict(zip(layouts, packed, strict=True)))
    return _LaneLoop(chunk, layouts, words, width).run()


class _LaneLoop(ClientLoop):
    """Takes in `width` lanes in each turn. Each output of a turn has a row for each of them."""

    machine: JaxMachine

    def __init__(
        self, chunk: Chunk, layouts: Mapping[Slot, Layout], words: Any, width: int
    ) -> None:
        super().__init__(chunk, JaxMachine())
        self._layouts, self._words, self._width = layouts, words, width
        self._packed = list(chunk.inputs.values())
        self._lanes = len(jax.tree.leaves(self._packed)[0])

    def values_at(self, index: Any) -> dict[Slot, Any]:
        return self._unpack(_lane(self._packed, index))

    def _unpack(self, lane: Sequence[Any]) -> dict[Slot, Any]:
        pairs = zip(self._layouts.items(), lane, strict=True)
        own = {slot: layout.unpack(packed, self._words) for (slot, layout), packed in pairs}
        return {**self.chunk.shared, **own}

    def scan(self, totals: Sequence[Any]) -> Results:
        width, zero_failed, zeros = self._width, self.machine.failed, tensors(totals)
        turn = self._alone if width == 1 else self._together

        def advance(number: Any, state: Any) -> Any:
            totals, outputs = turn(number * width, state[0])
            pairs = zip(state[1], outputs, strict=True)
            return totals, [
                jax.lax.dynamic_update_slice_in_dim(*x, number * width, 0) for x in pairs
            ]

        if self._lanes == width:
            totals, columns = turn(0, zeros)
        else:
            outputs = jax.eval_shape(turn, 0, zeros)[1][:-1] if self.chunk.stage.outputs else []
            blank = [jnp.zeros((self._lanes, *x.shape[1:]), x.dtype) for x in outputs]
            start = zeros, [*blank, jnp.zeros(self._lanes, bool)]
            totals, columns = jax.lax.fori_loop(0, -(-self.chunk.count // width), advance, start)
        return totals, [*columns[:-1], columns[-1] | zero_failed]

    def _alone(self, index: Any, totals: Sequence[Any]) -> Results:
        self.machine = JaxMachine()
        totals, outputs = map(tensors, self.step(index, totals))
        return totals, [jnp.asarray(x)[None] for x in (*outputs, self.machine.failed)]

    def _together(self, first: Any, totals: Sequence[Any]) -> Results:
        """Map the clients' own steps over the lanes, then take the lanes into each aggregate."""
        stage, shared = self.chunk.stage, self.chunk.shared
        is_active = jnp.arange(self._width) < self.chunk.count - first
        steps = own_steps(stage, shared)

        def in_this_turn(lanes: Any) -> Any:
            return jax.lax.dynamic_slice_in_dim(lanes, first, self._width)

        def run_client(lane: Sequence[Any], is_active: Any) -> Any:
            machine = JaxMachine(is_active)
            results = machine.run(steps, (), self._unpack(lane))
            return machine.failed & is_active, results

        lanes = jax.tree.map(in_this_turn, self._packed)
        failed, results = jax.vmap(run_client)(lanes, is_active)
        values = dict(zip(steps.results, results, strict=True))
        remaining, renewed = iter(totals), list[Any]()
        for aggregate in stage.aggregates:
            so_far = [next(remaining) for _ in aggregate.zero.results]
            add = _reduce if is_elementwise(aggregate, values) else _accumulate
            fails, so_far = add(aggregate, so_far, shared, values, is_active)
            # An aggregate that a failed lane has spoiled says nothing about the other lanes.
            failed, renewed = failed | (fails & ~failed.any()), [*renewed, *so_far]
        return renewed, [*tensors([values[slot] for slot in stage.outputs]), failed]


def _lane(packed: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: x[index], packed)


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
        if aggregate.kind == "sum" and is_float(terms.dtype):  # Many times faster than a sum.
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
