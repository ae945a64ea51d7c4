"""Compiling a client stage of JAX leaves once, and running any cohort through it."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import jax
import numpy as np
from jax.extend import core

from fedcontract.compiler.machine import EagerMachine
from fedcontract.compiler.plan import ClientStage, Slot
from fedcontract.fusion import heap
from fedcontract.fusion.driver import ChunkError, Fuser, NotFusableError, Program
from fedcontract.fusion.lanes import budget_of, fitting, longest_first
from fedcontract.fusion.loop import Chunk, Results
from fedcontract.ir.failures import ComputationError
from fedcontract.jax import devices
from fedcontract.jax.vectorize import tables
from fedcontract.jax.vectorize.lanes import run_lanes
from fedcontract.jax.vectorize.layouts import Layout, Sequences, laid_out
from fedcontract.types.algebra import SequenceType
from fedcontract.types.parts import Array

_FEWEST_LANES = 32

_log = logging.getLogger("fedcontract")


@attrs.frozen
class _Signature:
    """All that a program depends on: each lane's slots, the other broadcasts, and the table."""

    layouts: tuple[tuple[Slot, Layout], ...]
    plain: tuple[tuple[tuple[int, ...], np.dtype[Any]], ...]
    table_size: int
    vectorize: bool


@attrs.frozen
class JaxFuser(Fuser):
    """Compiles a stage for a number of lanes. With `vectorize`, many of them run at once."""

    refusal = "not fused: it has"
    vectorize: bool

    def lay_out(self, chunk: Chunk) -> tuple[_Signature, Chunk]:
        # A sequence that is broadcast is read from the table, like the clients' own.
        sequences = [slot for slot in chunk.shared if isinstance(slot.type, SequenceType)]
        columns = {**chunk.inputs, **{x: [chunk.shared[x]] * chunk.count for x in sequences}}
        laid = {slot: laid_out(slot.type, column) for slot, column in columns.items()}
        plain = [value for slot, value in chunk.shared.items() if slot not in laid]
        if not laid or any(value.dtype == object for value in plain):
            raise NotFusableError("a string, or a stage that is the same for all clients")
        signature = _Signature(
            tuple((slot, layout) for slot, (layout, _) in laid.items()),
            tuple((value.shape, value.dtype) for value in plain),
            tables.table_for(vectorize=self.vectorize).size,
            self.vectorize,
        )
        return signature, attrs.evolve(chunk, inputs={slot: x for slot, (_, x) in laid.items()})

    def compile(self, stage: ClientStage, layout: _Signature) -> Program:
        try:
            with jax.enable_x64(True):
                return functools.partial(_run, layout, *_compile(stage, layout))
        except (ComputationError, TypeError, ValueError, jax.errors.JaxRuntimeError) as error:
            raise NotFusableError(f"a step that JAX cannot build: {error}") from error


def _run(signature: _Signature, compiled: Any, lanes: int, chunk: Chunk) -> Results:
    try:
        with jax.enable_x64(True):
            return _run_groups(signature, compiled, lanes, chunk)
    except jax.errors.JaxRuntimeError as error:
        raise NotFusableError(f"a program that failed: {error}") from error


def _run_groups(signature: _Signature, compiled: Any, lanes: int, chunk: Chunk) -> Results:
    """Call the program for as many clients at a time as it has lanes, and merge the totals."""
    stage, table = chunk.stage, tables.table_for(vectorize=signature.vectorize)
    clients = _Clients([(x, chunk.inputs[slot]) for slot, x in signature.layouts], chunk.count)
    plain = [value for slot, value in chunk.shared.items() if slot not in chunk.inputs]
    if chunk.count > lanes:
        plain = jax.device_put(plain)
    machine, totals, suspects = EagerMachine(), None, list[int]()
    outputs: list[list[Any]] = [[None] * chunk.count for _ in stage.outputs]
    order = longest_first(stage, clients.lengths()) if signature.vectorize else range(chunk.count)
    for group in clients.groups(order, lanes, table.capacity):

        def call(words: Any, starts: Array, group: Sequence[int] = group) -> Any:
            return compiled(words, plain, clients.pack(group, lanes, starts), np.int32(len(group)))

        more, (*own, failed) = jax.device_get(table.read(clients.arrays(group), call))
        suspects += [group[lane] for lane in np.flatnonzero(failed[: len(group)])]
        if suspects:
            continue
        totals = more if totals is None else machine.run(stage.merge, totals + more, chunk.shared)
        for column, rows in zip(outputs, own, strict=True):
            for lane, position in enumerate(group):
                column[position] = rows[lane, ...]
    if suspects:
        raise ChunkError("a client that fails", suspects)
    return totals or [], outputs


