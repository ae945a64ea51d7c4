"""A client stage compiled by XLA, where its ops are so small that starting them costs the most.

The choice follows from the stage and the chunk alone, and never from a clock or an earlier chunk,
so a run can be repeated.
"""

from __future__ import annotations

import logging
import math
import weakref
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from fedcontract.compiler.machine import Body
from fedcontract.compiler.plan import ClientStage, Slot
from fedcontract.compiler.profiling import note, section
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.ir.failures import ComputationError
from fedcontract.ir.leaves import Leaf
from fedcontract.tensorflow import arithmetic
from fedcontract.tensorflow.fused.layouts import Layout
from fedcontract.tensorflow.fused.machine import GraphMachine, shaped_as
from fedcontract.tensorflow.fused.streams import Stream, loop
from fedcontract.tensorflow.leaf import BUILDING, TensorFlowLeaf
from fedcontract.tensorflow.specs import call, concrete, spec_of, to_numpy, to_tensor
from fedcontract.tensorflow.xla import guards, trial
from fedcontract.tensorflow.xla.guards import NotCompilableError
from fedcontract.tensorflow.xla.padding import PaddedRows, fixed, padded_layout, room, shape_of
from fedcontract.tensorflow.xla.trial import Results
from fedcontract.types.algebra import SequenceType
from fedcontract.types.parts import Rows

# Compiling takes a second or two, which chunks of so many clients, or batches, soon win back.
_ENOUGH_CLIENTS, _ENOUGH_BATCHES = 8, 256
# What XLA saves on a batch is worth about so many rows of padding, and so many products more.
_FREE_ROWS, _FREE_PRODUCTS = 8, 2**20
_LEAST_LANES = 32

Layouts = tuple[Layout | None, ...]

_log = logging.getLogger("fedcontract")
_programs: weakref.WeakKeyDictionary[ClientStage, dict[Layouts, _Program | str]]
_programs = weakref.WeakKeyDictionary()


def run_compiled(
    stage: ClientStage, count: int, columns: Sequence[Sequence[Any]], usual_count: int
) -> Results | None:
    """The results of a chunk, given its broadcasts and inputs. None if XLA should not have it."""
    if not any(isinstance(slot.type, SequenceType) for slot in stage.inputs):
        return None
    try:
        with section("pack data"):
            layouts = _layouts(stage, columns, usual_count)
        results = _program(stage, layouts).run(count, columns)
    except NotCompilableError as error:
        note(f"not compiled by XLA: {error}")
        return None
    if results is None:
        note("a chunk met a NaN or a failed check, and ran again without XLA")
    return results


def _layouts(stage: ClientStage, columns: Sequence[Sequence[Any]], usual_count: int) -> Layouts:
    inputs = columns[len(stage.broadcasts) :]
    sequences = [value for column in inputs for value in column if isinstance(value, Rows)]
    batches = sum(len(rows.bounds) for rows in sequences)
    if usual_count < _ENOUGH_CLIENTS and batches < _ENOUGH_BATCHES:
        raise NotCompilableError("too few clients to pay for compiling")
    if tf.config.get_visible_devices("GPU"):
        raise NotCompilableError("it runs on a GPU")
    lanes = room(usual_count, _LEAST_LANES)
    pairs = zip(stage.inputs, inputs, strict=True)
    layouts = [padded_layout(slot.type, column, lanes) for slot, column in pairs]

    widest = max((x for x in layouts if isinstance(x, PaddedRows)), key=lambda x: x.width)
    examples = np.diff(np.concatenate([rows.bounds for rows in sequences])).sum()
    tensors = [*(fixed(slot.type) for slot in stage.broadcasts), *widest.rows]
    products = sum(math.prod(shape_of(tensor)) for tensor in tensors)
    if (widest.width - examples / max(batches, 1) - _FREE_ROWS) * products > _FREE_PRODUCTS:
        raise NotCompilableError("padding its batches would cost more than XLA saves")
    return (*[None] * len(stage.broadcasts), *layouts)


@attrs.frozen(eq=False)
class _Program:
    layouts: Layouts
    graph: Any

    def run(self, count: int, columns: Sequence[Sequence[Any]]) -> Results | None:
        with section("pack data"):
            pairs = zip(self.layouts, columns, strict=True)
            packed = [x.pack(column) if x else to_tensor(column[0]) for x, column in pairs]
        with section("run XLA program"):
            is_sound, totals, outputs = call(self.graph, [tf.constant(count, tf.int64), *packed])
        if not is_sound:
            return None
        lanes = map(to_numpy, outputs)
        return list(map(to_numpy, totals)), [[x[at, ...] for at in range(count)] for x in lanes]


def _program(stage: ClientStage, layouts: Layouts) -> _Program:
    if (program := _programs.get(stage, {}).get(layouts)) is None:
        with BUILDING:
            known = _programs.setdefault(stage, {})
            if layouts not in known:
                with section("compile and try"):
                    known[layouts] = _compile(stage, layouts)
            program = known[layouts]
    if isinstance(program, str):
        raise NotCompilableError(program)
    return program


