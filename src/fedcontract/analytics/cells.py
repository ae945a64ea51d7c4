"""Arithmetic on one record, from which the terms of record sums are built."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike

from fedcontract import arrays

_FEW = 16


def is_known(x: Any) -> Any:
    """Elementwise, whether a float is not NaN, which stands for a gap or a withheld sum."""
    return arrays.equal(x, x)


def or_zero(x: Any) -> Any:
    """Floats with 0 in the place of NaN."""
    return arrays.where(is_known(x), x, 0)


def one_hot(index: Any, size: int) -> Any:
    """A float64 vector with a 1 at an int32 index. It is all zeros if the index is outside it."""
    return arrays.cast(arrays.equal(np.arange(size, dtype=np.int32), index), np.float64)


def outer(left: Any, right: Any) -> Any:
    """The outer product of two vectors, which a record sum adds up without forming it."""
    return arrays.reshape(left, [-1, 1]) * arrays.reshape(right, [1, -1])


def stacked(parts: Sequence[Any]) -> Any:
    """The elements of some tensors as one vector, joined by halves to save copies."""
    if len(parts) == 1:
        return arrays.reshape(parts[0], [-1])
    half = len(parts) // 2
    return arrays.concatenate(stacked(parts[:half]), stacked(parts[half:]))


def position_among(edges: ArrayLike, x: Any) -> Any:
    """How many of some sorted constants are at most `x`, as int32, by bisection. NaN gives 0."""
    known = np.asarray(edges)
    steps = len(known).bit_length()
    padded = np.pad(known, (1, 2**steps - 1 - len(known)), mode="edge")
    position: Any = np.int32(0)
    for step in reversed(range(steps)):
        further = position + np.int32(2**step)
        position = arrays.where(arrays.take(padded, further) <= x, further, position)
    return arrays.minimum(position, len(known))


def looked_up(table: dict[Any, int], x: Any, default: int) -> Any:
    """The int32 that a table has for a number, or a default. The keys have the number's dtype."""
    if not table:
        return arrays.where(is_known(x), np.int32(default), np.int32(default))
    keys = np.array(sorted(table), arrays.type_of(x).dtype)
    position = arrays.maximum(position_among(keys, x) - 1, 0)
    found = arrays.take(np.array([table[key] for key in sorted(table)], np.int32), position)
    return arrays.where(arrays.equal(arrays.take(keys, position), x), found, default)


@attrs.frozen
class Tally:
    """Counts of records in `size` cells.

    Many cells are laid out as a square, so that a record's mark takes only two short vectors.
    """

    size: int

    def mark(self, cell: Any) -> Any:
        """A record's term, which counts it in one cell, or in none if `cell` is negative."""
        if self.size <= _FEW:
            return one_hot(cell, self.size)
        width = math.isqrt(self.size - 1) + 1
        return outer(one_hot(cell // width, -(-self.size // width)), one_hot(cell % width, width))

    def mark_in(self, group: Any, place: Any, places: int) -> Any:
        """A record's term, if each group has so many places. A negative one counts nowhere."""
        return self.mark(arrays.where(arrays.minimum(group, place) < 0, -1, group * places + place))

    def counts(self, marks: Any) -> Any:
        """The sum of the marks, as a vector with a count for each cell."""
        if self.size <= _FEW:
            return marks
        return arrays.take(arrays.reshape(marks, [-1]), np.arange(self.size, dtype=np.int32))
