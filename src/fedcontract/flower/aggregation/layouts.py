"""What a client's model must look like to be aggregated with the others."""

from __future__ import annotations

import collections
import functools
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import attrs
import numpy as np

from fedcontract.executors.remote import UpdateRefused
from fedcontract.flower.aggregation.models import Model, Shape, blocks, is_blank, is_numeric
from fedcontract.flower.common.typing import NDArray
from fedcontract.flower.tensors import Tensor
from fedcontract.types.dtypes import is_float, kind_of

# Where an array is not finite: the compressed `_kinds` of each block, or b"" for a finite block.
Marks = tuple[bytes, ...]
_Vote = TypeVar("_Vote")


def _items(table: Mapping[Any, Any]) -> frozenset[tuple[Any, Any]]:
    return frozenset(table.items())


@attrs.frozen(cache_hash=True)
class Layout:
    """All that decides whether a model is accepted. The order of its arrays is no part of it.

    `masks` has each array with infinities that the server's model lacks and that may be there on
    purpose. `fault` says why the model cannot be accepted, whatever the other clients send.
    """

    shapes: Mapping[Any, Shape] = attrs.field(eq=_items)
    masks: Mapping[Any, Marks] = attrs.field(factory=dict, eq=_items)
    fault: str = ""

    def check(self, found: Layout) -> None:
        """Refuse a model that has other keys or shapes, or is not finite where it must be."""
        if found.shapes != self.shapes:
            raise UpdateRefused(_difference(found.shapes, self.shapes))
        if found.fault:
            raise UpdateRefused(found.fault)
        for key, marks in found.masks.items():
            if key not in self.masks or not _is_within(marks, self.masks[key]):
                raise UpdateRefused(_not_finite(key))


class Reference:
    """The server's model, if it has one, against which the clients' models are judged."""

    def __init__(self, model: Model | None) -> None:
        self.model = model or {}
        self.layout = Layout(_shapes(self.model))

    def check(self, model: Model) -> None:
        """Refuse a model unless it has the layout of the server's."""
        self.layout.check(self.layout_of(model))

    def layout_of(self, model: Model) -> Layout:
        """The layout of a client's model."""
        masks, faults = {}, []
        for key, tensor in model.items():
            if not is_numeric(tensor):
                faults.append(f"Array {key!r} has the dtype {tensor.dtype}, which is no number.")
            elif not _is_finite(tensor):
                known = self.model[key] if self.layout.shapes.get(key) == tensor.shape else None
                if known is not None and key in self._marks:
                    if is_float(tensor.dtype) and _is_within(_marks(tensor), self._marks[key]):
                        continue
                elif _may_be_a_mask(tensor, known):
                    masks[key] = _marks(tensor)
                    continue
                faults.append(_not_finite(key))
        return Layout(_shapes(model), masks, faults[0] if faults else "")

    def agreed_layout(
        self, votes: Mapping[Layout, int], backers: int, *, may_be_one: bool
    ) -> Layout | None:
        """The layout that the clients' models must have, or None if it cannot be decided.

        It is the server's, unless a majority of the clients shows its model to be a placeholder.
        `backers` have trained that model, and not just returned it. One client alone is a majority
        only with `may_be_one`, or if the server has no model.
        """
        least, own = 1 if may_be_one or not self.model else 2, _items(self.layout.shapes)
        shapes, count = _majority(((_items(x.shapes), n) for x, n in votes.items()), least)
        if shapes is None and votes and not self.model:
            return None
        if shapes is None or (
            shapes != own and backers and not (count > backers + 1 and is_blank(self.model))
        ):
            shapes = own
        alike = {x: n for x, n in votes.items() if _items(x.shapes) == shapes}
        masks = {
            key: marks
            for key in {key for x in alike for key in x.masks}
            if (marks := _majority(((x.masks.get(key), n) for x, n in alike.items()), least)[0])
        }
        return Layout(dict(shapes), masks)

    @functools.cached_property
    def _marks(self) -> dict[Any, Marks]:
        """Where the server's model holds infinities or NaNs on purpose, as a mask does."""
        floats = {key: tensor for key, tensor in self.model.items() if is_float(tensor.dtype)}
        return {key: _marks(tensor) for key, tensor in floats.items() if not _is_finite(tensor)}


def _majority(votes: Iterable[tuple[_Vote, int]], least: int) -> tuple[_Vote | None, int]:
    counts = collections.Counter[_Vote]()
    for vote, count in votes:
        counts[vote] += count
    winners = (x for x in counts.most_common(1) if x[1] >= least and 2 * x[1] > counts.total())
    return next(winners, (None, 0))


def _difference(found: Mapping[Any, Shape], wanted: Mapping[Any, Shape]) -> str:
    if found.keys() == wanted.keys():
        key = next(key for key in found if found[key] != wanted[key])
        return f"Array {key!r} has the shape {found[key]}, but the model's has {wanted[key]}."
    if isinstance(key := min(found.keys() ^ wanted.keys()), int):
        return f"It has {len(found)} arrays, but the model has {len(wanted)}."
    if key in wanted:
        return f"It lacks the model's array {key!r}."
    return f"It has an array {key!r:.100}, which the model lacks."


def _not_finite(key: Any) -> str:
    return f"Array {key!r} holds a NaN or an infinity."


def _is_finite(tensor: Tensor) -> bool:
    return kind_of(tensor.dtype) in "biu" or all(np.isfinite(x).all() for x in blocks(tensor))


def _may_be_a_mask(tensor: Tensor, known: Tensor | None) -> bool:
    """Whether an array's infinities look like a mask, and not like divergence."""
    if not is_float(tensor.dtype) or any(np.isnan(x).any() for x in blocks(tensor)):
        return False
    has_numbers = any(np.isfinite(x).any() for x in blocks(tensor))
    is_negative = not any((x == np.inf).any() for x in blocks(tensor))
    if known is None:
        return has_numbers or is_negative
    # Where the server's own array has a say, only its zeros may stand for some -inf.
    pairs = zip(blocks(tensor), blocks(known), strict=True)
    return has_numbers and is_negative and not any(own[np.isinf(x)].any() for x, own in pairs)


def _marks(tensor: Tensor) -> Marks:
    kinds = map(_kinds, blocks(tensor))
    return tuple(zlib.compress(x.tobytes(), 1) if x.any() else b"" for x in kinds)


def _kinds(block: NDArray) -> NDArray:
    """For each entry: 0 if it is finite, 1 for inf, -1 for -inf and 2 for NaN."""
    kinds: NDArray = np.int8(2) * np.isnan(block) + (block == np.inf) - (block == -np.inf)
    return kinds


def _is_within(marks: Marks, allowed: Marks) -> bool:
    for own, other in zip(marks, allowed, strict=True):
        if own and own != other:
            if not other:
                return False
            found, known = (np.frombuffer(zlib.decompress(x), np.int8) for x in (own, other))
            if ((found != 0) & (found != known)).any():
                return False
    return True


def _shapes(model: Model) -> dict[Any, Shape]:
    return {key: tensor.shape for key, tensor in model.items()}
