"""What a site says about where its values lie: counts in halves of halves of a range.

A site says how many of its rows lie below a point only if the rows on each side, up to the next
such point, are none or enough for a count that it does not withhold. So all that it sends, in any
number of rounds, follows from one partition of its rows into cells of that size, and no search can
narrow on one person. For a point inside a cell it sends the counts at the cell's ends. Each site
cuts as finely as its own rows allow, so a small site holds back no other.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import attrs
import numpy as np

from fedcontract import arrays
from fedcontract.analytics.cells import Tally, is_known, or_zero, stacked
from fedcontract.types.parts import Array


class _Span(NamedTuple):
    """What a site knows of its rows before and in each of some intervals."""

    before: Any
    inside: Any
    # The numbers of rows below the nearest points so far at which it has given that number.
    least: Any
    most: Any
    # Those below the interval's own ends, if each cell's rows were all in its densest part.
    first: Any
    last: Any


@attrs.define(eq=False)
class Ranges:
    """A range for each group of each column in turn, and the parts of them that are halved.

    The parts of one depth are numbered from left to right, through all ranges. So the halves of
    part k are 2k and 2k + 1. The outermost parts also hold all that lies beyond their range.
    """

    start: Array
    width: Array
    groups: int
    halved: list[Array] = attrs.Factory(list)

    def halve(self, depth: int, parts: Array, times: int) -> None:
        """Halve some parts of a depth, then their halves, and so on."""
        for level in range(depth, depth + times):
            if level == len(self.halved):
                self.halved.append(parts)
            self.halved[level] = np.union1d(self.halved[level], parts)
            parts = _halves(parts)

    def points(self) -> tuple[Array, Array]:
        """For all ends and middles in order, the range, and the share of it that lies below."""
        owners, shares, order = self._points()
        return owners[order], shares[order]

    def marks(self, group: Any, values: Any) -> list[list[Any]]:
        """A record's term, from its group and its value in each column.

        For each column it marks the record's range, and then the half that holds it at each depth.
        """
        firsts = np.arange(0, len(self.start), self.groups, dtype=np.int32)
        part = arrays.where(is_known(values) & (group >= 0), firsts + group, -1)
        cells = [part]
        for depth, parts in enumerate(self.halved):
            # The tables have first entries for a value that is in no halved part.
            owners, shares = self._middles(depth)
            middles = np.r_[np.nan, self.start[owners] + self.width[owners] * shares]
            cells.append(2 * part + arrays.cast(arrays.take(middles, part + 1) <= values, np.int32))
            if depth + 1 < len(self.halved):
                onward = np.full(2 * len(parts) + 2, -1, np.int32)
                onward[self._parents(depth + 1) + 2] = np.arange(len(self.halved[depth + 1]))
                part = arrays.take(onward, cells[-1] + 2)
        return [
            [tally.mark(arrays.take(own, np.int32(column)) - first) for column, first, tally in row]
            for own, row in zip(cells, self._tallies(), strict=True)
        ]

    def counts_below(self, marks: Any) -> dict[str, Any]:
        """What a site sends: for each point, bounds on the number of rows below it, and a guess."""
        count, *halves = (
            stacked([tally.counts(x) for x, (_, _, tally) in zip(own, row, strict=True)])
            for own, row in zip(marks, self._tallies(), strict=True)
        )
        none, known = np.zeros(len(self.start)), or_zero(count)
        span = _Span(none, known, none, known, none, known)
        guesses, cuts = [none, known], [np.ones(len(none), bool)] * 2
        for depth, parts in enumerate(self.halved):
            evens = np.arange(0, 2 * len(parts), 2, dtype=np.int32)
            is_cut, left, right = _cut(
                span, *(arrays.take(halves[depth], evens + x) for x in (0, 1))
            )
            guesses.append(left.last)
            cuts.append(is_cut)
            if depth + 1 < len(self.halved):
                parent, side = np.divmod(self._parents(depth + 1), 2)
                kept = (parent + side * len(parts)).astype(np.int32)
                span = _Span(*(arrays.take(x, kept) for x in map(arrays.concatenate, left, right)))
        owners, _, order = self._points()
        guess, is_cut = (arrays.take(stacked(x), order) for x in (guesses, cuts))
        earlier = arrays.take(arrays.cumsum(known) - known, owners[order])
        at_least, at_most = (x - earlier for x in _nearest(guess + earlier, is_cut))
        return {"count": count, "at_least": at_least, "guess": guess, "at_most": at_most}

    def _middles(self, depth: int) -> tuple[Array, Array]:
        owners, places = np.divmod(self.halved[depth], 2**depth)
        return owners, (places + 0.5) / 2**depth

    def _points(self) -> tuple[Array, Array, Array]:
        """The left ends, the right ends and the middles of each depth, and their order."""
        ends = [(np.arange(len(self.start)), np.full(len(self.start), x)) for x in (0.0, 1.0)]
        middles = map(self._middles, range(len(self.halved)))
        owners, shares = map(np.concatenate, zip(*ends, *middles, strict=True))
        return owners.astype(np.int32), shares, np.lexsort([shares, owners]).astype(np.int32)

    def _parents(self, depth: int) -> Array:
        """The position of each halved part among the halves of the depth above."""
        return np.searchsorted(_halves(self.halved[depth - 1]), self.halved[depth])

    def _tallies(self) -> Iterator[list[tuple[int, int, Tally]]]:
        """For the ranges and then each depth: the columns with cells, their first, and a tally."""
        halves = (self._middles(depth)[0].repeat(2) for depth in range(len(self.halved)))
        for owners in (np.arange(len(self.start)), *halves):
            found = np.unique(owners // self.groups, return_index=True, return_counts=True)
            yield [(x, first, Tally(size)) for x, first, size in np.transpose(found).tolist()]


def _cut(span: _Span, left: Any, right: Any) -> tuple[Any, _Span, _Span]:
    """Whether each interval's middle is the end of a cell, and its halves, given their counts.

    A withheld count is NaN, and so is not above 0.
    """
    below = span.before + arrays.where(is_known(left), left, span.inside - right)
    has_left, has_right = left > 0, right > 0
    is_cut = (has_left | (below == span.least)) & (has_right | (below == span.most))
    guess = arrays.where(has_right, span.first, (span.first + span.last) / 2)
    guess = arrays.where(is_cut, below, arrays.where(has_left, span.last, guess))
    least, most = (arrays.where(is_cut, below, end) for end in (span.least, span.most))
    return (
        is_cut,
        _Span(span.before, left, span.least, most, span.first, guess),
        _Span(below, right, least, span.most, guess, span.last),
    )


def _nearest(rising: Any, is_cut: Any) -> tuple[Any, Any]:
    """For each point, the values at the nearest cuts that are not after it, and not before it."""
    at_cuts = arrays.sort(arrays.where(is_cut, rising, np.inf))
    so_far = arrays.cast(arrays.cumsum(arrays.cast(is_cut, np.float64)), np.int32)
    following = so_far - arrays.cast(is_cut, np.int32)
    return arrays.take(at_cuts, so_far - 1), arrays.take(at_cuts, following)


def _halves(parts: Array) -> Array:
    halves: Array = (2 * parts[:, None] + np.arange(2)).reshape(-1)
    return halves
