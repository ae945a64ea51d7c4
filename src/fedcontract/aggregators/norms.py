"""The size of a whole struct of float tensors, and scaling it down to a bound."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from fedcontract import arrays


def global_norm(value: Any, order: float = 2.0, dtype: Any = np.float32) -> Any:
    """The L1, L2 or max norm of all the tensors together. It is finite only if they all are."""
    zero = np.zeros((), dtype)
    if order == math.inf:
        peaks = [arrays.max(arrays.abs(widened(x))) for x in arrays.flatten(value)]
        return functools.reduce(arrays.maximum, [arrays.cast(x, dtype) for x in peaks], zero)
    tensors = [widened(x, dtype) for x in arrays.flatten(value)]
    sums = [arrays.sum(x * x if order == 2 else arrays.abs(x)) for x in tensors]
    total = functools.reduce(operator.add, [arrays.cast(x, dtype) for x in sums], zero)
    return arrays.sqrt(total) if order == 2 else total


def clipped_by_norm(value: Any, norm: Any, bound: Any) -> tuple[Any, Any]:
    """Scale a value with the L2 norm `norm` down to a float32 `bound`, and tell if it was changed.

    If the norm is not finite, no factor brings the value within the bound, so it becomes zeros.
    """
    is_above = arrays.cast(norm, np.float32) > bound
    scale = arrays.where(is_above, arrays.cast(bound, arrays.type_of(norm).dtype) / norm, 1.0)
    is_finite = arrays.isfinite(norm)

    def clipped(x: Any) -> Any:
        # With zeros of the full shape TensorFlow picks a tensor, instead of going through elements.
        return arrays.where(is_finite, times(x, scale), arrays.full_like(x, 0))

    return arrays.map_structure(clipped, value), is_above | ~is_finite


def times(x: Any, factor: Any) -> Any:
    """A float tensor times a scalar of any real dtype, in the tensor's dtype."""
    wide = widened(x)
    product = wide * arrays.cast(factor, arrays.type_of(wide).dtype)
    return arrays.cast(product, arrays.type_of(x).dtype)


def widened(x: Any, least: Any = np.float32) -> Any:
    """A float tensor cast up to the dtype `least`, since sums and squares overflow a float16."""
    return arrays.cast(x, np.promote_types(arrays.type_of(x).dtype, least))
