"""The IR's arithmetic as JAX ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedcontract.ir import seeds, sums
from fedcontract.ir.arithmetic import Arithmetic, by_name, extremes
from fedcontract.types.dtypes import is_float
from fedcontract.types.source import type_error


def apply(op: Arithmetic, *operands: Any) -> Any:
    """An operation inside a user's function, where nothing can raise an error at run time."""
    if op.name == "require":
        raise type_error(
            "A JAX computation cannot fail, so it cannot use arrays.require.",
            "Return the condition, and require it in a federated computation.",
        )
    if op.name == "sum" and operands[0].dtype.kind in "iu":
        raise type_error(
            "A JAX computation cannot fail, so arrays.sum cannot report that integers overflow.",
            "Add them up in a federated computation, or use jnp.sum, which wraps around.",
        )
    if op.name in ("mix_seed", "random_uniform") and not jax.enable_x64.value:
        raise type_error(f"{op.name} needs 64 bits.", "Make the int64 seed a parameter.")
    return evaluate(op, *map(jnp.asarray, operands))


def evaluate(op: Arithmetic, *operands: Any) -> Any:
    """The result of an operation, where `fails` is false."""
    if op.name in _SPECIAL:
        return _SPECIAL[op.name](op, *operands)
    return getattr(jnp, op.name)(*operands)


def fails(op: Arithmetic, *operands: Any) -> Any:
    """Whether NumPy would raise an error. JAX would go on, with some other value."""
    last = operands[-1]
    match op.name:
        case "require":
            return ~operands[0]
        case "floor_divide" | "remainder" if not is_float(last.dtype):
            return jnp.any(last == 0)
        case "power" if not is_float(last.dtype):
            return jnp.any(last < 0)
        case "sum" if (wide := sums.WideSum(last.dtype)).is_integer:
            terms = wide.widened(by_name(evaluate), last)
            return ~wide.fits(by_name(evaluate), [x.sum(op.integers or None) for x in terms])
        case "take":
            return jnp.any((last < 0) | (last.astype(int) >= jnp.asarray(operands[0].shape[0])))
    return np.False_


def _sum(op: Arithmetic, x: Any) -> Any:
    # XLA adds in a tree, so float32 does not stall. Integers that wrap on the way wrap back.
    dtype = np.promote_types(x.dtype, np.float32) if is_float(x.dtype) else x.dtype
    return jnp.sum(x, op.integers or None, dtype).astype(x.dtype)


def _power(_: Arithmetic, base: Any, exponent: Any) -> Any:
    if is_float(base.dtype):
        return jnp.power(base, exponent)
    result = jnp.ones_like(base * exponent)
    for bit in range(8 * base.dtype.itemsize - 1):  # JAX's own reads six bits of the exponent.
        result, base = jnp.where((exponent >> bit) & 1, result * base, result), base * base
    return result


_SPECIAL: dict[str, Callable[..., Any]] = {
    "power": _power,
    "cast": lambda op, x: x.astype(op.text),
    "sum": _sum,
    "min": lambda op, x: jnp.min(x, op.integers or None, initial=extremes(x.dtype)[1]),
    "max": lambda op, x: jnp.max(x, op.integers or None, initial=extremes(x.dtype)[0]),
    "all": lambda op, x: jnp.all(x, op.integers or None),
    "argmin": lambda _, x: jnp.argmin(x, -1).astype(np.int32),
    "sort": lambda _, x: jnp.sort(x, axis=0),
    "cumsum": lambda _, x: jnp.cumsum(x, 0, np.promote_types(x.dtype, np.float32)).astype(x.dtype),
    "searchsorted": lambda _, *both: jnp.searchsorted(*both).astype(np.int32),
    "length": lambda _, x: jnp.asarray(x.shape[0], np.int32),
    "reshape": lambda op, x: x.reshape(op.integers),
    "take": lambda _, x, indices: jnp.take(x, indices, axis=0, mode="clip"),
    "concatenate": lambda _, *both: jnp.concatenate(both),
    "arange": lambda _, count: jnp.arange(count, dtype=np.int32),
    "mix_seed": lambda _, seed, salt: seeds.mix(seed, salt, jnp),
    "random_uniform": lambda op, seed: seeds.uniform(seed, op.integers, jnp),
    "require": lambda _, condition, x: x,
}
