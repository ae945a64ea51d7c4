"""All the secure sums of an exchange as one vector, each under a modulus of its own."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedcontract.compiler.plan import Aggregate, Slot
from fedcontract.ir.failures import ComputationError
from fedcontract.types.algebra import TensorType
from fedcontract.types.parts import Array, tensor_types


class Layout:
    """Where each sum lies in the vector. It has the fewest bytes that hold its greatest total."""

    def __init__(self, sums: Sequence[Aggregate], values: Mapping[Slot, Any], cohort: int) -> None:
        self._sums = sums
        self._shapes: list[Any] = [tensor_types(x.inputs[0].type)[0].shape for x in sums]
        self._widths = [_width(int(np.max(values[x.bounds[0]], initial=0)), cohort) for x in sums]
        stops = list(itertools.accumulate(map(math.prod, self._shapes), initial=0))
        self._places = list(itertools.starmap(slice, itertools.pairwise(stops)))
        self.size = stops[-1]

    @property
    def types(self) -> list[TensorType]:
        """The types in which a masked vector travels: a row of bytes for each number."""
        pairs = zip(self._shapes, self._widths, strict=True)
        return [TensorType(np.uint8, (math.prod(shape), width)) for shape, width in pairs]

    def vector(self, values: Mapping[Slot, Any]) -> Array:
        """One client's terms of all the sums, laid end to end."""
        pairs = zip(self._sums, self._shapes, strict=True)
        # A leaf may give another shape than it declares, and its numbers must not shift the rest.
        terms = [np.reshape(values[x.inputs[0]], math.prod(shape)) for x, shape in pairs]
        return np.concatenate(terms).astype(np.uint64)

    def packed(self, vector: Array) -> list[Array]:
        """A vector as it travels: for each sum, the low bytes of its numbers."""
        rows = vector.astype("<u8", copy=False).view(np.uint8).reshape(-1, 8)
        return [rows[at, :width] for at, width in zip(self._places, self._widths, strict=True)]

    def unpacked(self, packed: Sequence[Array]) -> Array:
        """The vector that has travelled as these low bytes."""
        rows = np.zeros((self.size, 8), np.uint8)
        for at, width, low in zip(self._places, self._widths, packed, strict=True):
            rows[at, :width] = low
        return rows.reshape(-1).view("<u8")

    def totals(self, vector: Array) -> dict[Slot, Array]:
        """The total of each sum. A total beyond int64 turns negative, as in a simulation."""
        reduced = self.unpacked(self.packed(vector)).astype(np.int64)
        triples = zip(self._sums, self._places, self._shapes, strict=True)
        return {x.outputs[0]: reduced[at].reshape(shape) for x, at, shape in triples}


def _width(bound: int, cohort: int) -> int:
    if bound * cohort >= 2**64:
        raise ComputationError(
            f"A secure sum of {cohort:,} clients' values up to {bound:,} could pass 64 bits. "
            "Lower its bound."
        )
    return max(1, math.ceil((bound * cohort).bit_length() / 8))
