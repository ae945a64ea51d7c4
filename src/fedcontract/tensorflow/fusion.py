"""A client stage as one TensorFlow graph, which loops over a chunk of clients and folds as it goes."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedcontract.compiler.machine import Body, Machine
from fedcontract.compiler.plan import ClientStage, Fold, Slot, Step
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.ir.failures import ComputationError
from fedcontract.ir.leaves import Leaf
from fedcontract.tensorflow import arithmetic
from fedcontract.tensorflow.datasets import direct_reading
from fedcontract.tensorflow.layouts import Layout, layout_of
from fedcontract.tensorflow.leaf import BUILDING, TensorFlowLeaf
from fedcontract.tensorflow.specs import concrete, spec_of, to_numpy, to_tensor
from fedcontract.tensorflow.streams import Indexed, Iterated, Stream, loop
from fedcontract.types.algebra import SequenceType
from fedcontract.types.parts import Array, part_types

Layouts = tuple[Layout | None, ...]

_log = logging.getLogger("fedcontract")
_graphs: weakref.WeakKeyDictionary[ClientStage, dict[Layouts, Any]] = weakref.WeakKeyDictionary()


def run_fused(
    stage: ClientStage, count: int, broadcasts: Sequence[Any], inputs: Sequence[Sequence[Any]]
) -> tuple[list[Array], list[list[Array]]] | None:
    """The partial aggregates of `count` clients, and each one's outputs.

    Returns None if the stage cannot be fused or a client fails. Running the clients one by one then
    gives the result, or tells who failed and where.
    """
    slots, columns = (*stage.broadcasts, *stage.inputs), [*([x] for x in broadcasts), *inputs]
    layouts = tuple(
        layout_of(slot.type, column)
        if slot.at_clients or isinstance(slot.type, SequenceType)
        else None
        for slot, column in zip(slots, columns, strict=True)
    )
    graph = _graph(stage, layouts)
    if graph is None:
        return None
    try:
        pairs = zip(layouts, columns, strict=True)
        packed = [
            layout.pack(column) if layout else to_tensor(column[0]) for layout, column in pairs
        ]
        totals, outputs = graph(tf.constant(count, tf.int64), *packed)
    except (tf.errors.OpError, TypeError) as error:
        _log.debug("fuse: a chunk failed, and runs again client by client: %s", error)
        return None
    return [to_numpy(total) for total in totals], [_split(*map(to_numpy, x)) for x in outputs]


def _graph(stage: ClientStage, layouts: Layouts) -> Any:
    known = _graphs.get(stage, {})
    if layouts not in known:
        with BUILDING:
            known = _graphs.setdefault(stage, {})
            if layouts not in known:
                known[layouts] = _build(stage, layouts)
    return known[layouts]


def _build(stage: ClientStage, layouts: Layouts) -> Any:
    folded = [
        slot
        for step in stage.step.all_steps()
        if isinstance(step.op, Fold)
        for slot in step.outputs
    ]
    if any(isinstance(slot.type, SequenceType) for slot in (*stage.step.results, *folded)):
        _log.debug("fuse: not a stage that keeps, aggregates or carries a sequence")
        return None
    slots = (*stage.broadcasts, *stage.inputs)
    specs = [x.specs() if x else spec_of(slot.type) for x, slot in zip(layouts, slots, strict=True)]
    # The graph must not keep its stage alive, or neither would ever leave the cache.
    alive = weakref.proxy(stage)
    try:
        graph = concrete(
            lambda count, *packed: _run_clients(
                alive, count, dict(zip(slots, zip(layouts, packed, strict=True), strict=True))
            ),
            [tf.TensorSpec([], tf.int64), *specs],
        )
    except (ComputationError, TypeError, ValueError) as error:
        _log.debug("fuse: TensorFlow cannot build the stage: %s", error)
        return None
    _log.debug("fuse: built a graph for %s", [type(x).__name__ for x in layouts if x])
    return graph


def _run_clients(
    stage: ClientStage, count: tf.Tensor, packed: dict[Slot, tuple[Layout | None, Any]]
) -> Any:
    machine, first = _GraphMachine(), tf.constant(0, tf.int64)

    def unpack(slots: Sequence[Slot], index: tf.Tensor) -> dict[Slot, Any]:
        pairs = {slot: packed[slot] for slot in slots}
        return {
            slot: x.unpack(tensors, index) if x else tensors for slot, (x, tensors) in pairs.items()
        }

    def run_client(index: tf.Tensor, *state: Any) -> list[Any]:
        totals, kept = state[: len(zeros)], state[len(zeros) :]
        results = machine.run(stage.step, totals, shared | unpack(stage.inputs, index))
        outputs = [
            part
            for output in results[len(zeros) :]
            for part in (output, tf.shape(output, tf.int64), tf.rank(output))
        ]
        position = tf.cast(index, tf.int32)
        written = [
            array.write(position, tf.reshape(x, [-1]))
            for array, x in zip(kept, outputs, strict=True)
        ]
        return [index + 1, *_shaped(results[: len(zeros)], stage.step.parameters), *written]

    shared = unpack(stage.broadcasts, first)
    zeros = _shaped(machine.run(stage.zero, (), shared), stage.step.parameters)
    dtypes = [
        dtype for slot in stage.outputs for dtype in (spec_of(slot.type).dtype, tf.int64, tf.int32)
    ]
    arrays = [
        tf.TensorArray(x, tf.cast(count, tf.int32), infer_shape=False, element_shape=[None])
        for x in dtypes
    ]
    shapes = [
        [],
        *(spec_of(slot.type).shape for slot in stage.step.parameters),
        *[None] * len(arrays),
    ]
    _, *state = loop(lambda index, *_: index < count, run_client, [first, *zeros, *arrays], shapes)
    kept = [array.concat() for array in state[len(zeros) :]]
    return state[: len(zeros)], [kept[start : start + 3] for start in range(0, len(kept), 3)]


def _split(elements: Array, dimensions: Array, ranks: Array) -> list[Array]:
    """Each client's tensor, from all their elements, dimensions and ranks laid end to end."""
    shapes = np.split(dimensions, np.cumsum(ranks)[:-1])
    pieces = np.split(elements, np.cumsum([shape.prod() for shape in shapes])[:-1])
    return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def _shaped(tensors: Sequence[tf.Tensor], slots: Sequence[Slot]) -> list[tf.Tensor]:
    """Tell TensorFlow the shapes that the types guarantee, where it has lost track of them."""
    shapes = [spec_of(slot.type).shape for slot in slots]
    return [
        tensor if tensor.shape.is_subtype_of(shape) else tf.ensure_shape(tensor, shape)
        for tensor, shape in zip(tensors, shapes, strict=True)
    ]