def _compile(stage: ClientStage, layouts: Layouts) -> _Program | str:
    """The stage's program, or the reason why it has none."""
    by_slot = dict(zip((*stage.broadcasts, *stage.inputs), layouts, strict=True))
    # The program must not keep its stage alive, or neither would ever leave the cache.
    alive = weakref.proxy(stage)
    try:
        specs = [x.specs() if x else spec_of(fixed(slot.type)) for slot, x in by_slot.items()]
        graph = concrete(
            lambda count, *packed: _run_clients(alive, by_slot, count, packed),
            [tf.TensorSpec([], tf.int64), *specs],
            jit_compile=True,
        )
        program = _Program(layouts, graph)
        if not trial.passes(stage, by_slot, program.run):
            return "a trial on made-up clients gave other results"
    except (ComputationError, tf.errors.OpError, TypeError, ValueError) as error:
        if isinstance(cause := error.__cause__ or error, NotCompilableError):
            return str(cause)
        return f"a trial on made-up clients failed: {str(error).strip().splitlines()[0]:.200}"
    _log.debug("fuse: built an XLA program for %s", [type(x).__name__ for x in layouts if x])
    return program


def _run_clients(
    stage: ClientStage, layouts: dict[Slot, Layout | None], count: tf.Tensor, packed: Sequence[Any]
) -> Any:
    """Whether all conditions held, the totals, and each output with a row for each lane."""
    machine, tensors = _GuardedMachine(), dict(zip(layouts, packed, strict=True))
    shared = {slot: tensors[slot] for slot in stage.broadcasts}
    accumulators, cut = stage.step.parameters, len(stage.step.parameters)
    lanes = next(x.lanes for x in layouts.values() if isinstance(x, PaddedRows))

    def run_client(index: tf.Tensor, is_sound: tf.Tensor, *state: tf.Tensor) -> list[tf.Tensor]:
        own = {slot: x.unpack(tensors[slot], index) for slot, x in layouts.items() if x}
        results = machine.run(stage.step, state[:cut], shared | own)
        outputs = zip(state[cut:], shaped_as(results[cut:], stage.outputs), strict=True)
        written = [_with_row(rows, index, row) for rows, row in outputs]
        totals = shaped_as(results[:cut], accumulators)
        return [index + 1, machine.verdict(is_sound), *totals, *written]

    specs = [spec_of(fixed(slot.type)) for slot in (*accumulators, *stage.outputs)]
    zeros = shaped_as(machine.run(stage.zero, (), shared), accumulators)
    blanks = [tf.zeros([lanes, *spec.shape], spec.dtype) for spec in specs[cut:]]
    start = [tf.constant(0, tf.int64), machine.verdict(), *zeros, *blanks]
    _, is_sound, *state = loop(
        lambda index, *_: index < count, run_client, start, [x.shape for x in start]
    )
    return is_sound, state[:cut], state[cut:]


def _with_row(rows: tf.Tensor, index: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
    return xla.dynamic_update_slice(rows, row[None], tf.stack([index, *[0] * row.shape.rank]))


class _GuardedMachine(GraphMachine):
    """Also gathers the conditions under which XLA gives its steps their usual meaning."""

    def __init__(self) -> None:
        self._conditions: list[tf.Tensor] = []
        self._functions: dict[Leaf, Any] = {}

    def verdict(self, *earlier: tf.Tensor) -> tf.Tensor:
        """Whether these hold, and all the conditions since the last verdict."""
        conditions, self._conditions = self._conditions, []
        return guards.all_of([*earlier, *conditions])

    def arithmetic(self, op: Arithmetic, *operands: Any) -> tf.Tensor:
        if op.name == "require":
            self._conditions.append(operands[0])
            return operands[1]
        if op.name == "sum":
            return arithmetic.add_up(op, operands[0], self.arithmetic)
        graph = tf.compat.v1.get_default_graph()
        before = len(graph.get_operations())
        result = super().arithmetic(op, *operands)
        self._conditions += guards.conditions(graph.get_operations()[before:])
        return result

    def leaf(self, leaf: Leaf, parts: Sequence[Any], seed: Any) -> Sequence[Any]:
        assert isinstance(leaf, TensorFlowLeaf)
        if leaf not in self._functions:
            self._functions[leaf] = guards.guarded(leaf)
        if any(isinstance(part, Stream) for part in parts):
            raise NotCompilableError(f"{leaf.name} takes a whole dataset")
        *results, is_sound = self._functions[leaf](*parts)
        self._conditions.append(is_sound)
        return list(results)

    def fold(
        self, slots: Sequence[Slot], sequence: Stream, carried: Sequence[Any], body: Body
    ) -> Sequence[Any]:
        def advance(*arguments: Any) -> list[tf.Tensor]:
            return [*shaped_as(body(*arguments[:-1]), slots), self.verdict(arguments[-1])]

        shapes = [spec_of(fixed(slot.type)).shape for slot in slots]
        start = [*shaped_as(carried, slots), self.verdict()]
        *results, is_sound = sequence.fold(start, [*shapes, []], advance)
        self._conditions.append(is_sound)
        return results

    def unstack(self, tensor: tf.Tensor) -> Stream:
        raise NotCompilableError("it loops over the rows of a tensor")
