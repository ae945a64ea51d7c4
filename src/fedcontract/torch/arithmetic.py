"""The IR's arithmetic in PyTorch ops. Each agrees with its NumPy meaning in `ir.arithmetic`.

Nothing here branches on data, so it can all be traced and differentiated.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedcontract.ir import seeds, sums
from fedcontract.ir.arithmetic import Arithmetic, by_name, extremes
from fedcontract.torch.tensors import CPU, to_tensor
from fedcontract.types.dtypes import to_dtype

# PyTorch stores these, but hardly computes with them.
_STORED_ONLY = (torch.uint16, torch.uint32, torch.uint64)
_SIGN_BIT = -(2**63)
_ORDERING = frozenset({"minimum", "maximum", "min", "max", "less", "less_equal", "argmin"})
_OTHER_RESULT = frozenset({"less", "less_equal", "equal", "argmin", "length"})


def apply(op: Arithmetic, *operands: Any) -> Tensor:
    """The result of an operation on tensors or arrays, on the device of the first tensor."""
    first = next((x for x in operands if isinstance(x, Tensor)), None)
    if first is None:
        return to_tensor(op.evaluate(*map(np.asarray, operands)), CPU)
    tensors = [x if isinstance(x, Tensor) else _beside(first, op, x) for x in operands]
    unsigned = next((x.dtype for x in tensors if x.dtype in _STORED_ONLY), None)
    if unsigned is None or op.name in ("cast", "sum", "require"):
        return _run(op, *tensors)
    result = _run_unsigned(op, unsigned, *(x.long() if x.dtype == unsigned else x for x in tensors))
    return result if op.name in _OTHER_RESULT else result.to(unsigned)


def _beside(other: Tensor, op: Arithmetic, array: Any) -> Tensor:
    # A GPU takes a scalar of these with the call, where an upload would wait for all queued work.
    stays = op.name in ("add", "subtract", "multiply", "divide") and np.ndim(array) == 0
    return to_tensor(array, CPU if stays else other.device)


def _run(op: Arithmetic, *tensors: Tensor) -> Tensor:
    if op.name in _WITH_OPTIONS:
        return _WITH_OPTIONS[op.name](op, *tensors)
    return (_OTHER_NAMES.get(op.name) or getattr(torch, op.name))(*tensors)


def _run_unsigned(op: Arithmetic, dtype: torch.dtype, *bits: Tensor) -> Tensor:
    """An operation on unsigned integers that are held in int64, where uint64 may look negative."""
    if op.name in _ORDERING:
        shift = _SIGN_BIT if dtype == torch.uint64 else 0
        result = _run(op, *(x ^ shift for x in bits))
        if op.name in _OTHER_RESULT:
            return result
        # The greatest of nothing is 0. The least of nothing has all bits set, in any width.
        return result ^ shift if shift else result.clamp(min=0)
    if dtype == torch.uint64 and op.name in ("floor_divide", "remainder"):
        quotient = _unsigned_quotient(*bits)
        return quotient if op.name == "floor_divide" else bits[0] - quotient * bits[1]
    return _run(op, *bits)


def _unsigned_quotient(dividend: Tensor, divisor: Tensor) -> Tensor:
    # Half of the dividend is not negative, and twice its quotient is short by at most one.
    near = 2 * _floor_divide(_shifted(dividend, 1), divisor) * (divisor > 0)
    return near + (((dividend - near * divisor) ^ _SIGN_BIT) >= (divisor ^ _SIGN_BIT))


def _check(condition: Tensor, message: str) -> None:
    if type(condition) is not Tensor:  # It is being traced.
        torch.ops.aten._assert_async.msg(condition, message)
    # On a GPU, a failed assertion would end all later work in this process.
    elif not condition._is_all_true():  # Under `vmap`, this is one answer for all lanes.
        raise ValueError(message)


def _safe_divisor(divisor: Tensor) -> Tensor:
    _check((divisor != 0).all(), "Integer division by zero")
    # The processor traps when the least integer is divided by -1.
    return divisor.masked_fill(divisor == -1, 1) if divisor.is_signed() else divisor


def _floor_divide(dividend: Tensor, divisor: Tensor) -> Tensor:
    if divisor.is_floating_point():
        return _quotient(dividend.detach(), divisor.detach()).detach()
    safe = _safe_divisor(divisor)
    return torch.where(safe == divisor, _quotient(dividend, safe), -dividend)


def _quotient(dividend: Tensor, divisor: Tensor) -> Tensor:
    return torch.div(dividend, divisor, rounding_mode="floor")


def _remainder(dividend: Tensor, divisor: Tensor) -> Tensor:
    return dividend.remainder(divisor if divisor.is_floating_point() else _safe_divisor(divisor))


def _power(base: Tensor, exponent: Tensor) -> Tensor:
    if not exponent.is_floating_point():
        _check((exponent >= 0).all(), "Integers to negative integer powers are not allowed.")
    return base.pow(exponent)


def _searchsorted(ordered: Tensor, values: Tensor) -> Tensor:
    # PyTorch's search takes a NaN for the least of all, although its sort puts it last.
    is_number = ~ordered.isnan()
    ends = ordered.nan_to_num(torch.inf, torch.inf, -torch.inf).contiguous()
    found = torch.searchsorted(ends, values.contiguous())
    return torch.where(values.isnan(), is_number.sum(), found).int()


def _take(tensor: Tensor, indices: Tensor) -> Tensor:
    indices = indices.long()
    _check(((indices >= 0) & (indices < tensor.shape[0])).all(), "An index is out of bounds.")
    rows = tensor.index_select(0, indices.reshape(-1))
    return rows.reshape((*indices.shape, *tensor.shape[1:]))


def _sum(op: Arithmetic, tensor: Tensor) -> Tensor:
    wide = sums.over_axes(to_dtype(tensor.dtype), op.integers)
    terms = wide.widened(by_name(apply), tensor)
    partial = [x.sum(op.integers) if op.integers else x.sum() for x in terms]
    total: Tensor = wide.narrowed(by_name(apply), partial)
    return total


def _extreme(reduce: Callable[..., Tensor], start: int) -> Callable[..., Tensor]:
    """A reduction that, like NumPy's, starts from one of the dtype's `extremes`."""

    def run(op: Arithmetic, tensor: Tensor) -> Tensor:
        initial = extremes(to_dtype(tensor.dtype))[start]
        tensor = tensor if op.integers else tensor.reshape(-1)
        for axis in sorted(op.integers or [0], reverse=True):
            row = tensor.new_full((*tensor.shape[:axis], 1, *tensor.shape[axis + 1 :]), initial)
            tensor = reduce(torch.cat([tensor, row], axis), axis)
        return tensor

    return run


def _all(op: Arithmetic, tensor: Tensor) -> Tensor:
    return tensor.all(op.integers) if op.integers else tensor.all()


def _require(op: Arithmetic, condition: Tensor, value: Tensor) -> Tensor:
    _check(condition, op.text)
    return value


def _mix(seed: Tensor, salt: Tensor) -> Tensor:
    """As `ir.seeds.mix`. Sums and products have the same bits with a sign and without."""
    bits = seed + (salt.long() + 1) * _signed(seeds.STEP)
    for shift, factor in seeds.ROUNDS:
        bits = (bits ^ _shifted(bits, shift)) * _signed(factor)
    return bits


def _uniform(op: Arithmetic, seed: Tensor) -> Tensor:
    bits = _mix(seed, torch.arange(math.prod(op.integers), device=seed.device))
    return (_shifted(bits, 40).float() * 2.0**-24).reshape(op.integers)


def _signed(number: int) -> int:
    return number - 2**64 * (number >> 63)


def _shifted(bits: Tensor, count: int) -> Tensor:
    """An int64 shifted to the right, with zeros in place of its sign."""
    return (bits >> count) & ((1 << (64 - count)) - 1)


# An operation that is in neither table is the function of its name in `torch`.
_OTHER_NAMES: dict[str, Callable[..., Tensor]] = {
    "subtract": torch.sub,
    "multiply": torch.mul,
    "divide": torch.div,
    "negative": torch.neg,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "power": _power,
    "sign": lambda x: torch.where(x.isnan(), x.detach(), x.sign()),
    "less": torch.lt,
    "less_equal": torch.le,
    "equal": torch.eq,
    "argmin": lambda x: x.argmin(-1).int(),
    "sort": lambda x: x.sort(dim=0, stable=True).values,
    "cumsum": lambda x: x.cumsum(0, dtype=torch.float64).to(x.dtype),
    "searchsorted": _searchsorted,
    "length": lambda x: x.new_full((), x.shape[0], dtype=torch.int32),
    "take": _take,
    "concatenate": lambda *both: torch.cat(both),
    "transpose": torch.t,
    "arange": lambda n: torch.arange(n.clamp(min=0).item(), dtype=torch.int32, device=n.device),
    "mix_seed": _mix,
}
_WITH_OPTIONS: dict[str, Callable[..., Tensor]] = {
    "cast": lambda op, tensor: tensor.to(getattr(torch, op.text)),
    "sum": _sum,
    "min": _extreme(torch.amin, 1),
    "max": _extreme(torch.amax, 0),
    "all": _all,
    "reshape": lambda op, tensor: tensor.reshape(op.integers),
    "random_uniform": _uniform,
    "require": _require,
}
