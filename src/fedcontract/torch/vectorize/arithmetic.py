"""The IR's arithmetic on lanes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fedcontract.ir.arithmetic import ELEMENTWISE, Arithmetic
from fedcontract.torch import arithmetic
from fedcontract.torch.fused.machines import FOR_EACH
from fedcontract.torch.lanes.mapping import mapped
from fedcontract.torch.lanes.values import Lanes, upload, uploaded

# These treat each element apart, so they can take the lanes as one more axis.
_ELEMENTWISE = ELEMENTWISE | {"mix_seed"}


def apply(op: Arithmetic, operands: Sequence[Any]) -> Any:
    """The result for each lane. It stays on the host if no operand is on the device."""
    if op.name == "require":
        condition, value = operands
        if not (condition.rows if type(condition) is Lanes else condition).all():
            raise ValueError(op.text)
        return value
    if op.name not in _ELEMENTWISE:
        return mapped(lambda *x: [arithmetic.apply(op, *x)], list(map(uploaded, operands)))[0]
    rank = max(x.rows.ndim - 1 if type(x) is Lanes else x.ndim for x in operands)
    aligned = [_aligned(x.rows, rank) if type(x) is Lanes else x for x in operands]
    if Tensor not in map(type, aligned):
        return Lanes(op.evaluate(*aligned))
    return Lanes(arithmetic.apply(op, *(upload(x) if x.ndim else x for x in aligned)))


def in_one_call(op: Arithmetic, lefts: Sequence[Any], rights: Sequence[Any]) -> list[Any] | None:
    """`op` on each of the lefts, with as many others or with one scalar, if one call can do it."""
    if not all(type(x) is Lanes and type(x.rows) is Tensor for x in lefts):
        return None
    rows = [x.rows for x in lefts]
    if len(rights) == 1 and type(rights[0]) is np.ndarray:
        return list(map(Lanes, FOR_EACH[op.name](rows, float(rights[0]))))
    if len(rights) > 1 and all(type(x) is Lanes for x in rights):
        return list(map(Lanes, FOR_EACH[op.name](rows, [x.rows for x in rights])))
    return None


def reduced(kind: str, rows: Any) -> Any:
    """The sum, the least or the greatest of the lanes' terms, which a sum has already widened."""
    op = Arithmetic(kind, (0,))
    if type(rows) is Tensor:
        return rows.sum(0) if kind == "sum" else arithmetic.apply(op, rows)
    return np.asarray(rows.sum(0)) if kind == "sum" else op.evaluate(rows)


def _aligned(rows: Any, rank: int) -> Any:
    """The rows with axes of one after the first, so that each client's value has this rank."""
    missing = rank + 1 - rows.ndim
    return rows.reshape(len(rows), *[1] * missing, *rows.shape[1:]) if missing else rows
