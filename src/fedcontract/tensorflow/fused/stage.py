"""A client stage as one graph, which loops over a chunk of clients and folds as it goes."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
import tensorflow as tf

from fedcontract.compiler.plan import ClientStage, Fold, Slot, Transform
from fedcontract.compiler.profiling import note, section
from fedcontract.compiler.recorder import has_effects
from fedcontract.ir.failures import ComputationError, LeafError
from fedcontract.tensorflow.data.dataset_cache import held
from fedcontract.tensorflow.fused.layouts import Layout, Variants, layout_of
from fedcontract.tensorflow.fused.machine import GraphMachine, shaped_as, shapes_of
from fedcontract.tensorflow.fused.streams import Stream, loop
from fedcontract.tensorflow.leaf import BUILDING, TensorFlowLeaf
from fedcontract.tensorflow.specs import call, concrete, spec_of, to_numpy, to_tensor
from fedcontract.tensorflow.xla.stage import run_compiled
from fedcontract.types.algebra import SequenceType
from fedcontract.types.parts import Array

Layouts = tuple[Layout | None, ...]

_log = logging.getLogger("fedcontract")
_graphs: weakref.WeakKeyDictionary[ClientStage, dict[Layouts, Any]] = weakref.WeakKeyDictionary()


def run_fused(
    stage: ClientStage,
    count: int,
    broadcasts: Sequence[Any],
    inputs: Sequence[Sequence[Any]],
    usual_count: int,
) -> tuple[list[Array], list[list[Array]]] | None:
    """The partial aggregates of `count` clients, and each one's outputs.

    `usual_count` is the size of the cohort's other chunks, so that the last runs as they do.
    Returns None if the stage cannot be fused or a client fails. Running the clients one by one then
    gives the result, or tells who failed and where.
    """
    with section("pack data"):
        columns = [held(column) for column in (*([value] for value in broadcasts), *inputs)]
    if (results := run_compiled(stage, count, columns, usual_count)) is not None:
        return results
    layouts = tuple(map(_layout, (*stage.broadcasts, *stage.inputs), columns))
    if isinstance(graph := _graph(stage, layouts), str):
        note(f"not fused: {graph}")
        return None
    if any(isinstance(layout, Variants) for layout in layouts):
        note("tf.data opens each client's dataset: it may change, or is too large to keep")
    try:
        with section("pack data"):
            pairs = zip(layouts, columns, strict=True)
            packed = [x.pack(column) if x else to_tensor(column[0]) for x, column in pairs]
        with section("run graph"):
            totals, outputs = call(graph, [tf.constant(count, tf.int64), *packed])
    except (tf.errors.OpError, LeafError, TypeError) as error:
        _log.debug("fuse: a chunk failed, and runs again client by client: %s", error)
        note("a chunk failed, and ran again client by client")
        return None
    return [to_numpy(total) for total in totals], [_split(*map(to_numpy, x)) for x in outputs]


def _layout(slot: Slot, values: Sequence[Any]) -> Layout | None:
    """How a slot's values are packed. A tensor that all clients share is passed as it is."""
    is_packed = slot.at_clients or isinstance(slot.type, SequenceType)
    return layout_of(slot.type, values) if is_packed else None


def _graph(stage: ClientStage, layouts: Layouts) -> Any:
    """The stage's graph, or the reason why it has none."""
    known = _graphs.get(stage, {})
    if layouts not in known:
        with BUILDING:
            known = _graphs.setdefault(stage, {})
            if layouts not in known:
                with section("build graph"):
                    known[layouts] = _build(stage, layouts)
                if isinstance(known[layouts], str):
                    _log.debug("fuse: not this stage, since %s", known[layouts])
    return known[layouts]


