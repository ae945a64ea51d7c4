"""A client stage compiled by XLA, where its ops are so small that starting them costs the most.

The choice follows from the stage and the chunk alone, and never from a clock or an earlier chunk,
so a run can be repeated.
"""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from fedcontract.compiler.machine import Body
from fedcontract.compiler.plan import ClientStage
from fedcontract.compiler.profiling import section
from fedcontract.fusion.driver import ChunkError, Fuser, NotFusableError, Program
from fedcontract.fusion.loop import Chunk, Results
from fedcontract.ir.failures import ComputationError
from fedcontract.tensorflow.data.streams import Stream, Tensors
from fedcontract.tensorflow.fused.loop import GraphLoop, Layouts, in_memory, trace_chunk
from fedcontract.tensorflow.fused.machine import shaped_as
from fedcontract.tensorflow.specs import BUILDING, spec_of
from fedcontract.tensorflow.xla import trial
from fedcontract.tensorflow.xla.machine import GuardedMachine
from fedcontract.tensorflow.xla.padding import PaddedRows, fixed, padded_layout, room, shape_of
from fedcontract.tensorflow.xla.products import Products
from fedcontract.types.parts import Rows

# Compiling takes a second or two, which chunks of so many clients, or batches, soon win back.
_ENOUGH_CLIENTS, _ENOUGH_BATCHES = 8, 256
# What XLA saves on a batch is worth about so many rows of padding, and so many products more.
_FREE_ROWS, _FREE_PRODUCTS = 8, 2**20
_LEAST_LANES = 32

_log = logging.getLogger("fedcontract")


class XlaFuser(Fuser):
    """Compiles a stage for padded layouts of a fixed size, and tries the program out first."""

    refusal = "not compiled by XLA:"
    false_alarm = "a chunk met a NaN or a failed check, and ran again without XLA"

    def lay_out(self, chunk: Chunk) -> tuple[Layouts, Chunk]:
        chunk = in_memory(chunk)
        sequences = [x for column in chunk.inputs.values() for x in column if isinstance(x, Rows)]
        batches = sum(len(rows.bounds) for rows in sequences)
        if chunk.usual_count < _ENOUGH_CLIENTS and batches < _ENOUGH_BATCHES:
            raise NotFusableError("too few clients to pay for compiling")
        if tf.config.get_visible_devices("GPU"):
            raise NotFusableError("it runs on a GPU")
        lanes = room(chunk.usual_count, _LEAST_LANES)
        layouts = [padded_layout(slot.type, column, lanes) for slot, column in chunk.inputs.items()]

        widest = max((x for x in layouts if isinstance(x, PaddedRows)), key=lambda x: x.width)
        examples = sum(rows.examples for rows in sequences)
        tensors = [*(fixed(slot.type) for slot in chunk.shared), *widest.rows]
        products = sum(math.prod(shape_of(tensor)) for tensor in tensors)
        if (widest.width - examples / max(batches, 1) - _FREE_ROWS) * products > _FREE_PRODUCTS:
            raise NotFusableError("padding its batches would cost more than XLA saves")
        return (*[None] * len(chunk.shared), *layouts), chunk

    def compile(self, stage: ClientStage, layout: Layouts) -> Program:
        lanes = next(x.lanes for x in layout if isinstance(x, PaddedRows))
        try:
            with BUILDING, section("compile and try"):
                graph = trace_chunk(stage, layout, lambda x: _FlaggedLoop(x, lanes).run(), xla=True)
                program = functools.partial(_run, graph)
                if not trial.passes(stage, layout, program):
                    raise NotFusableError("a trial on made-up clients gave other results")
        except (ComputationError, tf.errors.OpError, TypeError, ValueError) as error:
            if isinstance(error.__cause__, NotFusableError):
                raise error.__cause__ from None
            problem = str(error).strip().splitlines()[0]
            raise NotFusableError(f"a trial on made-up clients failed: {problem:.200}") from error
        _log.debug("fuse: built an XLA program for %s", [type(x).__name__ for x in layout if x])
        return program


def _run(graph: Program, chunk: Chunk) -> Results:
    totals, columns = graph(chunk)
    *outputs, is_sound = (column[: chunk.count] for column in columns)
    if not is_sound.all():
        raise ChunkError("a NaN or a failed check", np.flatnonzero(~is_sound).tolist())
    rows = [[output[at, ...] for at in range(chunk.count)] for output in outputs]
    return totals, rows


class _FlaggedLoop(GraphLoop):
    """Keeps a row of each output for each lane, and last whether the lane's conditions held."""

    machine: GuardedMachine

    def __init__(self, chunk: Chunk, lanes: int) -> None:
        self._lanes, self._products = lanes, Products()
        super().__init__(chunk, GuardedMachine(chunk.stage, self._products))

    def scan(self, totals: Sequence[Any]) -> Results:
        for slot in self.chunk.stage.step.parameters:
            fixed(slot.type)
        zero_is_sound = self.machine.verdict()
        specs = [spec_of(fixed(slot.type)) for slot in self.chunk.stage.outputs]
        specs.append(tf.TensorSpec([], tf.bool))
        blanks = [tf.zeros([self._lanes, *spec.shape], spec.dtype) for spec in specs]
        totals, (*outputs, is_sound) = self.scan_into(totals, blanks, self._write)
        return totals, [*outputs, is_sound & zero_is_sound]

    def fold(self, clients: Stream, start: Tensors, shapes: Sequence[Any], body: Body) -> Tensors:
        return self._products.fold(clients, start, shapes, body)

    def _write(self, columns: Sequence[Any], index: tf.Tensor, outputs: Sequence[Any]) -> list[Any]:
        rows = [*shaped_as(outputs, self.chunk.stage.outputs), self.machine.verdict()]
        return [
            xla.dynamic_update_slice(column, row[None], tf.stack([index, *[0] * row.shape.rank]))
            for column, row in zip(columns, rows, strict=True)
        ]
