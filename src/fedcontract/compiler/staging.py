"""Cutting recorded steps into server blocks and client stages, as few as the data flow allows."""

from __future__ import annotations

import collections
import logging
import weakref
from collections.abc import Sequence

from fedcontract.compiler import exchanges
from fedcontract.compiler.lowering import Lowering
from fedcontract.compiler.plan import (
    Aggregate,
    Block,
    ClientStage,
    ClientState,
    Plan,
    Slot,
    Step,
    distinct,
    joined,
)
from fedcontract.compiler.recorder import live
from fedcontract.ir import nodes
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.ir.walk import Closure, Site
from fedcontract.types.algebra import FunctionType, StructType, contains
from fedcontract.types.parts import assemble, part_types, parts_of, varying_parts
from fedcontract.types.source import type_error

_log = logging.getLogger("fedcontract")
_plans: weakref.WeakKeyDictionary[nodes.Program, Plan] = weakref.WeakKeyDictionary()


def plan_of(body: nodes.Body) -> Plan:
    """The plan of a computation. A program is compiled once."""
    if not isinstance(body, nodes.Program):
        return _compile(body)
    if body not in _plans:
        _plans[body] = _compile(body)
    return _plans[body]


def _compile(body: nodes.Body) -> Plan:
    signature = body.type_signature
    if any(contains(side, FunctionType) for side in signature.children()):
        raise type_error(
            f"{body.name} takes or returns a function, so it has no plan of its own: {signature}.",
            "Call it from another federated computation.",
        )
    lowering = Lowering()
    parameter = signature.parameter or StructType([])
    parameters = tuple(
        lowering.slots([part], at_clients=varies)[0]
        for part, varies in zip(part_types(parameter), varying_parts(parameter), strict=True)
    )
    site = Site(lowering.seed)
    results = tuple(parts_of(lowering.call(site, Closure(body), assemble(parameter, parameters))))
    _log.debug("inline and lower: %s has %d steps", body.name, len(lowering.items))
    items = live(lowering.items, results, lowering.absorbed)
    _log.debug("drop dead code: %s has %d steps", body.name, len(items))
    needs_ids = any(lowering.client_seeds in item.reads for item in items)
    state = exchanges.client_state(signature, parameters, results)
    items, results = _passed_through(items, results, state)
    phases = _phases(items, results)
    plan = Plan(
        name=body.name,
        signature=signature,
        parameters=parameters,
        seed=lowering.seed,
        client_seeds=lowering.client_seeds if needs_ids else None,
        site=lowering.sites.get(True),
        server_site=lowering.sites.get(False),
        secrets=frozenset(lowering.secrets),
        schedule=exchanges.schedule(phases, parameters, results, state, lowering.client_seeds),
        results=results,
        state=state,
        labels=tuple(lowering.labels),
    )
    _log.debug("cut into stages: %s has %d client stages\n%s", body.name, len(plan.stages), plan)
    return plan


def _passed_through(
    items: Sequence[Step | Aggregate], results: Sequence[Slot], state: ClientState
) -> tuple[list[Step | Aggregate], tuple[Slot, ...]]:
    """Return `x` itself where the server returns `where(condition, x, x)`.

    A round that may be skipped chooses between its old and new state, which would hide that frozen
    weights are in both. All that clients get, do and send stays, since sites compile it too.
    """
    same: dict[Slot, Slot] = {}
    for item in items:
        if isinstance(item, Step) and item.op == Arithmetic("where"):
            (chosen,), (one, other) = item.outputs, (same.get(x, x) for x in item.inputs[1:])
            if one is other and one.type == chosen.type and not chosen.at_clients:
                same[chosen] = one
    results = tuple(
        slot if at in state.result_positions else same.get(slot, slot)
        for at, slot in enumerate(results)
    )
    needed, kept = set(results), []
    for item in reversed(items):
        if not (item.outputs and item.outputs[0] in same and item.outputs[0] not in needed):
            needed.update(item.reads)
            kept.append(item)
    return kept[::-1], results


def _phases(
    items: Sequence[Step | Aggregate], results: Sequence[Slot]
) -> tuple[Block | ClientStage, ...]:
    """Put each item in the earliest phase it can run in. The server has the even phases."""
    ready: dict[Slot, int] = {}
    phases: dict[int, list[Step | Aggregate]] = collections.defaultdict(list)
    for item in items:
        on_clients = isinstance(item, Aggregate) or item.outputs[0].at_clients
        phase = max((ready.get(slot, 0) for slot in item.reads), default=0)
        phase += phase % 2 != on_clients
        phases[phase].append(item)
        ready |= dict.fromkeys(item.outputs, phase + isinstance(item, Aggregate))

    needed_later, built = set(results), list[Block | ClientStage]()
    for phase, members in sorted(phases.items(), reverse=True):
        steps = tuple(item for item in members if isinstance(item, Step))
        kept = tuple(slot for step in steps for slot in step.outputs if slot in needed_later)
        aggregates = tuple(item for item in members if isinstance(item, Aggregate))
        built.append(stage_of(steps, aggregates, kept) if phase % 2 else Block((), steps, kept))
        needed_later.update(slot for item in members for slot in item.reads)
    return tuple(built[::-1])


def stage_of(
    local: tuple[Step, ...], aggregates: tuple[Aggregate, ...], outputs: tuple[Slot, ...]
) -> ClientStage:
    """The stage that runs these steps and aggregates, and keeps these slots."""
    steps = [aggregate.accumulate for aggregate in aggregates]
    merges = [aggregate.merge for aggregate in aggregates]
    zero = joined([aggregate.zero for aggregate in aggregates], ())
    step = joined(
        [Block((), local, ()), *steps, Block((), (), outputs)],
        (slot for block in steps for slot in block.parameters),
    )
    left = [slot for block in merges for slot in block.parameters[: len(block.results)]]
    right = [slot for block in merges for slot in block.parameters[len(block.results) :]]
    merge = joined(merges, left + right)
    bounds = [bound for aggregate in aggregates for bound in aggregate.bounds]
    read = distinct([*zero.free, *step.free, *merge.free, *bounds])
    broadcasts = tuple(slot for slot in read if not slot.at_clients)
    inputs = tuple(slot for slot in read if slot.at_clients)
    return ClientStage(broadcasts, inputs, local, aggregates, outputs, zero, step, merge)
