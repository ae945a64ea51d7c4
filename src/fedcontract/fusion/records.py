"""What backends share when they run a leaf on many records, for `Leaf.for_records`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from fedcontract.ir.shares import Outer, Shares
from fedcontract.types.parts import Array


def lanes_pay(own_bytes: int, shared_bytes: int) -> bool:
    """Whether lanes beat a loop, given the tensors that a record makes and those that all read.

    They save the start of each op and the reading of the weights, but half of them may be padding.
    """
    return own_bytes <= 2**17 + shared_bytes // 2


def replaced(parts: Sequence[Any], varying: Sequence[bool], own: Iterable[Any]) -> list[Any]:
    """A leaf's parts, with `own` in place of those that vary."""
    rest = iter(own)
    return [next(rest) if varies else part for part, varies in zip(parts, varying, strict=True)]


def as_shares(arrays: Iterable[Array], widths: Sequence[int]) -> list[Shares]:
    """A leaf's results, each from one array or, if its width is 2, from two factors."""
    rest = iter(arrays)
    return [next(rest) if width == 1 else _outer(next(rest), next(rest)) for width in widths]


def _outer(left: Array, right: Array) -> Outer:
    return Outer(left.reshape(len(left), -1), right.reshape(len(right), -1))
