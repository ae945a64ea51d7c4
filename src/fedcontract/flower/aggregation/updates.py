"""Reading clients' models, and their mean, taken one model at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract.executors.remote import UpdateRefused
from fedcontract.flower.aggregation.layouts import Layout
from fedcontract.flower.common.typing import NDArray, NDArrays, Parameters
from fedcontract.types.dtypes import is_real_number, kind_of
from fedcontract.types.npy import view_of


def check_count(count: Any) -> None:
    """Refuse a number of examples that cannot be a weight."""
    if not (is_real_number(count) and 0 <= float(count) < math.inf):
        raise UpdateRefused(f"num_examples must be a number, 0 or more, but is {count!r:.50}.")


def readable(parameters: Parameters) -> NDArrays:
    """Read-only views of a client's arrays."""
    arrays = []
    for position, tensor in enumerate(parameters.tensors):
        try:
            arrays.append(view_of(tensor))
        except ValueError as error:
            raise UpdateRefused(f"Array {position} cannot be read. {error}") from None
    return arrays


def widened(array: NDArray) -> NDArray:
    """A copy in double precision, in which sums neither overflow nor lose small terms."""
    return array.astype(np.promote_types(array.dtype, np.float64))


def narrowed(array: Any, dtype: np.dtype[Any]) -> NDArray:
    """Cast an aggregate back to a dtype. Integers and bools are rounded, with ties to even."""
    if dtype.kind in "iu":
        # In double precision, the largest 64-bit integer rounds up and out of its range.
        array = np.minimum(array, np.floor(np.nextafter(float(np.iinfo(dtype).max) + 1, 0)))
    with np.errstate(over="ignore"):
        return np.asarray(array if kind_of(dtype) in "fc" else np.rint(array)).astype(dtype)


@attrs.define(eq=False)
class RunningMean:
    """The weighted sum of models that have this layout, and the sum of their weights."""

    layout: Layout
    weight: float = 0.0
    sums: NDArrays = attrs.field(factory=list)
    dtypes: list[np.dtype[Any]] = attrs.field(factory=list)

    def add(self, arrays: Sequence[NDArray], weight: float) -> None:
        """Add a model, or refuse it and change nothing. A model of weight 0 is ignored."""
        check_count(weight)
        if weight:
            self.layout.check(arrays)
            terms = [widened(array) for array in arrays]
            with np.errstate(over="ignore", invalid="ignore"):
                for term in terms:
                    term *= float(weight)
            self._include(terms, [array.dtype for array in arrays], float(weight))

    def merge(self, other: RunningMean) -> None:
        """Add all the models of another running mean."""
        if other.weight:
            self._include([total.copy() for total in other.sums], other.dtypes, other.weight)

    def result(self) -> NDArrays | None:
        """The mean, or None if nothing has any weight."""
        if not self.weight:
            return None
        pairs = zip(self.sums, self.dtypes, strict=True)
        return [narrowed(total / self.weight, dtype) for total, dtype in pairs]

    def _include(self, terms: NDArrays, dtypes: Sequence[np.dtype[Any]], weight: float) -> None:
        """Add weighted terms to the sums. The terms are overwritten, and become the new sums."""
        if self.weight:
            dtypes = list(map(np.promote_types, dtypes, self.dtypes))
            with np.errstate(over="ignore", invalid="ignore"):
                terms = [
                    np.add(term, total, out=term if np.can_cast(total.dtype, term.dtype) else None)
                    for term, total in zip(terms, self.sums, strict=True)
                ]
        self.sums, self.dtypes, self.weight = terms, list(dtypes), self.weight + weight
