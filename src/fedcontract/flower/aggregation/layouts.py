"""What a client's model must look like to be averaged with the others."""

from __future__ import annotations

import collections
import zlib
from collections.abc import Mapping, Sequence
from typing import TypeVar

import attrs
import numpy as np

from fedcontract.executors.remote import UpdateRefused
from fedcontract.flower.common.typing import NDArray, NDArrays, Parameters
from fedcontract.types.dtypes import is_float, kind_of
from fedcontract.types.npy import view_of

Shapes = tuple[tuple[int, ...], ...]
_Vote = TypeVar("_Vote")


class LayoutMismatch(UpdateRefused):
    """A model does not have the layout. If most clients agree, it is the layout that is wrong."""


@attrs.frozen
class Layout:
    """A model's shapes, and where it holds infinities or NaNs on purpose, as a mask does.

    `marks` has the `_marks` of each such array, by its position.
    """

    shapes: Shapes
    marks: Mapping[int, bytes] = attrs.field(factory=dict)

    @classmethod
    def of(cls, arrays: Sequence[NDArray]) -> Layout:
        """The layout of a model that is known to be sound."""
        marks = {at: _marks(array) for at, array in enumerate(arrays) if _has_marks(array)}
        return cls(_shapes(arrays), marks)

    def check(self, arrays: Sequence[NDArray]) -> None:
        """Refuse arrays that have other shapes, or are not finite where the model is."""
        if len(arrays) != len(self.shapes):
            raise LayoutMismatch(
                f"It has {len(arrays)} arrays, but the model has {len(self.shapes)}."
            )
        for at, (array, shape) in enumerate(zip(arrays, self.shapes, strict=True)):
            if array.shape != shape:
                raise LayoutMismatch(
                    f"Array {at} has the shape {array.shape}, but the model's has {shape}."
                )
            if kind_of(array.dtype) not in "biufc":
                raise UpdateRefused(f"Array {at} has the dtype {array.dtype}, which is no number.")
            if not np.isfinite(array).all() and not self._allows(at, array):
                refusal = LayoutMismatch if _may_be_a_mask(array) else UpdateRefused
                raise refusal(f"Array {at} holds a NaN or an infinity.")

    def _allows(self, position: int, array: NDArray) -> bool:
        if position not in self.marks or not is_float(array.dtype):
            return False
        found, known = _kinds(array), np.frombuffer(zlib.decompress(self.marks[position]), np.int8)
        return bool(((found == 0) | (found == known)).all())


def arrays_of(parameters: Parameters | None) -> NDArrays | None:
    """Views of a model's arrays, or None if it has none or is in a custom format."""
    try:
        return [view_of(tensor) for tensor in getattr(parameters, "tensors", ())] or None
    except ValueError:
        return None


def shapes_of(parameters: Parameters | None) -> Shapes | None:
    """The shapes of a model's arrays, or None if `arrays_of` cannot read them."""
    return None if (arrays := arrays_of(parameters)) is None else _shapes(arrays)


def is_blank(arrays: Sequence[NDArray]) -> bool:
    """Whether a model holds only zeros, so that nothing is lost if it is replaced."""
    return not any(kind_of(array.dtype) in "biufc" and array.any() for array in arrays)


def agreed_layout(
    models: Sequence[NDArrays], known: NDArrays | None, *, may_be_one: bool = False
) -> Layout | None:
    """The layout that the clients' models must have, or None if it cannot be decided.

    It is the layout of `known`, the server's model, unless a majority of the clients shows that
    model to be a placeholder. One client alone is a majority only with `may_be_one`, or if the
    server has no model.
    """
    least = 1 if may_be_one or known is None else 2
    own = Layout(()) if known is None else Layout.of(known)
    votes = [_shapes(model) for model in models]
    shapes = _majority(votes, least)
    if known is not None and shapes not in (None, own.shapes):
        # A client that has trained the server's model speaks for it. One that returns it does not.
        backers = sum(_shapes(x) == own.shapes and not _is_same(x, known) for x in models)
        if backers and not (is_blank(known) and votes.count(shapes) > backers + 1):
            shapes = own.shapes
    if shapes is None:
        if known is None and votes:
            return None
        shapes = own.shapes
    alike, marks = [model for model in models if _shapes(model) == shapes], {}
    for at, shape in enumerate(shapes):
        is_known = own.shapes[at : at + 1] == (shape,)
        if is_known and at in own.marks:
            marks[at] = own.marks[at]
        elif mask := _majority(
            [_mask(model[at], known[at] if known and is_known else None) for model in alike], least
        ):
            marks[at] = mask
    return Layout(shapes, marks)


def _majority(votes: Sequence[_Vote], least: int) -> _Vote | None:
    counts = collections.Counter(votes).items()
    return next((vote for vote, count in counts if count >= least and 2 * count > len(votes)), None)


def _mask(array: NDArray, known: NDArray | None) -> bytes | None:
    """An array's marks if its infinities look like a mask and not like divergence, or None."""
    if not (_has_marks(array) and _may_be_a_mask(array)):
        return None
    # Where the server's own array has a say, only its zeros may stand for some -inf.
    is_new = known is not None and (
        known[~np.isfinite(array)].any() or (array == np.inf).any() or np.isinf(array).all()
    )
    return None if is_new else _marks(array)


def _may_be_a_mask(array: NDArray) -> bool:
    if not is_float(array.dtype) or np.isnan(array).any():
        return False
    return bool(np.isfinite(array).any() or (array == -np.inf).all())


def _has_marks(array: NDArray) -> bool:
    return is_float(array.dtype) and not np.isfinite(array).all()


def _marks(array: NDArray) -> bytes:
    """An array's `_kinds`, compressed so that they can travel with each partial sum."""
    return zlib.compress(_kinds(array).tobytes(), 1)


def _kinds(array: NDArray) -> NDArray:
    """For each entry: 0 if it is finite, 1 for inf, -1 for -inf and 2 for NaN."""
    flat = array.reshape(-1)
    kinds: NDArray = np.int8(2) * np.isnan(flat) + (flat == np.inf) - (flat == -np.inf)
    return kinds


def _shapes(arrays: Sequence[NDArray]) -> Shapes:
    return tuple(array.shape for array in arrays)


def _is_same(model: NDArrays, known: NDArrays) -> bool:
    return all(map(np.array_equal, model, known))
