"""Small operations on structs of tensors that several parts of a round need."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedcontract import arrays


def is_finite(structure: Any) -> Any:
    """Whether no float in a struct is infinite or NaN."""
    floats = [x for x in arrays.flatten(structure) if arrays.type_of(x).dtype.kind == "f"]
    # A sum is several times faster than a test of each element, and is finite only if all are.
    # Half floats are widened first, so that ordinary values cannot overflow it.
    wide = [
        arrays.cast(x, np.float32) if arrays.type_of(x).dtype == np.float16 else x for x in floats
    ]
    checks = [arrays.isfinite(arrays.sum(x)) for x in wide]
    return functools.reduce(operator.and_, checks) if checks else np.True_


def choose(condition: Any, chosen: Any, other: Any) -> Any:
    """One whole struct or the other."""
    return arrays.map_structure(lambda x, y: arrays.where(condition, x, y), chosen, other)


def zero_unless(condition: Any, structure: Any) -> Any:
    """A struct of numbers as it is, or all zeros."""
    return arrays.map_structure(lambda x: arrays.where(condition, x, 0), structure)


def add(left: Any, right: Any) -> Any:
    """The sum of two structs."""
    return arrays.map_structure(operator.add, left, right)


def subtract(left: Any, right: Any) -> Any:
    """The difference of two structs."""
    return arrays.map_structure(operator.sub, left, right)


def picked(tensors: Any, positions: Sequence[int]) -> list[Any]:
    """The tensors at the given positions."""
    return [tensors[position] for position in positions]


def replaced(tensors: Any, positions: Sequence[int], values: Any) -> list[Any]:
    """A list of tensors, with new values at the given positions."""
    changes = dict(zip(positions, values, strict=True))
    return [changes.get(position, tensor) for position, tensor in enumerate(tensors)]
