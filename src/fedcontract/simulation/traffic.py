"""How many bytes a round sends to each client and gets back, read from its plan."""

from __future__ import annotations

import math
from collections.abc import Iterable

from fedcontract.compiler.plan import Block, Plan, Slot
from fedcontract.types.parts import bytes_of


def bytes_per_client(plan: Plan, reported: Iterable[Slot] = ()) -> tuple[float, float]:
    """The bytes of tensor data down and up. Either is NaN if the types do not fix it.

    A client's own data and state stay with it. `reported` are results that the server reads.
    """
    down = [slot for stage in plan.stages for slot in stage.broadcasts]
    up = [slot for stage in plan.stages for x in stage.aggregates for slot in x.inputs]
    read = [slot for phase in plan.phases if isinstance(phase, Block) for slot in phase.free]
    return _size(down), _size([*up, *{slot for slot in (*read, *reported) if slot.at_clients}])


def _size(slots: Iterable[Slot]) -> float:
    sizes = (bytes_of(slot.type) for slot in slots)
    return sum(math.nan if size is None else size for size in sizes)
