"""Tables of counts: `crosstab` and `histogram`."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract import arrays
from fedcontract.analytics.cells import Tally, position_among
from fedcontract.analytics.frames import index_of, pandas, shown, stand_out
from fedcontract.analytics.moments import moments_of
from fedcontract.analytics.noise import DELTA, Bounds, Noise, factors_of, range_of
from fedcontract.analytics.queries import Coverage
from fedcontract.analytics.study import Study
from fedcontract.analytics.variables import Groups, Numeric, Variable, check_cells, named
from fedcontract.tracing.intrinsics import sequence_record_sum
from fedcontract.types.parts import Array
from fedcontract.types.source import explain, type_error


def crosstab(
    data: Any,
    rows: str | Sequence[str],
    columns: str | Sequence[str],
    *,
    levels: Mapping[str, Sequence[Any]] | None = None,
    secure: bool = False,
    epsilon: float | None = None,
    delta: float = DELTA,
) -> Any:
    """How many rows have each combination of values, as `pandas.crosstab` counts them.

    `rows` and `columns` each name one column or several. A row with a gap in any is left out.
    With an `epsilon`, each site adds noise, and every column needs its `levels`.
    """
    study = Study.of(data, secure=secure, levels=levels)
    down, across = named(rows, "rows"), named(columns, "columns")
    factors = factors_of(study, [*down, *across], epsilon)
    groups = Groups(factors[: len(down)]), Groups(factors[len(down) :])
    noise = None if epsilon is None else Noise(epsilon, delta)
    counts = _counted(study, groups[0], groups[1].read, index_of(groups[1]), factors, noise)
    return counts.without_empty_rows().transposed().without_empty_rows().transposed().shown()


def histogram(
    data: Any,
    column: str,
    bins: int | Sequence[float] = 10,
    *,
    by: str | Sequence[str] | None = None,
    bounds: Bounds | None = None,
    levels: Mapping[str, Sequence[Any]] | None = None,
    secure: bool = False,
    epsilon: float | None = None,
    delta: float = DELTA,
) -> Any:
    """How many of a column's values lie in each bin, as a Series, or with `by` as a DataFrame.

    `bins` lists the edges, or is a number of equal bins between the `bounds`. As in NumPy, a bin
    holds its left edge, the last holds its right edge too, and values outside are left out. With
    neither edges nor bounds, round edges are chosen about the mean, and the outer bins are open.
    With an `epsilon`, each site adds noise, and edges or bounds are needed, and `levels` for `by`.
    """
    if not isinstance(column, str):
        raise type_error(f"column takes the name of one column, but got {column!r:.100}.")
    study, variable = Study.of(data, secure=secure, levels=levels), Numeric(column)
    edges = _given_edges(column, bins, bounds, needs_bounds=epsilon is not None)
    if epsilon is None:
        variable = study.numbers([column])[column]
    groups = Groups(factors_of(study, [] if by is None else named(by, "by"), epsilon))
    edges = _round_edges(study, variable, bins) if edges is None else edges

    def bin_of(row: Any) -> Any:
        x = variable.read(row)
        return arrays.where(x <= edges[-1], position_among(edges[:-1], x) - 1, -1)

    index = pandas.IntervalIndex.from_breaks(edges, closed="left", name=column)
    noise = None if epsilon is None else Noise(epsilon, delta)
    counts = _counted(study, groups, bin_of, index, [variable, *groups.factors], noise)
    if by is None:
        return counts.changed(lambda table: table.iloc[0].rename("count")).shown()
    return counts.without_empty_rows().transposed().shown()


@attrs.frozen(eq=False)
class _Counts:
    disclosed: Any
    withheld: Any
    sites: tuple[str, ...]
    facts: Mapping[str, Any]

    def changed(self, change: Callable[[Any], Any]) -> _Counts:
        return attrs.evolve(self, disclosed=change(self.disclosed), withheld=change(self.withheld))

    def transposed(self) -> _Counts:
        return self.changed(lambda table: table.T)

    def without_empty_rows(self) -> _Counts:
        most = self.disclosed.to_numpy().max(axis=1, initial=0)
        if self.facts:
            is_used = stand_out(self.disclosed.index, most, self.facts["noise"])
        else:
            is_used = self.withheld.to_numpy().any(axis=1) | (most > 0)
        return self.changed(lambda table: table.loc[is_used])

    def shown(self) -> Any:
        # The rows are not counted apart from the cells, since that would give a withheld one away.
        rows, is_partial = int(self.disclosed.to_numpy().sum()), self.withheld.to_numpy().any()
        coverage = Coverage(self.sites, rows, "about" if self.facts else "over" * int(is_partial))
        return shown(self.disclosed, self.withheld, coverage, are_counts=True, **self.facts)


def _counted(
    study: Study,
    groups: Groups,
    place_of: Callable[[Any], Any],
    places: Any,
    variables: Sequence[Variable],
    noise: Noise | None,
) -> _Counts:
    """The rows of each group in each of some places. A row whose place is negative is left out."""
    shape = len(groups), len(places)
    tally = Tally(check_cells(math.prod(shape)))
    record_sum = sequence_record_sum if noise is None else noise.record_sum

    def count_rows(rows: Any) -> dict[str, Any]:
        marks = record_sum(
            rows, lambda row: tally.mark_in(groups.read(row), place_of(row), shape[1])
        )
        return {"counts": arrays.reshape(tally.counts(marks), shape)}

    sums = (query := study.query(count_rows, variables))()
    counts = np.maximum(np.rint(sums.disclosed["counts"]), 0).astype(np.int64)
    disclosed = pandas.DataFrame(counts, index_of(groups), places)
    withheld = pandas.DataFrame(sums.withheld["counts"] > 0, disclosed.index, places)
    return _Counts(disclosed, withheld, study.sites, noise.facts(study, query) if noise else {})


def _given_edges(column: str, bins: Any, bounds: Bounds | None, *, needs_bounds: bool) -> Any:
    """The edges that the arguments fix, or None if they must be found from the data."""
    if isinstance(bins, numbers.Integral) and int(bins) > 0:
        check_cells(int(bins))
        if bounds is None and not needs_bounds:
            return None
        return np.linspace(*range_of(column, bounds), int(bins) + 1)
    edges = np.asarray(bins)
    if edges.dtype.kind not in "iuf" or edges.ndim != 1 or len(edges) < 2:
        raise ValueError(explain(f"bins is {bins!r:.100}.", "Give a positive number, or edges."))
    if not (edges[:-1] < edges[1:]).all():
        raise ValueError(explain(f"The edges of the bins must increase, unlike {bins!r:.100}."))
    return edges.astype(np.float64)


def _round_edges(study: Study, variable: Numeric, bins: Any) -> Array:
    """Edges over about five deviations. The least and greatest values are each one person's."""
    moments = moments_of(study, [variable], [variable.read], Groups())
    mean, deviation = moments.mean.item(), moments.deviation(ddof=0).item()
    if math.isnan(mean):
        problem = f"Column {variable.name!r} has too few values to choose bins from."
        raise ValueError(explain(problem, "Give the edges of the bins, or bounds."))
    is_constant = deviation <= abs(mean) * 1e-15
    wanted = abs(mean) / 10 if is_constant else 5 * deviation / bins
    # Bins must differ as floats, and none should lie between two whole numbers.
    wanted = max(wanted, abs(mean) * 1e-14, variable.is_whole)
    power = math.floor(math.log10(wanted))
    step = min((1, 2, 5, 10), key=lambda digit: abs(math.log(digit * 10.0**power / wanted)))
    first = round(mean / (step * 10.0**power) - (bins - 2) / 2)
    inner = [float(f"{(first + at) * step}e{power}") for at in range(bins - 1)]
    return np.array([-np.inf, *inner, np.inf])
