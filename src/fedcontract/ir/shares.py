"""What a group of records adds to one tensor of a record sum: their norms, total and counts.

All of it is worked out in float64, so that rounding cannot carry one record past its clip.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract.types.parts import Array

_CACHED = 1 << 16  # Numbers that are converted to float64 at a time.
_JOINED = 1 << 18  # Numbers that are enough for one group.
# More than the squares of a factor can lose by underflow, which the other factor may magnify.
_UNDERFLOW = 1e-300


@attrs.frozen(eq=False)
class Outer:
    """For each record, the matrix `left[record, :, None] * right[record, None, :]`.

    The gradient of a dense layer has this form, and so has a row's term of X'WX. Its norm and its
    sum come from the factors, without a matrix for each record (Goodfellow, 2015).
    """

    left: Array
    right: Array

    def __getitem__(self, records: Any) -> Outer:
        return Outer(self.left[records], self.right[records])


@attrs.frozen(eq=False)
class Marks:
    """For each record, a tensor of zeros with a 1 at a flat `index`, or with none if that is -1.

    A record's term in a table of counts has this form. Its sum takes no pass over the zeros.
    """

    index: Array
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, records: Any) -> Marks:
        return attrs.evolve(self, index=self.index[records])


# An array has a row for each record. A noisy sum has no `Marks`.
Shares = Array | Outer | Marks


def dense(shares: Shares) -> Array:
    """The shares as one array."""
    if isinstance(shares, Marks):
        rows = np.arange(math.prod(shares.shape)) == shares.index[:, None]
        return np.asarray(rows, shares.dtype).reshape(len(shares), *shares.shape)
    if not isinstance(shares, Outer):
        return shares
    with np.errstate(all="ignore"):
        product: Array = shares.left[:, :, None] * shares.right[:, None, :]
    return product


def squared_norms(shares: Shares) -> Array:
    """The square of each record's L2 norm. It is not finite if the record's share is not."""
    if isinstance(shares, Outer):
        left, right = squared_norms(shares.left), squared_norms(shares.right)
        return (left + _UNDERFLOW) * (right + _UNDERFLOW)
    if isinstance(shares, Marks):
        return np.where(shares.index < 0, 0.0, 1.0)
    norms = np.empty(len(shares))
    for records, rows in _in_float64(shares):
        norms[records] = np.einsum("ij,ij->i", rows, rows)
    return norms


def total(shares: Shares, weights: Array) -> Array:
    """The sum of the shares with a weight for each, as a vector."""
    if isinstance(shares, Outer):
        product: Array = (shares.left * weights[:, None]).T @ shares.right.astype(np.float64)
        return product.reshape(-1)
    if isinstance(shares, Marks):
        return np.bincount(shares.index + 1, weights, math.prod(shares.shape) + 1)[1:]
    result = np.zeros(math.prod(shares.shape[1:]))
    for records, rows in _in_float64(shares):
        result += weights[records] @ rows
    return result


def contributors(shares: Shares) -> Array:
    """For each element of the total, how many records add something other than zero to it."""
    if isinstance(shares, Outer):
        is_finite = np.isfinite(shares.left).all(axis=1) & np.isfinite(shares.right).all(axis=1)
        usual = shares if is_finite.all() else shares[is_finite]
        counts = total(Outer(usual.left != 0, usual.right != 0), np.ones(len(usual.left)))
        for record in np.flatnonzero(~is_finite):  # Zero times such a number is not zero.
            counts += contributors(dense(shares[record : record + 1]))
        return counts
    if isinstance(shares, Marks):
        return total(shares, np.ones(len(shares)))
    return np.asarray(np.count_nonzero(_as_rows(shares), axis=0))


def joined(groups: Iterable[Sequence[Shares]]) -> Iterator[Sequence[Shares]]:
    """The same shares in fewer groups, since each total costs a pass over the whole tensor."""
    held, size = list[Sequence[Shares]](), 0
    for group in groups:
        held.append(group)
        size += sum(map(_size, group))
        if size >= _JOINED:
            yield list(map(_concatenated, zip(*held, strict=True)))
            held, size = [], 0
    if held:
        yield list(map(_concatenated, zip(*held, strict=True)))


def _size(shares: Any) -> int:
    return int(shares.left.size + shares.right.size if isinstance(shares, Outer) else shares.size)


def _concatenated(pieces: Sequence[Any]) -> Shares:
    """The pieces come from one function, so either all are `Outer` or none is."""
    if len(pieces) == 1:
        only: Shares = pieces[0]
        return only
    if isinstance(pieces[0], Outer):
        lefts, rights = [x.left for x in pieces], [x.right for x in pieces]
        return Outer(np.concatenate(lefts), np.concatenate(rights))
    return np.concatenate(pieces)


def _in_float64(shares: Array) -> Iterator[tuple[slice, Array]]:
    rows = _as_rows(shares)
    step = max(1, _CACHED // max(1, rows.shape[1]))
    for start in range(0, len(rows), step):
        records = slice(start, start + step)
        yield records, rows[records].astype(np.float64, copy=False)


def _as_rows(shares: Array) -> Array:
    return shares.reshape(len(shares), math.prod(shares.shape[1:]))
