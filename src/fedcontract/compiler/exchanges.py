"""What goes down to the clients, what comes up from them and how, and what stays with them.

This is the only place that works it out. A deployment sends exactly these values, and the audit,
the diagram and the byte counts of a simulation describe them.
"""

from __future__ import annotations

from collections.abc import Sequence

from fedcontract.compiler.plan import (
    IDLE,
    Block,
    ClientStage,
    ClientState,
    Exchange,
    Slot,
    distinct,
)
from fedcontract.types.algebra import CLIENTS, FederatedType, FunctionType, StructType, Type
from fedcontract.types.parts import bytes_of, part_types

_STATE_FIELD = "client_states"
_STATE_POSITION_IN_A_ROUND = 2
_HASH_BYTES = 32


def client_state(
    signature: FunctionType, parameters: tuple[Slot, ...], results: tuple[Slot, ...]
) -> ClientState:
    """The state in the fields `client_states` of the parameter and the result.

    If only the result has such a field, a third parameter of its type is the state, as in a round.
    """
    parameter, result = _fields(signature.parameter), _fields(signature.result)
    taken, given = _state_field(parameter), _state_field(result)
    if taken is None and given is not None and len(parameter) == _STATE_POSITION_IN_A_ROUND + 1:
        if parameter[_STATE_POSITION_IN_A_ROUND].is_assignable_from(result[given]):
            taken = _STATE_POSITION_IN_A_ROUND
    before, after = _positions(parameter, taken), _positions(result, given)
    return ClientState(
        parameters[before.start : before.stop], results[after.start : after.stop], before, after
    )


def schedule(
    phases: Sequence[Block | ClientStage],
    parameters: Sequence[Slot],
    results: Sequence[Slot],
    state: ClientState,
    client_seeds: Slot,
) -> tuple[Block | Exchange, ...]:
    """The server's blocks and the exchanges, in the order in which they run.

    A client's value leaves as it is if the server's steps read it, or if it is a result other than
    state. It leaves in the exchange that makes it, or in the first one if it is a parameter. State
    that the server makes goes down in the last exchange.
    """
    returned = (slot for at, slot in enumerate(results) if at not in state.result_positions)
    read = (slot for phase in phases if isinstance(phase, Block) for slot in phase.free)
    leaving = distinct(slot for slot in (*read, *returned) if slot.at_clients)
    phases = _with_idle_stages(phases, leaving, state.results)
    stages = [phase for phase in phases if isinstance(phase, ClientStage)]
    made_in = {slot: index for index, stage in enumerate(stages) for slot in stage.outputs}
    as_is: list[list[Slot]] = [[] for _ in stages]
    for slot in leaving:
        as_is[made_in.get(slot, 0)].append(slot)
    new_state = [slot for slot in state.results if not slot.at_clients]
    last, unchanged = len(stages) - 1, _unchanged(parameters, results)
    exchanges = (
        _exchange(at, stage, as_is[at], new_state if at == last else (), client_seeds, unchanged)
        for at, stage in enumerate(stages)
    )
    return tuple(phase if isinstance(phase, Block) else next(exchanges) for phase in phases)


def _unchanged(parameters: Sequence[Slot], results: Sequence[Slot]) -> set[Slot]:
    """The tensors that are returned in their own place, as a state is, and outweigh their hash."""
    pairs = zip(parameters, results, strict=False)
    return {x for x, result in pairs if x is result and (bytes_of(x.type) or 0) > _HASH_BYTES}


def _with_idle_stages(
    phases: Sequence[Block | ClientStage], as_is: Sequence[Slot], state: Sequence[Slot]
) -> list[Block | ClientStage]:
    """Values may have to move where clients have no steps: at the very start, or at the end."""
    padded = list(phases)
    opening = phases[0].free if phases and isinstance(phases[0], Block) else ()
    has_no_stage = all(isinstance(phase, Block) for phase in phases)
    if any(slot.at_clients for slot in opening) or (as_is and has_no_stage):
        padded.insert(0, IDLE)
    stages = [phase for phase in padded if isinstance(phase, ClientStage)]
    closing = phases[-1].results if phases and isinstance(phases[-1], Block) else ()
    if state and not (stages and {*stages[-1].totals, *closing}.isdisjoint(state)):
        padded.append(IDLE)
    return padded


def _exchange(
    index: int,
    stage: ClientStage,
    as_is: Sequence[Slot],
    state: Sequence[Slot],
    client_seeds: Slot,
    unchanged: set[Slot],
) -> Exchange:
    """A stage split in two: each client runs the stage's steps, and the server accumulates."""
    masked = tuple(x for x in stage.aggregates if x.kind == "secure_sum")
    plain = tuple(x for x in stage.aggregates if x.kind != "secure_sum")
    # The server works a client's seed out from its id, so the seed never travels.
    terms = (x for each in plain for x in each.reads if x.at_clients and x is not client_seeds)
    needed = [
        *Block((), stage.local, ()).free,
        *(slot for each in masked for slot in (*each.inputs, *each.bounds)),
        *state,
    ]
    down = distinct(slot for slot in needed if not slot.at_clients)
    up, frozen = distinct([*terms, *as_is]), tuple(slot for slot in down if slot in unchanged)
    return Exchange(index, stage, down, up, plain, masked, tuple(as_is), frozen)


def _fields(whole: Type | None) -> StructType:
    return whole if isinstance(whole, StructType) else StructType([])


def _state_field(whole: StructType) -> int | None:
    if _STATE_FIELD in whole.field_names and _is_at_clients(whole[_STATE_FIELD]):
        return whole.field_names.index(_STATE_FIELD)
    return None


def _is_at_clients(whole: Type) -> bool:
    if isinstance(whole, StructType):
        return all(map(_is_at_clients, whole))
    return isinstance(whole, FederatedType) and whole.placement is CLIENTS


def _positions(whole: StructType, field: int | None) -> range:
    if field is None:
        return range(0)
    start = sum(len(part_types(member)) for member in whole.children()[:field])
    return range(start, start + len(part_types(whole[field])))
