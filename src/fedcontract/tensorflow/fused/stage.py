"""A client stage as one graph, which loops over a chunk of clients and folds as it goes."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fedcontract.compiler.plan import ClientStage, Fold, Slot, Transform
from fedcontract.compiler.profiling import note, section
from fedcontract.compiler.recorder import has_effects
from fedcontract.fusion.driver import ChunkError, Fuser, NotFusableError, Program
from fedcontract.fusion.loop import Chunk, Results
from fedcontract.ir.failures import ComputationError
from fedcontract.tensorflow.data.layouts import Layout, Variants, layout_of
from fedcontract.tensorflow.fused.loop import GraphLoop, Layouts, columns_of, in_memory, trace_chunk
from fedcontract.tensorflow.fused.machine import GraphMachine
from fedcontract.tensorflow.fused.usual import SpecializingMachine, usual_rows
from fedcontract.tensorflow.leaf import TensorFlowLeaf
from fedcontract.tensorflow.specs import BUILDING, spec_of
from fedcontract.types.algebra import SequenceType
from fedcontract.types.parts import BULKY_BYTES, Array, bytes_of

_log = logging.getLogger("fedcontract")


class _Setting(NamedTuple):
    """What a stage's graph depends on."""

    layouts: Layouts
    usual_rows: int | None


class GraphFuser(Fuser):
    """Builds a graph whose signature has no sizes in it, so that any cohort can use it."""

    stacks = True

    def lay_out(self, chunk: Chunk) -> tuple[_Setting, Chunk]:
        chunk = in_memory(chunk)
        layouts = tuple(map(_layout, (*chunk.shared, *chunk.inputs), columns_of(chunk)))
        return _Setting(layouts, usual_rows(chunk)), chunk

    def compile(self, stage: ClientStage, setting: _Setting) -> Program:
        layout, rows = setting
        machine = GraphMachine() if rows is None else SpecializingMachine(rows)
        folds = [step for step in stage.step.all_steps() if isinstance(step.op, Fold)]
        folded = [slot for fold in folds for slot in fold.outputs]
        if any(isinstance(slot.type, SequenceType) for slot in (*stage.step.results, *folded)):
            raise NotFusableError("it keeps, aggregates or carries a sequence")
        if _misplaces_effects(stage):
            raise NotFusableError(
                "it prints, writes or asserts, which a graph would repeat or leave out"
            )
        try:
            with BUILDING, section("build graph"):
                graph = trace_chunk(stage, layout, lambda x: _RaggedLoop(x, machine).run())
        except (ComputationError, TypeError, ValueError) as error:
            raise NotFusableError(f"TensorFlow cannot build it: {error}") from error
        _log.debug("fuse: built a graph for %s", [type(x).__name__ for x in layout if x])
        return functools.partial(_run, graph, layout)


def _run(graph: Callable[[Chunk], Any], layouts: Layouts, chunk: Chunk) -> Results:
    if any(isinstance(layout, Variants) for layout in layouts):
        note("tf.data opens each client's dataset: it may change, or is too large to keep")
    try:
        totals, vectors = graph(chunk)
    except (tf.errors.OpError, TypeError) as error:
        raise ChunkError(str(error)) from error
    return totals, [_split(*vectors[at : at + 3]) for at in range(0, len(vectors), 3)]


def _layout(slot: Slot, values: Sequence[Any]) -> Layout | None:
    is_packed = slot.at_clients or isinstance(slot.type, SequenceType)
    return layout_of(slot.type, values) if is_packed else None


def _misplaces_effects(stage: ClientStage) -> bool:
    """Whether a graph would repeat or skip an effect."""
    # A chunk that fails runs again, and a graph maps a sequence only as far as it is read.
    steps = list(stage.step.all_steps())
    if any(isinstance(step.op, TensorFlowLeaf) and step.op.writes_output for step in steps):
        return True
    folded = {step.inputs[0] for step in steps if isinstance(step.op, Fold)}
    maps = [step for step in steps if isinstance(step.op, Transform)]
    return any(has_effects(step) and folded.isdisjoint(step.outputs) for step in maps)


class _RaggedLoop(GraphLoop):
    """Keeps each output as three vectors: all clients' elements, dimensions and ranks."""

    def scan(self, totals: Sequence[Any]) -> Results:
        count = tf.cast(self.chunk.count, tf.int32)
        blanks = [
            tf.TensorArray(dtype, count, infer_shape=False, element_shape=[None])
            for slot in self.chunk.stage.outputs
            for dtype in (spec_of(slot.type).dtype, tf.int64, tf.int32)
        ]
        totals, arrays = self.scan_into(totals, blanks, _write, _scalar_zeros(self.chunk.stage))
        return totals, [array.concat() for array in arrays]


def _scalar_zeros(stage: ClientStage) -> dict[Slot, tf.Tensor]:
    """A scalar for each large sum to start from, so that no zeros wait while a client trains."""
    return {
        slot: tf.zeros([], spec_of(slot.type).dtype)
        for aggregate in stage.aggregates
        for slot in aggregate.accumulate.parameters
        if aggregate.kind == "sum" and (bytes_of(slot.type) or 0) >= BULKY_BYTES
    }


def _write(arrays: Sequence[Any], index: tf.Tensor, outputs: Sequence[tf.Tensor]) -> list[Any]:
    vectors: list[tf.Tensor] = []
    for output in outputs:
        vectors += tf.reshape(output, [-1]), tf.shape(output, tf.int64), tf.rank(output)[None]
    position = tf.cast(index, tf.int32)
    return [array.write(position, x) for array, x in zip(arrays, vectors, strict=True)]


def _split(elements: Array, dimensions: Array, ranks: Array) -> list[Array]:
    """Each client's tensor, from all their elements, dimensions and ranks laid end to end."""
    shapes = np.split(dimensions, np.cumsum(ranks)[:-1])
    pieces = np.split(elements, np.cumsum([shape.prod() for shape in shapes])[:-1])
    return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]
