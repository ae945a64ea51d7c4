"""Quantiles of the pooled rows, with a bound on the error of each."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract.analytics.cells import stacked
from fedcontract.analytics.halving import Ranges
from fedcontract.analytics.moments import Moments
from fedcontract.analytics.study import Study
from fedcontract.analytics.variables import Groups, Numeric
from fedcontract.tracing.intrinsics import sequence_record_sum
from fedcontract.types.parts import Array

_FIRST_DEPTH, _FURTHER_DEPTH, _DEEPEST = 10, 7, 45
_MOST_FIRST_POINTS = 2**16
# A part with so many rows is halved further, to this share of the interquartile range or less.
_CROWDED, _COARSEST = 3, 0.01


@attrs.frozen(eq=False)
class Quantiles:
    """Arrays of the shape [columns, groups, levels]. A quantile is within `error` of `value`."""

    value: Array
    error: Array
    is_withheld: Array


def quantiles_of(
    study: Study,
    columns: Sequence[Numeric],
    groups: Groups,
    moments: Moments,
    levels: Sequence[float],
) -> Quantiles:
    """The quantiles of columns with these moments. Long tails or many rows take further rounds."""
    ranges = _ranges_for(moments, levels)

    def count_rows_below(rows: Any) -> dict[str, Any]:
        def term(row: Any) -> Any:
            return ranges.marks(groups.read(row), stacked([x.read(row) for x in columns]))

        return ranges.counts_below(sequence_record_sum(rows, term))

    while True:
        sums = study.query(count_rows_below, [*columns, *groups.factors])()
        curves = _curves(ranges, sums.disclosed, columns, moments)
        crowded = [(at, *part) for at, curve in enumerate(curves) for part in curve.crowded(levels)]
        if not crowded:
            break
        for owner, depth, place in crowded:
            ranges.halve(depth, np.array([owner * 2**depth + place]), _FURTHER_DEPTH)
    value, error = np.moveaxis(np.array([list(map(x.quantile, levels)) for x in curves]), 2, 0)
    has_rows, is_partial = (x["count"][:, None] > 0 for x in (sums.disclosed, sums.withheld))
    is_withheld = is_partial | (np.isnan(value) & has_rows)
    fields = value, np.where(is_withheld, np.nan, error), is_withheld
    return Quantiles(*(x.reshape(len(columns), len(groups), -1) for x in fields))


def _ranges_for(moments: Moments, levels: Sequence[float]) -> Ranges:
    """Ranges that hold these quantiles and the quartiles, by Cantelli's inequality."""
    rarest = min(0.25, *levels, *(1 - level for level in levels))
    mean, deviation = (np.nan_to_num(x.T.ravel()) for x in (moments.mean, moments.deviation(1)))
    reach = (math.sqrt(1 / rarest - 1) + 0.5) * deviation
    reach = np.where(reach > 1e-12 * abs(mean), reach, np.where(mean, 1e-12 * abs(mean), 1.0))
    # With powers of two, the points are exact, and analyses of one column share them.
    width = 2 ** np.ceil(np.log2(reach * 8 / 3))
    ranges = Ranges(np.floor((mean - reach) / width * 4) * width / 4, width, len(moments.rows))
    depth = min(_FIRST_DEPTH, max(5, (_MOST_FIRST_POINTS // len(mean)).bit_length() - 1))
    ranges.halve(0, np.arange(len(mean)), depth)
    return ranges


@attrs.frozen(eq=False)
class _Curve:
    """One group's rows below each of its points, over all sites. The outer points are infinite."""

    shares: Array
    points: Array
    at_least: Array
    guess: Array
    at_most: Array
    is_whole: bool
    # Those of the same rows, or NaN if a site withheld them.
    mean: float
    deviation: float

    def quantile(self, level: float) -> tuple[float, float]:
        """A quantile as pandas defines it and a bound on its error, or NaN if there is no bound."""
        if not self.guess[-1]:
            return math.nan, math.nan
        (lower, upper), weight = self._ranks(level)
        below, above = np.array(self._ranked(lower)), np.array(self._ranked(upper))
        if not np.isfinite([below, above]).all():
            return math.nan, math.nan
        low, value, high = below + weight * (above - below)
        return value, max(value - low, high - value)

    def crowded(self, levels: Sequence[float]) -> set[tuple[int, int]]:
        """The depth and place of each interval whose width limits the accuracy of a quantile."""
        if not self.guess[-1]:
            return set()
        ranks = [self._ranks(level)[0] for level in (0.25, 0.75, *levels)]
        ends = [self._end_of(rank) for rank in itertools.chain(*ranks)]
        spread, found = self.points[ends[3] - 1] - self.points[ends[0]], set()
        # Half the standard error of a median is fine enough.
        resolution = spread * min(_COARSEST, 0.5 / math.sqrt(self.guess[-1]))
        for end in ends[4:]:
            low, high = self.points[end - 1 : end + 1]
            depth = round(-math.log2(self.shares[end] - self.shares[end - 1]))
            finest = max(resolution, self.is_whole, 2**_FURTHER_DEPTH * math.ulp(high))
            is_wide = finest < high - low < math.inf and depth + _FURTHER_DEPTH <= _DEEPEST
            if is_wide and self.guess[end] - self.guess[end - 1] >= _CROWDED:
                found.add((depth, int(self.shares[end - 1] * 2**depth)))
        return found

    def _ranks(self, level: float) -> tuple[tuple[int, int], float]:
        """The ranks, from 0, between which a quantile lies, and the weight of the second."""
        position = level * (self.guess[-1] - 1)
        return (math.floor(position), math.ceil(position)), position % 1

    def _end_of(self, rank: int) -> int:
        return int(np.searchsorted(self.guess, rank + 0.5))

    def _ranked(self, rank: int) -> tuple[float, float, float]:
        """A lower bound on the value that has this rank, a guess at it, and an upper bound."""
        end = self._end_of(rank)
        low = self.points[np.searchsorted(self.at_most, rank + 0.5) - 1]
        high = self.points[np.searchsorted(self.at_least, rank + 0.5)]
        guess = _roundest(*self.points[end - 1 : end + 1].tolist())
        # A site's outermost cells have no end, but the moments bound every rank (Cantelli).
        count, rounding = self.guess[-1], 1e-9 * self.deviation + 8 * math.ulp(self.mean)
        below, above = math.sqrt((count - 1 - rank) / (rank + 1)), math.sqrt(rank / (count - rank))
        low = np.fmax(low, self.mean - below * self.deviation - rounding)
        high = np.fmin(high, self.mean + above * self.deviation + rounding)
        guess = np.clip(guess, low, high)
        if self.is_whole and abs(guess) < 2**52:
            low, high = np.ceil(low), np.ceil(high) - 1
            guess = np.clip(np.rint(guess), low, high)
        return low, guess, high


def _curves(
    ranges: Ranges, sums: Mapping[str, Array], columns: Sequence[Numeric], moments: Moments
) -> list[_Curve]:
    owners, shares = ranges.points()
    points = ranges.start[owners] + ranges.width[owners] * shares
    points = np.select([shares == 0, shares == 1], [-np.inf, np.inf], points)
    fields = shares, points, sums["at_least"], sums["guess"], sums["at_most"]
    ends = np.flatnonzero(shares == 0)[1:]
    pieces = (np.split(x, ends) for x in fields)
    are_whole = np.repeat([x.is_whole for x in columns], len(moments.rows)).tolist()
    both = np.where(moments.is_withheld, np.nan, [moments.mean, moments.deviation(0)])
    means, deviations = (x.T.ravel() for x in both)
    return [_Curve(*own) for own in zip(*pieces, are_whole, means, deviations, strict=True)]


def _roundest(low: float, high: float) -> float:
    """The number with the fewest digits from `low` up to `high`, as a recorded value would have."""
    if not math.isfinite(high - low):
        return math.nan
    if low <= 0 < high:
        return 0.0
    middle = (low + high) / 2
    rounded = (float(f"{middle:.{digits}e}") for digits in range(17))
    return next((x for x in rounded if low <= x < high), low)