class _GraphMachine(Machine):
    """Adds a block's steps to the graph that is being built."""

    def constant(self, array: Array) -> tf.Tensor:
        if array.size > 1 and not any(array.strides):
            return tf.fill(array.shape, array.flat[0])
        return to_tensor(array)

    def arithmetic(self, op: Arithmetic, *operands: Any) -> tf.Tensor:
        return arithmetic.apply(op, *operands)

    def leaf(self, leaf: Leaf, parts: Sequence[Any], seed: Any) -> Sequence[Any]:
        assert isinstance(leaf, TensorFlowLeaf)
        results = zip(leaf.inline(parts, seed), part_types(leaf.type_signature.result), strict=True)
        return [
            Iterated.of(tensor, direct_reading(part)) if isinstance(part, SequenceType) else tensor
            for tensor, part in results
        ]

    def fold(
        self, step: Step, sequence: Stream, carried: Sequence[Any], body: Body
    ) -> Sequence[Any]:
        shapes = [spec_of(slot.type).shape for slot in step.outputs]
        return sequence.fold(
            _shaped(carried, step.outputs), shapes, lambda *args: _shaped(body(*args), step.outputs)
        )

    def transform(self, sequence: Stream, body: Body) -> Stream:
        return sequence.transform(body)

    def unstack(self, tensor: tf.Tensor) -> Stream:
        return Indexed(tf.shape(tensor, tf.int64)[0], lambda index: [tf.gather(tensor, index)])