class _Clients:
    """The clients' values of each slot, and the arrays that their sequences put in a table."""

    def __init__(self, columns: Sequence[tuple[Layout, Sequence[Any]]], count: int) -> None:
        self._columns, self._count = columns, count
        self._sequences = [(x, values) for x, values in columns if isinstance(x, Sequences)]

    def lengths(self) -> list[int]:
        """How many elements each client has in its first sequence."""
        if not self._sequences:
            return [0] * self._count
        return [len(rows.bounds) for rows in self._sequences[0][1]]

    def groups(self, order: Sequence[int], lanes: int, capacity: int) -> Iterator[list[int]]:
        """As many clients at a time as there are lanes, and as fit the table."""
        group, used = list[int](), 0
        for position in order:
            size = sum(layout.size(values[position]) for layout, values in self._sequences)
            if size > capacity:
                raise NotFusableError("a client whose data is larger than the budget")
            if len(group) == lanes or used + size > capacity:
                yield group
                group, used = [], 0
            group.append(position)
            used += size
        yield group

    def arrays(self, group: Sequence[int]) -> list[Array]:
        """What a group needs in the table."""
        return [
            array
            for layout, values in self._sequences
            for position in group
            for array in layout.words(values[position])
        ]

    def pack(self, group: Sequence[int], lanes: int, starts: Array) -> list[Any]:
        """Each slot's lanes, given where the group's `arrays` start."""
        packed = []
        for layout, values in self._columns:
            own = [values[position] for position in group]
            if isinstance(layout, Sequences):
                here, starts = np.split(starts, [len(own) * layout.arrays_each])
                packed.append(layout.pack(own, lanes, here))
            else:
                packed.append(layout.pack(own, lanes))
        return packed


def _compile(stage: ClientStage, signature: _Signature) -> tuple[Any, int]:
    """The program and its number of lanes, which follows from the stage and the device alone."""
    layouts = dict(signature.layouts)
    blank = _Clients([(layout, []) for layout in layouts.values()], 0)
    words = jax.ShapeDtypeStruct((signature.table_size,), tables.WORD)
    plain = [jax.ShapeDtypeStruct(*tensor) for tensor in signature.plain]

    def trace(lanes: int, width: int) -> Any:
        run = jax.jit(functools.partial(run_lanes, stage, layouts, width))
        return run.trace(words, plain, blank.pack([], lanes, np.zeros(0, np.int64)), np.int32(0))

    one = trace(1, 1).jaxpr
    budget = budget_of(devices.memory())
    width = fitting(budget, _bytes_made(one.jaxpr)) if signature.vectorize else 1
    outputs = one.out_avals[len(stage.step.parameters) : -1]
    each = sum(map(_bytes, [*one.in_avals[1 + len(plain) :], *outputs]))
    lanes = max(width, fitting(budget // _FEWEST_LANES, each, _FEWEST_LANES))
    totals = sum(map(_bytes, one.out_avals[: len(stage.step.parameters)]))
    if not signature.vectorize and totals > budget // _FEWEST_LANES:
        lanes = 1  # A loop over lanes would hold totals of zero while its first client trains.
    compiled = trace(lanes, width).lower().compile(devices.compiler_options())
    heap.release()  # Each of the compiler's threads would keep the most that it ever needed.
    _log.debug("fuse: compiled a stage for %d lanes, %d at once", lanes, width)
    return compiled, lanes


def _bytes(aval: Any) -> int:
    return int(math.prod(aval.shape) * aval.dtype.itemsize)


def _bytes_made(jaxpr: Any) -> int:
    """The size of every intermediate array, with each loop's counted once: a generous bound."""
    own = sum(_bytes(atom.aval) for equation in jaxpr.eqns for atom in equation.outvars)
    return own + sum(map(_bytes_made, core.subjaxprs(jaxpr)))
