"""Bringing the operands of arithmetic to one dtype."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.types.algebra import TensorType
from fedcontract.types.dtypes import dtype_name, kind_of
from fedcontract.types.values import infer_type, to_array

Apply = Callable[..., Any]

_NUMBERS = (bool, int, float, str, bytes)
_CONSTANTS = (*_NUMBERS, np.ndarray, np.generic)
_INDEPENDENT = frozenset({"take", "mix_seed", "require"})


def apply_aligned(apply: Apply, op: Arithmetic, *operands: Any) -> Any:
    """Call `apply(op, *operands)`, with constants in the others' dtype and integers made floats.

    Two different float dtypes, or two different integer ones, are left for the type rule to refuse.
    """
    if op.name in _INDEPENDENT:
        return apply(op, *operands)
    if op.name == "where":
        return apply(op, operands[0], *_aligned(apply, operands[1:], as_float=False))
    return apply(op, *_aligned(apply, operands, as_float=op.name == "divide"))


def _aligned(apply: Apply, operands: Sequence[Any], *, as_float: bool) -> Sequence[Any]:
    types = [infer_type(operand) for operand in operands]
    dtypes = [found.dtype for found in types if isinstance(found, TensorType)]
    if len(dtypes) < len(operands):
        return operands

    # A traced tensor decides before an array does, and an array before a Python number.
    def priority(index: int) -> tuple[bool, ...]:
        operand = operands[index]
        is_inexact = kind_of(dtypes[index]) in "fc"
        return is_inexact, not isinstance(operand, _CONSTANTS), type(operand) not in _NUMBERS

    target = dtypes[max(range(len(operands)), key=priority)]
    if as_float and target.kind in "iu":
        target = np.dtype(np.float32)

    def convert(operand: Any, dtype: np.dtype[Any]) -> Any:
        if dtype.kind in "iu" and kind_of(target) in "fc" and type(operand) is not int:
            return apply(Arithmetic("cast", text=dtype_name(target)), operand)
        if isinstance(operand, _CONSTANTS):
            return to_array(operand, TensorType(target, None))
        return operand

    return [convert(*pair) for pair in zip(operands, dtypes, strict=True)]
