"""How many bytes a round sends to each client and gets back, read from its plan."""

from __future__ import annotations

import math
from collections.abc import Iterable

from fedcontract.compiler.plan import Plan, Slot
from fedcontract.types.parts import bytes_of


def bytes_per_client(plan: Plan) -> tuple[float, float]:
    """The bytes of tensor data down and up. Either is NaN if the types do not fix it."""
    down = [slot for exchange in plan.exchanges for slot in exchange.down]
    up = [slot for exchange in plan.exchanges for slot in exchange.up]
    masked = [x.inputs[0] for exchange in plan.exchanges for x in exchange.masked]
    return _size(down), _size([*up, *masked])


def _size(slots: Iterable[Slot]) -> float:
    sizes = (bytes_of(slot.type) for slot in slots)
    return sum(math.nan if size is None else size for size in sizes)
