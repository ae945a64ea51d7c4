"""Functions of trees: lists, dicts and other structs of tensors, such as a model's weights.

A traced tree has `+`, `-`, `*` and `/` already, with another tree or with a number.

>>> vector = fc.TensorType(np.float32, [2])
>>> @fc.federated_computation([vector, vector], [vector, vector])
... def squared_distance(one, other):
...     return fc.learning.trees.squared_norm(one - other)
>>> print(squared_distance([[1.0, 2.0], [3.0, 4.0]], [[1.0, 0.0], [0.0, 4.0]]))
13.0
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedcontract import arrays
from fedcontract.aggregators.norms import widened
from fedcontract.tracing.value import is_same
from fedcontract.types.dtypes import is_float

__all__ = ["choose", "dot", "is_finite", "squared_norm", "zero_unless", "zeros_like"]


def zeros_like(tree: Any) -> Any:
    """A tree of constant zeros, with the dtypes and shapes of the given one."""
    return arrays.map_structure(lambda x: arrays.full_like(x, 0), tree)


def dot(left: Any, right: Any) -> Any:
    """The inner product of two trees, in their widest dtype and at least in float32."""
    dtypes = [arrays.type_of(x).dtype for x in arrays.flatten((left, right))]
    wide = np.result_type(np.float32, *(dtype for dtype in dtypes if is_float(dtype)))
    sums = arrays.map_structure(
        lambda x, y: arrays.sum(arrays.cast(x, wide) * arrays.cast(y, wide)), left, right
    )
    return functools.reduce(operator.add, arrays.flatten(sums), np.zeros((), wide))


def squared_norm(tree: Any) -> Any:
    """The sum of the squares of all the elements in a tree."""
    return dot(tree, tree)


def is_finite(tree: Any) -> Any:
    """Whether no float in a tree is infinite or NaN."""
    floats = [x for x in arrays.flatten(tree) if is_float(arrays.type_of(x).dtype)]
    # A sum is several times faster than a test of each element, and is finite only if all are.
    # Half floats are widened first, so that ordinary values cannot overflow it.
    checks = [arrays.isfinite(arrays.sum(x)) for x in map(widened, floats)]
    return functools.reduce(operator.and_, checks) if checks else np.True_


def choose(condition: Any, chosen: Any, other: Any) -> Any:
    """The tree `chosen` if a scalar condition holds, and the tree `other` if it does not."""

    def one(x: Any, y: Any) -> Any:
        # A tensor that is in both, such as a frozen weight, is not copied.
        return x if is_same(x, y) else arrays.where(condition, x, y)

    return arrays.map_structure(one, chosen, other)


def zero_unless(condition: Any, tree: Any) -> Any:
    """A tree of numbers if a scalar condition holds, and zeros if it does not."""

    def zeroed(x: Any) -> Any:
        return arrays.where(condition, x, False if arrays.type_of(x).dtype == bool else 0)

    return arrays.map_structure(zeroed, tree)


def picked(tensors: Any, positions: Sequence[int]) -> list[Any]:
    """The tensors at the given positions."""
    return [tensors[position] for position in positions]


def replaced(tensors: Any, positions: Sequence[int], values: Any) -> list[Any]:
    """A list of tensors, with new values at the given positions."""
    changes = dict(zip(positions, values, strict=True))
    return [changes.get(position, tensor) for position, tensor in enumerate(tensors)]
