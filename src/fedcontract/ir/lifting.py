"""Each arithmetic operation, done for many records at once with NumPy.

An operand that *varies* has a first axis with a row for each record, and so has every result. A
rule fails if the operation would fail for any of the records.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs
import numpy as np

from fedcontract.ir import seeds
from fedcontract.ir.arithmetic import ELEMENTWISE, Arithmetic
from fedcontract.ir.shares import Marks, Outer, Shares
from fedcontract.types.algebra import TensorType
from fedcontract.types.parts import Array


def can_lift(op: Arithmetic) -> bool:
    """Whether `lifted` takes this operation. `arange` gives each record a size of its own."""
    return op.name in _RULES


def is_outer(op: Arithmetic, operands: Sequence[TensorType]) -> bool:
    """Whether `lifted` is sure to give an `Outer` for operands of these types."""
    match op.name, [operand.shape for operand in operands]:
        case "multiply" | "matmul", [(_, 1), (1, _)]:
            return operands[0].dtype.kind == "f"
    return False


@np.errstate(all="ignore")
def lifted(op: Arithmetic, operands: Sequence[Array], varying: Sequence[bool]) -> Shares:
    """The operation's result for each record. At least one operand varies."""
    count = len(operands[varying.index(True)])
    # Broadcasting copies nothing, and lets each rule treat all of its operands alike.
    rows = [
        x if varies else np.broadcast_to(x, (count, *x.shape))
        for x, varies in zip(operands, varying, strict=True)
    ]
    return _RULES[op.name](op, *rows)


def marked(
    op: Arithmetic, operands: Sequence[Shares], varying: Sequence[bool], result: TensorType
) -> Marks | None:
    """The result as `Marks`, if the operation makes one-hot tensors or keeps them so."""
    match op.name, operands, varying:
        case "equal", [np.ndarray() as places, np.ndarray(ndim=1) as own], [False, True]:
            if not np.array_equal(places, np.arange(places.size)) or own.dtype.kind != "i":
                return None
            index = np.where((own >= 0) & (own < places.size), own.astype(np.intp), -1)
        case "cast" | "reshape", [Marks() as marks], _:
            index = marks.index
        case "multiply", [Marks(shape=(_, 1)) as down, Marks(shape=(1, width)) as across], _:
            index = down.index * width + across.index
            index[np.minimum(down.index, across.index) < 0] = -1
        case _:
            return None
    return Marks(index, tuple(size or 0 for size in result.shape or ()), result.dtype)


def _elementwise(op: Arithmetic, *rows: Array) -> Array:
    rank = max(x.ndim for x in rows)
    return op.evaluate(*(x[:, *[np.newaxis] * (rank - x.ndim)] for x in rows))


def _multiply(op: Arithmetic, *rows: Array) -> Shares:
    for column, row in rows, rows[::-1]:
        is_row = row.ndim == 2 or (row.ndim == 3 and row.shape[1] == 1)
        if column.ndim == 3 and column.shape[2] == 1 and is_row and row.dtype.kind == "f":
            return Outer(column[:, :, 0], row.reshape(len(row), row.shape[-1]))
    return _elementwise(op, *rows)


def _matmul(op: Arithmetic, left: Array, right: Array) -> Shares:
    if left.shape[2] == right.shape[1] == 1:
        return Outer(left[:, :, 0], right[:, 0, :])
    if left.strides[0] == 0 and right.shape[2] == 1:  # One matrix for all, in a single product.
        return op.evaluate(right[:, :, 0], left[0].T)[:, :, None]
    if right.strides[0] == 0 and left.shape[1] == 1:
        return op.evaluate(left[:, 0, :], right[0])[:, None, :]
    return op.evaluate(left, right)


def _reduce(op: Arithmetic, rows: Array) -> Array:
    axes = [axis + 1 for axis in op.integers] or list(range(1, rows.ndim))
    return attrs.evolve(op, integers=tuple(axes)).evaluate(rows) if axes else rows


def _reshape(op: Arithmetic, rows: Array) -> Array:
    return rows.reshape(len(rows), *rows[0, ...].reshape(op.integers).shape)


def _take(_: Arithmetic, rows: Array, indices: Array) -> Array:
    if np.any(indices < 0):
        raise IndexError(f"index {indices.min()} is negative")
    if np.any(indices >= rows.shape[1]):
        raise IndexError(f"index {indices.max()} is out of bounds for size {rows.shape[1]}")
    if rows.strides[0] == 0:  # One table for all.
        return np.asarray(rows[0].take(indices, axis=0))
    own = np.expand_dims(np.arange(len(rows)), tuple(range(1, indices.ndim)))
    taken: Array = rows[own, indices]
    return taken


def _random_uniform(op: Arithmetic, seed: Array) -> Array:
    return seeds.uniform(seed[:, None], op.integers)


_RULES: dict[str, Callable[..., Shares]] = {
    **dict.fromkeys([*ELEMENTWISE, "mix_seed"], _elementwise),
    **dict.fromkeys(["sum", "min", "max", "all"], _reduce),
    "multiply": _multiply,
    "matmul": _matmul,
    "reshape": _reshape,
    "take": _take,
    "random_uniform": _random_uniform,
    "argmin": Arithmetic.evaluate,
    "sort": lambda _, rows: np.sort(rows, axis=1),
    "length": lambda _, rows: np.full(len(rows), rows.shape[1], np.int32),
    "concatenate": lambda _, *both: np.concatenate(both, axis=1),
    "transpose": lambda _, rows: rows.swapaxes(1, 2),
    "require": lambda op, condition, rows: op.evaluate(condition.all(), rows),
}
