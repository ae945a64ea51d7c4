"""The size of a whole struct of float tensors, and scaling it down to a bound."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from fedcontract import arrays

NORM_ORDERS = (1.0, 2.0, math.inf)


def global_norm(value: Any, order: float = 2.0) -> Any:
    """The float32 norm of all the tensors together. It is not finite if one of them is not."""
    if order not in NORM_ORDERS:
        raise ValueError(f"The order of a norm must be 1, 2 or infinity, but got {order!r}.")
    tensors = [widened(x) for x in arrays.flatten(value)]
    if order == 2:
        return arrays.sqrt(_total([arrays.sum(x * x) for x in tensors]))
    if order == 1:
        return _total([arrays.sum(arrays.abs(x)) for x in tensors])
    peaks = [arrays.cast(arrays.max(arrays.abs(x)), np.float32) for x in tensors]
    return functools.reduce(arrays.maximum, peaks, np.float32(0))


def clipped_by_norm(value: Any, norm: Any, bound: Any) -> tuple[Any, Any]:
    """A value of a known L2 norm, scaled to at most `bound`, and whether it was longer.

    Scaling cannot mend a value that is not finite: the result is then not finite either.
    """
    was_clipped = norm > bound
    scale = arrays.where(was_clipped, bound / norm, 1.0)
    return arrays.map_structure(lambda x: times(x, scale), value), was_clipped


def times(x: Any, factor: Any) -> Any:
    """A float tensor times a scalar of any real dtype, in the tensor's dtype."""
    wide = widened(x)
    product = wide * arrays.cast(factor, arrays.type_of(wide).dtype)
    return arrays.cast(product, arrays.type_of(x).dtype)


def widened(x: Any) -> Any:
    """A float tensor in at least float32, since sums and squares soon overflow a float16."""
    return arrays.cast(x, np.promote_types(arrays.type_of(x).dtype, np.float32))


def _total(scalars: list[Any]) -> Any:
    return functools.reduce(
        operator.add, [arrays.cast(x, np.float32) for x in scalars], np.float32(0)
    )
