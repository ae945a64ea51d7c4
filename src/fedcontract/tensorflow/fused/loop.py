"""The loop over a chunk's clients as a TensorFlow function, for a plain graph and for XLA."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import tensorflow as tf

from fedcontract.compiler.plan import ClientStage, Slot
from fedcontract.compiler.profiling import section
from fedcontract.fusion.loop import Chunk, ClientLoop, Results
from fedcontract.ir.leaves import Leaf
from fedcontract.tensorflow.data.dataset_cache import depends_on_budget, held
from fedcontract.tensorflow.data.layouts import Layout
from fedcontract.tensorflow.data.streams import Body, Indexed, Stream, Tensors
from fedcontract.tensorflow.fused.machine import shaped_as
from fedcontract.tensorflow.fused.running import runner
from fedcontract.tensorflow.fused.threads import are_crowded
from fedcontract.tensorflow.specs import borrowed, concrete, spec_of, to_tensor
from fedcontract.types.parts import Array

# For each broadcast and then each input. A tensor that all clients share is passed as it is.
Layouts = tuple[Layout | None, ...]


class GraphLoop(ClientLoop):
    """A `while_loop` over the clients. A subclass's `scan` says how their outputs are kept."""

    def scan_into(
        self,
        totals: Sequence[Any],
        blanks: Sequence[Any],
        write: Callable[..., list[Any]],
        scalars: Mapping[Slot, tf.Tensor] | None = None,
    ) -> Results:
        """Take in each client, and have `write(columns, index, outputs)` renew the columns.

        They start as `blanks`, which are tensors or tensor arrays. The totals in `scalars` start as
        those instead, and get their shape from the first client's term.
        """
        slots, cut, scalars = self.chunk.stage.step.parameters, len(totals), scalars or {}

        def advance(index: tf.Tensor, *state: Any) -> list[Any]:
            renewed, outputs = self.step(index, state[:cut])
            return [*shaped_as(renewed, slots), *write(state[cut:], index, outputs)]

        start = list(map(scalars.get, slots, shaped_as(totals, slots)))
        shapes = [None if x in scalars else spec_of(x.type).shape for x in slots]
        shapes += [x.shape if tf.is_tensor(x) else None for x in blanks]
        clients = Indexed(self.chunk.count, lambda _: [])
        state = self.fold(clients, [*start, *blanks], shapes, advance)
        return state[:cut], state[cut:]

    def fold(self, clients: Stream, start: Tensors, shapes: Sequence[Any], body: Body) -> Tensors:
        """The loop itself."""
        return clients.fold(start, shapes, body)


def in_memory(chunk: Chunk) -> Chunk:
    """The chunk with its datasets held in arrays, where they can be."""
    shared = {slot: held([value])[0] for slot, value in chunk.shared.items()}
    inputs = {slot: held(column) for slot, column in chunk.inputs.items()}
    return attrs.evolve(chunk, shared=shared, inputs=inputs)


def columns_of(chunk: Chunk) -> list[Sequence[Any]]:
    """The values of each slot, in the order of `Layouts`. A broadcast has one."""
    return [*([value] for value in chunk.shared.values()), *chunk.inputs.values()]


def trace_chunk(
    stage: ClientStage, layouts: Layouts, run: Callable[[Chunk], Results], *, xla: bool = False
) -> Callable[[Chunk], Results]:
    """Trace `run` on a chunk of tensors, and return a function from a chunk to its arrays."""
    by_slot: Mapping[Slot, Layout | None]
    by_slot = dict(zip((*stage.broadcasts, *stage.inputs), layouts, strict=True))

    def traced(count: tf.Tensor, *tensors: Any) -> Results:
        packed = dict(zip(by_slot, map(_Packed, layouts, tensors), strict=True))
        first = tf.constant(0, tf.int64)
        shared = {slot: packed[slot][first] for slot in stage.broadcasts}
        return run(Chunk(stage, count, shared, {slot: packed[slot] for slot in stage.inputs}))

    def run_packed(chunk: Chunk) -> Results:
        columns = columns_of(chunk)
        with section("pack data"):
            pairs = zip(layouts, columns, strict=True)
            packed = [x.pack(column) if x else convert(column[0]) for x, column in pairs]
        # A dataset that is not held needs the pools, and holding it must not change the rounding.
        one_thread = are_crowded(chunk) and not any(map(depends_on_budget, columns))
        with section("run XLA program" if xla else "run graph"):
            arrays = graph(chunk.count, packed, one_thread)
        return arrays[: len(stage.totals)], arrays[len(stage.totals) :]

    convert: Callable[[Array], Any] = to_tensor if _may_write_to_inputs(stage) else borrowed
    if xla:  # It runs in a session, which takes arrays as they are.
        convert = np.asarray
    specs = [x.specs() if x else spec_of(slot.type) for slot, x in by_slot.items()]
    function = concrete(traced, [tf.TensorSpec([], tf.int64), *specs], jit_compile=xla or None)
    graph = runner(function)
    return run_packed


def _may_write_to_inputs(stage: ClientStage) -> bool:
    """Whether a leaf has one of the few ops that overwrite a tensor which others still hold."""
    blocks = stage.zero, stage.step
    leaves = {x.op for block in blocks for x in block.all_steps() if isinstance(x.op, Leaf)}
    return any(name.startswith("Inplace") for leaf in leaves for name in leaf.ops())


@attrs.frozen(eq=False)
class _Packed:
    """All clients' values of one slot, in a graph."""

    layout: Layout | None
    tensors: Any

    def __getitem__(self, index: tf.Tensor) -> tf.Tensor | Stream:
        return self.layout.unpack(self.tensors, index) if self.layout else self.tensors
