"""Compiling a client stage of JAX leaves once, and running any cohort through it."""

from __future__ import annotations

import logging
import math
import threading
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import jax
import numpy as np
from jax.extend import core

from fedcontract.compiler.machine import EagerMachine
from fedcontract.compiler.plan import ClientStage, Slot
from fedcontract.compiler.profiling import note
from fedcontract.ir.failures import ComputationError, LeafError
from fedcontract.jax import devices
from fedcontract.jax.vectorize import tables
from fedcontract.jax.vectorize.lanes import Lanes
from fedcontract.jax.vectorize.layouts import Layout, Sequences, laid_out
from fedcontract.jax.vectorize.masks import NotFusableError
from fedcontract.types.algebra import SequenceType
from fedcontract.types.parts import Array

_MOST_LANES = 1024
_FEWEST_LANES = 32
# So much work fills a device. Any more would only add to the cost of a small cohort.
_ENOUGH_BYTES = 2**30

_log = logging.getLogger("fedcontract")
_compiling = threading.Lock()
_programs: weakref.WeakKeyDictionary[ClientStage, dict[Hashable, _Program | str]]
_programs = weakref.WeakKeyDictionary()

Results = tuple[list[Array], list[list[Array]]]


@attrs.frozen(eq=False)
class _Program:
    """`Lanes.run`, compiled for this many lanes."""

    call: Any
    lanes: int


def run_fused(
    stage: ClientStage,
    count: int,
    broadcasts: Sequence[Any],
    inputs: Sequence[Sequence[Any]],
    _usual_count: int,
    *,
    vectorize: bool = False,
) -> Results | None:
    """The partial aggregates of `count` clients, and each one's outputs.

    Returns None if the stage cannot be fused or a client fails. Running the clients one by one then
    gives the result, or tells who failed and where.
    """
    shared = dict(zip(stage.broadcasts, broadcasts, strict=True))
    columns = dict(zip(stage.inputs, inputs, strict=True))
    columns |= {x: [shared[x]] * count for x in shared if isinstance(x.type, SequenceType)}
    try:
        with jax.enable_x64(True):
            return _run(stage, count, shared, columns, vectorize)
    except (NotFusableError, LeafError, ComputationError, jax.errors.JaxRuntimeError) as error:
        _log.debug("fuse: these clients run apart, because of %s", error)
        note(f"not fused: it has {error}")
        return None


def _run(
    stage: ClientStage,
    count: int,
    shared: Mapping[Slot, Any],
    columns: Mapping[Slot, Sequence[Any]],
    vectorize: bool,
) -> Results | None:
    laid = {slot: laid_out(slot.type, column) for slot, column in columns.items()}
    layouts = {slot: layout for slot, (layout, _) in laid.items()}
    plain = [value for slot, value in shared.items() if slot not in layouts]
    if not layouts or any(value.dtype == object for value in plain):
        raise NotFusableError("a string, or a stage that is the same for all clients")
    table = tables.table_for(resident=vectorize or devices.is_accelerator())
    program = _program(stage, layouts, plain, table.size, vectorize)
    if isinstance(program, str):
        note(f"not fused: {program}")
        return None
    clients = _Clients(list(laid.values()), count)
    if count > program.lanes:
        plain = jax.device_put(plain)
    machine, totals = EagerMachine(), None
    outputs: list[list[Any]] = [[None] * count for _ in stage.outputs]
    order = clients.order(may_sort=vectorize and all(x.kind != "custom" for x in stage.aggregates))
    for group in clients.groups(order, program.lanes, table.capacity):

        def call(words: Any, starts: Array, group: Sequence[int] = group) -> Any:
            packed = clients.pack(group, program.lanes, starts)
            return program.call(words, plain, packed, np.int32(len(group)))

        failed, more, own = jax.device_get(table.read(clients.arrays(group), call))
        if failed:
            raise NotFusableError("a client that fails")
        totals = more if totals is None else machine.run(stage.merge, [*totals, *more], shared)
        for column, rows in zip(outputs, own, strict=True):
            for lane, position in enumerate(group):
                column[position] = rows[lane, ...]
    return totals or [], outputs


class _Clients:
    """The clients' values of each slot, and the arrays that their sequences put in a table."""

    def __init__(self, columns: Sequence[tuple[Layout, Sequence[Any]]], count: int) -> None:
        self._columns, self._count = columns, count
        self._sequences = [(x, values) for x, values in columns if isinstance(x, Sequences)]

    def order(self, *, may_sort: bool) -> Sequence[int]:
        """Lanes that run together wait for the longest, so like lengths are put side by side."""
        if not (may_sort and self._sequences):
            return range(self._count)
        lengths = [len(rows.bounds) for rows in self._sequences[0][1]]
        return sorted(range(self._count), key=lengths.__getitem__, reverse=True)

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


def _program(
    stage: ClientStage,
    layouts: Mapping[Slot, Layout],
    plain: Sequence[Array],
    table_size: int,
    vectorize: bool,
) -> _Program | str:
    """The stage's program, or the reason why it has none."""
    key = tuple(layouts.values()), tuple(value.shape for value in plain), table_size, vectorize
    with _compiling:
        known = _programs.setdefault(stage, {})
        if key not in known:
            # The program must not keep its stage alive, or neither would ever leave the cache.
            lanes = Lanes(weakref.proxy(stage), layouts, 1)
            try:
                known[key] = _compile(lanes, plain, table_size, vectorize)
            except (NotFusableError, ComputationError, TypeError, ValueError) as error:
                _log.debug("fuse: JAX cannot build the stage: %s", error)
                known[key] = f"JAX cannot build it: {error}"
        return known[key]


def _compile(alone: Lanes, plain: Sequence[Array], table_size: int, vectorize: bool) -> _Program:
    """The width follows from the program and the device, so no cohort can change it."""
    blank = _Clients([(layout, []) for layout in alone.layouts.values()], 0)

    def trace(lanes: Lanes, count: int) -> Any:
        words = jax.ShapeDtypeStruct((table_size,), tables.WORD)
        packed = blank.pack([], count, np.zeros(0, np.int64))
        return jax.jit(lanes.run).trace(words, list(plain), packed, np.int32(0))

    one = trace(alone, 1).jaxpr
    budget = min(_ENOUGH_BYTES, devices.memory() // 4)
    width = _fitting(budget, _bytes_made(one.jaxpr), _MOST_LANES) if vectorize else 1
    outputs = one.out_avals[len(one.out_avals) - len(alone.stage.outputs) :]
    each = sum(map(_bytes, [*one.in_avals[1 + len(plain) :], *outputs]))
    lanes = max(width, _fitting(budget // _FEWEST_LANES, each, _FEWEST_LANES))
    compiled = trace(attrs.evolve(alone, width=width), lanes).lower().compile()
    _log.debug("fuse: compiled a stage for %d lanes, %d at once", lanes, width)
    return _Program(compiled, lanes)


def _fitting(budget: int, each: int, most: int) -> int:
    """The greatest power of two of things that fit a budget, and at least one."""
    return 1 << (max(1, min(most, budget // max(each, 1))).bit_length() - 1)


def _bytes(aval: Any) -> int:
    return int(math.prod(aval.shape) * aval.dtype.itemsize)


def _bytes_made(jaxpr: Any) -> int:
    """The size of every intermediate array, with each loop's counted once: a generous bound."""
    own = sum(_bytes(atom.aval) for equation in jaxpr.eqns for atom in equation.outvars)
    return own + sum(map(_bytes_made, core.subjaxprs(jaxpr)))
