"""The summary of a column from one noisy record sum."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract import arrays
from fedcontract.analytics.cells import is_known, one_hot, or_zero, outer, position_among, stacked
from fedcontract.analytics.noise import Bounds, Noise, range_of
from fedcontract.analytics.study import Study
from fedcontract.analytics.variables import (
    GAP,
    OTHER,
    Factor,
    Groups,
    Numeric,
    Variable,
    check_cells,
)
from fedcontract.types.parts import Array

_BINS = 128


@attrs.frozen(eq=False)
class OfNumbers:
    """The count, mean, deviation and named quantiles of numbers that are held to bounds."""

    variable: Variable
    read: Callable[[Any], Any]
    low: float
    high: float
    shares: Mapping[str, float] = attrs.Factory(dict)

    @classmethod
    def of(cls, column: Numeric, bounds: Bounds | None, shares: Mapping[str, float]) -> OfNumbers:
        """The summary of a column."""
        return cls(column, column.read, *range_of(column.name, bounds), shares)

    @property
    def norm(self) -> float:
        """The most that a term's norm can be, since each of its parts has a norm of at most 1."""
        return math.sqrt(3 + bool(self.shares))

    def term(self, row: Any) -> Any:
        """A row's vector, which is zero for a gap."""
        x = self.read(row)
        z = arrays.clip((or_zero(x) - self.low) / (self.high - self.low), 0, 1) * 2 - 1
        parts = [z * 0 + 1, z, 2 * z * z - 1]
        if self.shares:
            edges = np.linspace(-1, 1, _BINS + 1)[1:-1]
            parts.append(
                arrays.take(_root() / np.linalg.norm(_root()[0]), position_among(edges, z))
            )
        return arrays.where(is_known(x), stacked(parts), 0)

    def figures(self, sums: Array) -> dict[str, Array]:
        """Each statistic, from a row of sums for each group."""
        count, half = np.maximum(np.rint(sums[:, 0]), 0), (self.high - self.low) / 2
        means = sums[:, 1:].T / np.where(count > 0, sums[:, 0], np.nan)
        mean = np.clip(means[0], -1, 1)
        deviation = np.sqrt(np.clip((means[1] + 1) / 2 - mean**2, 0, 1))
        found = {"count": count, "mean": self.low + half * (1 + mean), "std": half * deviation}
        for name, share in self.shares.items():
            below = means[2:].T @ _root() * np.linalg.norm(_root()[0])
            # Noise makes the curve cross a level more than once. Counting the bins that lie under
            # the level, and the part of the last, is the same as sorting the curve first.
            below = np.sort(np.c_[np.zeros(len(sums)), np.clip(below[:, :-1], 0, 1), count * 0 + 1])
            edges = np.linspace(self.low, self.high, _BINS + 1)
            quantiles = [np.interp(share, own, edges) for own in below]
            found[name] = np.where(count > 0, quantiles, np.nan)
        return found


@attrs.frozen(eq=False)
class OfText:
    """The count of a text column's values, and the most frequent of its given levels."""

    variable: Factor
    norm = math.sqrt(2)

    def term(self, row: Any) -> Any:
        """A row's vector, which is zero for a gap."""
        level = self.variable.read(row)
        return stacked([1 - one_hot(level - GAP, 1), one_hot(level, len(self.variable.levels))])

    def figures(self, sums: Array) -> dict[str, Array]:
        """Each statistic, from a row of sums for each group."""
        counts = np.maximum(np.rint(sums), 0)
        top = np.array(self.variable.levels, object)[sums[:, 1:].argmax(axis=1)]
        found = {"count": counts[:, 0], "top": top, "freq": counts[:, 1:].max(axis=1)}
        return found | {OTHER: np.rint(sums[:, 0] - sums[:, 1:].sum(axis=1))}


def summarised(
    study: Study, summaries: Sequence[OfNumbers | OfText], groups: Groups, noise: Noise
) -> tuple[list[dict[str, Array]], dict[str, Any]]:
    """Each summary's figures from one round, and what the result says about its noise."""
    check_cells(len(groups) * len(summaries) * _BINS)

    def term(summary: OfNumbers | OfText) -> Callable[[Any], Any]:
        return lambda row: outer(one_hot(groups.read(row), len(groups)), summary.term(row))

    def summarise_with_noise(rows: Any) -> dict[str, Any]:
        return {"summaries": [noise.record_sum(rows, term(x), x.norm) for x in summaries]}

    query = study.query(summarise_with_noise, [*(x.variable for x in summaries), *groups.factors])
    totals = query().total["summaries"]
    found = [summary.figures(total) for summary, total in zip(summaries, totals, strict=True)]
    return found, noise.facts(study, query, max(summary.norm for summary in summaries))


@functools.cache
def _root() -> Array:
    """The square root of the matrix that turns counts in bins into running totals.

    With noise between its two factors, the error of a running total grows with the logarithm of the
    number of bins (Fichtenberger, Henzinger and Upadhyay, 2023).
    """
    steps = np.arange(1, _BINS)
    series = np.r_[1, np.cumprod(1 - 0.5 / steps)]
    distance = np.arange(_BINS) - np.arange(_BINS)[:, None]
    return np.where(distance >= 0, series[distance], 0)