def _build(stage: ClientStage, layouts: Layouts) -> Any:
    folds = [step for step in stage.step.all_steps() if isinstance(step.op, Fold)]
    folded = [slot for fold in folds for slot in fold.outputs]
    if any(isinstance(slot.type, SequenceType) for slot in (*stage.step.results, *folded)):
        return "it keeps, aggregates or carries a sequence"
    if _misplaces_effects(stage):
        return "it prints, writes or asserts, which a graph would repeat or leave out"
    slots = (*stage.broadcasts, *stage.inputs)
    specs = [x.specs() if x else spec_of(slot.type) for x, slot in zip(layouts, slots, strict=True)]
    # The graph must not keep its stage alive, or neither would ever leave the cache.
    alive = weakref.proxy(stage)

    def run_chunk(count: tf.Tensor, *packed: Any) -> Any:
        return _run_clients(
            alive, count, dict(zip(slots, map(_Packed, layouts, packed), strict=True))
        )

    try:
        graph = concrete(run_chunk, [tf.TensorSpec([], tf.int64), *specs])
    except (ComputationError, TypeError, ValueError) as error:
        return f"TensorFlow cannot build it: {error}"
    _log.debug("fuse: built a graph for %s", [type(x).__name__ for x in layouts if x])
    return graph


def _misplaces_effects(stage: ClientStage) -> bool:
    """A chunk that fails runs twice, and a graph maps a sequence only as far as it is read."""
    steps = list(stage.step.all_steps())
    if any(isinstance(step.op, TensorFlowLeaf) and step.op.writes_output for step in steps):
        return True
    folded = {step.inputs[0] for step in steps if isinstance(step.op, Fold)}
    maps = [step for step in steps if isinstance(step.op, Transform)]
    return any(has_effects(step) and folded.isdisjoint(step.outputs) for step in maps)


@attrs.frozen(eq=False)
class _Packed:
    """All clients' values of one slot, in a graph."""

    layout: Layout | None
    tensors: Any

    def at(self, index: tf.Tensor) -> tf.Tensor | Stream:
        return self.layout.unpack(self.tensors, index) if self.layout else self.tensors


def _run_clients(stage: ClientStage, count: tf.Tensor, packed: dict[Slot, _Packed]) -> Any:
    """The totals, and for each output all clients' elements, dimensions and ranks."""
    machine, first = GraphMachine(), tf.constant(0, tf.int64)
    shared = {slot: packed[slot].at(first) for slot in stage.broadcasts}
    accumulators = stage.step.parameters
    cut = len(accumulators)

    def run_client(index: tf.Tensor, *state: Any) -> list[Any]:
        own = {slot: packed[slot].at(index) for slot in stage.inputs}
        results = machine.run(stage.step, state[:cut], shared | own)
        vectors = [vector for output in results[cut:] for vector in _as_vectors(output)]
        position = tf.cast(index, tf.int32)
        written = [array.write(position, x) for array, x in zip(state[cut:], vectors, strict=True)]
        return [index + 1, *shaped_as(results[:cut], accumulators), *written]

    zeros = shaped_as(machine.run(stage.zero, (), shared), accumulators)
    arrays = [
        tf.TensorArray(dtype, tf.cast(count, tf.int32), infer_shape=False, element_shape=[None])
        for slot in stage.outputs
        for dtype in (spec_of(slot.type).dtype, tf.int64, tf.int32)
    ]
    shapes: list[Any] = [[], *shapes_of(accumulators), *[None] * len(arrays)]
    _, *state = loop(lambda index, *_: index < count, run_client, [first, *zeros, *arrays], shapes)
    kept = [array.concat() for array in state[cut:]]
    return state[:cut], [kept[start : start + 3] for start in range(0, len(kept), 3)]


def _as_vectors(tensor: tf.Tensor) -> list[tf.Tensor]:
    return [tf.reshape(tensor, [-1]), tf.shape(tensor, tf.int64), tf.rank(tensor)[None]]


def _split(elements: Array, dimensions: Array, ranks: Array) -> list[Array]:
    """Each client's tensor, from all their elements, dimensions and ranks laid end to end."""
    shapes = np.split(dimensions, np.cumsum(ranks)[:-1])
    pieces = np.split(elements, np.cumsum([shape.prod() for shape in shapes])[:-1])
    return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]
