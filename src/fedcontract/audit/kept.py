"""Which parts of a computation's argument and result are a client's own state, and stay with it."""

from __future__ import annotations

import attrs

from fedcontract.compiler.plan import Plan, Slot
from fedcontract.ir import nodes
from fedcontract.types.algebra import CLIENTS, FederatedType, StructType, Type
from fedcontract.types.parts import part_types

_FIELD = "client_states"
_POSITION_IN_A_ROUND = 2


@attrs.frozen
class KeptSlots:
    """The slots of the state that a call starts from, and of the state that it leaves.

    The positions are those in `plan.parameters` and `plan.results`. Only they tell what stays: the
    same slot may be returned again in another field, and there it leaves. A slot in `results` is
    the server's if every client gets the same state.
    """

    parameters: tuple[Slot, ...]
    results: tuple[Slot, ...]
    parameter_positions: range
    result_positions: range


def kept_slots(body: nodes.Body, plan: Plan) -> KeptSlots:
    """The state in the fields `client_states` of the parameter and the result.

    If only the result has such a field, a third parameter of its type is the state, as in a round.
    """
    parameter, result = _fields(body.type_signature.parameter), _fields(body.type_signature.result)
    taken, given = _state_field(parameter), _state_field(result)
    if taken is None and given is not None and len(parameter) == _POSITION_IN_A_ROUND + 1:
        if parameter[_POSITION_IN_A_ROUND].is_assignable_from(result[given]):
            taken = _POSITION_IN_A_ROUND
    before, after = _positions(parameter, taken), _positions(result, given)
    return KeptSlots(
        plan.parameters[before.start : before.stop],
        plan.results[after.start : after.stop],
        before,
        after,
    )


def _fields(whole: Type | None) -> StructType:
    return whole if isinstance(whole, StructType) else StructType([])


def _state_field(whole: StructType) -> int | None:
    if _FIELD in whole.field_names and _is_at_clients(whole[_FIELD]):
        return whole.field_names.index(_FIELD)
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
