"""Sums that neither wrap around nor stall, in arithmetic that any framework can do.

Terms are added up in wider tensors, and only the total is brought back to their dtype. So no order
or grouping of the terms decides whether an integer sum fits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

# `apply(name, *operands, text="")` does the operation of that name. An operand may be an array.
Apply = Callable[..., Any]

_INT64 = np.dtype(np.int64)
# No dtype is wider than 64 bits, so such an integer is added as two digits of this base.
_BASE = np.asarray(2**32, _INT64)


@attrs.frozen
class WideSum:
    """How terms of a dtype are added up. Floats get at least the precision of `least_float`."""

    dtype: np.dtype[Any]
    least_float: type[np.floating[Any]] = np.float32

    @property
    def is_integer(self) -> bool:
        """Whether the total is exact, and may therefore not fit."""
        return self.dtype.kind in "iu"

    @property
    def dtypes(self) -> list[np.dtype[Any]]:
        """The dtypes of the tensors that hold a partial sum."""
        if self.is_integer:
            return [_INT64] * (2 if self.dtype.itemsize == 8 else 1)
        return [np.promote_types(self.dtype, self.least_float)]

    @property
    def overflow(self) -> str:
        """The error message for a total that does not fit."""
        wider = "float64" if self.dtype.itemsize == 8 else "int64"
        return (
            f"The sum overflows: its total does not fit in {self.dtype}. "
            f"Cast the terms to {wider} first."
        )

    def widened(self, apply: Apply, term: Any) -> list[Any]:
        """A term as a partial sum. Partial sums are added tensor by tensor."""
        wide = _cast(apply, term, self.dtype, self.dtypes[0])
        if len(self.dtypes) == 1:
            return [wide]
        high = apply("floor_divide", wide, _BASE)
        if self.dtype.kind == "u":  # The cast made the upper half of the range negative.
            high = apply("remainder", high, _BASE)
        return [high, apply("remainder", wide, _BASE)]

    def fits(self, apply: Apply, partial: Sequence[Any]) -> Any:
        """Whether every element of an integer total lies in the range of the dtype."""
        top, dtype = partial[0], str(self.dtype)
        if len(partial) == 2:
            top = apply("add", top, apply("floor_divide", partial[1], _BASE))
            dtype = dtype.replace("64", "32")
        restored = apply("cast", apply("cast", top, text=dtype), text="int64")
        return apply("all", apply("equal", top, restored))

    def narrowed(self, apply: Apply, partial: Sequence[Any]) -> Any:
        """The total in the terms' dtype. An integer that does not fit fails the step."""
        total = partial[0]
        if len(partial) == 2:
            total = apply("add", apply("multiply", total, _BASE), partial[1])
        if self.is_integer:
            total = apply("require", self.fits(apply, partial), total, text=self.overflow)
        return _cast(apply, total, self.dtypes[0], self.dtype)


def over_sequence(dtype: np.dtype[Any]) -> WideSum:
    """The sum of a sequence, which may be long enough for a float32 to stall."""
    return WideSum(dtype, np.float64)


def over_axes(dtype: np.dtype[Any], axes: Sequence[int]) -> WideSum:
    """The sum within a tensor. Frameworks add a whole one in a tree, but rows one by one."""
    return over_sequence(dtype) if axes else WideSum(dtype)


def _cast(apply: Apply, tensor: Any, source: np.dtype[Any], target: np.dtype[Any]) -> Any:
    return tensor if source == target else apply("cast", tensor, text=str(target))
