"""`describe`: a summary of each of some columns, as pandas gives it for the pooled table."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract import arrays
from fedcontract.analytics import noisy_summaries
from fedcontract.analytics.cells import Tally
from fedcontract.analytics.frames import BEYOND_NOISE, index_of, pandas, shown, stand_out
from fedcontract.analytics.moments import moments_of
from fedcontract.analytics.noise import DELTA, Bounds, Noise, factors_of, refuse_unused
from fedcontract.analytics.quantiles import quantiles_of
from fedcontract.analytics.queries import Coverage
from fedcontract.analytics.study import Study
from fedcontract.analytics.variables import OTHER, Factor, Groups, Numeric, check_cells, named
from fedcontract.tracing.intrinsics import sequence_record_sum
from fedcontract.types.dtypes import is_real_number
from fedcontract.types.parts import Array
from fedcontract.types.source import explain

_ORDER = "count", "unique", "top", "freq", OTHER, "mean", "std"


@attrs.frozen(eq=False)
class _Figure:
    """One statistic of one column, for each group."""

    disclosed: Array
    withheld: Any = False
    error: Any = 0.0


_Figures = dict[tuple[str, str], _Figure]


def describe(
    data: Any,
    columns: str | Sequence[str],
    *,
    by: str | Sequence[str] | None = None,
    percentiles: Sequence[float] | None = None,
    levels: Mapping[str, Sequence[Any]] | None = None,
    secure: bool = False,
    epsilon: float | None = None,
    delta: float = DELTA,
    bounds: Bounds | None = None,
) -> Any:
    """The count, mean, deviation and quantiles of each column, laid out as by pandas.

    There is no minimum or maximum, since each is one person's value. Quantiles are estimates, and
    the result's `error` has a bound for each. A text column has a count, its number of different
    values, and the most frequent with its count. With `by`, there is a row for each group.

    With an `epsilon`, each site adds noise. Numbers then need `bounds`, to which they are held,
    and text and the columns of `by` need `levels`.
    """
    study, names = Study.of(data, secure=secure, levels=levels), named(columns, "columns")
    keys, shares = [] if by is None else named(by, "by"), _checked(percentiles)
    if epsilon is None:
        refuse_unused(bounds)
        study.variables([*names, *keys], categorical=keys, flags=False)  # All in the same rounds.
    groups = Groups(factors_of(study, keys, epsilon))
    if epsilon is None:
        figures, sizes = _exactly(study, names, groups, shares)
        facts: dict[str, Any] = {"notes": _accuracy(figures)}
        is_used, is_partial = (sizes.disclosed > 0) | sizes.withheld, np.any(sizes.withheld)
        coverage = Coverage(study.sites, int(sizes.disclosed.sum()), "over" * int(is_partial))
    else:
        noise = Noise(epsilon, delta, count=len(names))
        figures, facts = _with_noise(study, names, groups, shares, bounds, noise)
        counts = np.array([figures[name, "count"].disclosed for name in names])
        is_used = stand_out(index_of(groups), counts.max(axis=0), facts["noise"])
        coverage = Coverage(study.sites, int(counts[:, is_used].sum(axis=1).max()), "about")
    statistics = [*_ORDER, *map(_label, shares)]
    order = [(name, x) for name in names for x in statistics if (name, x) in figures]

    def laid_out(field: str, absent: Any) -> Any:
        cells = {key: np.broadcast_to(getattr(figures[key], field), len(groups)) for key in order}
        if by is not None:
            table = pandas.DataFrame(cells, index_of(groups)).loc[is_used]
        else:
            rows = [x for x in statistics if any((name, x) in cells for name in names)]
            own = {name: [cells.get((name, x), [absent])[0] for x in rows] for name in names}
            table = pandas.DataFrame(own, rows)
        return table[columns] if isinstance(columns, str) else table

    if epsilon is None:
        facts["error"] = laid_out("error", 0.0)
    return shown(laid_out("disclosed", np.nan), laid_out("withheld", False), coverage, **facts)


def _exactly(
    study: Study, names: Sequence[str], groups: Groups, shares: Sequence[float]
) -> tuple[_Figures, _Figure]:
    """The figures, and the number of rows in each group."""
    variables = study.variables(names, flags=False).values()
    texts = [x for x in variables if isinstance(x, Factor) and x.is_text]
    numbers = list(study.numbers(x.name for x in variables if x not in texts).values())
    parts = [_of_texts(study, texts, groups)] if texts else []
    parts += [_of_numbers(study, numbers, groups, shares)] if numbers else []
    return {key: x for figures, _ in parts for key, x in figures.items()}, parts[0][1]


def _of_numbers(
    study: Study, columns: Sequence[Numeric], groups: Groups, shares: Sequence[float]
) -> tuple[_Figures, _Figure]:
    check_cells(len(groups) * len(columns) * 64)
    moments, figures = moments_of(study, columns, [x.read for x in columns], groups), {}
    for at, column in enumerate(columns):
        name, is_withheld = column.name, moments.is_withheld[:, at]
        figures[name, "count"] = _Figure(moments.count[:, at], moments.is_count_withheld[:, at])
        figures[name, "mean"] = _Figure(moments.mean[:, at], is_withheld)
        figures[name, "std"] = _Figure(moments.deviation(1)[:, at], is_withheld)
    if shares:
        found = quantiles_of(study, columns, groups, moments, shares)
        for (at, column), (place, share) in itertools.product(
            enumerate(columns), enumerate(shares)
        ):
            fields = (x[at, :, place] for x in (found.value, found.is_withheld, found.error))
            figures[column.name, _label(share)] = _Figure(*fields)
    return figures, _Figure(moments.rows, moments.are_rows_withheld)


def _accuracy(figures: _Figures) -> list[str]:
    """A note with the largest bound on a quantile's error, in standard deviations."""
    worst = 0.0
    for (name, _), figure in figures.items():
        if deviation := figures.get((name, "std")):
            unit = np.where(deviation.disclosed > 0, deviation.disclosed, np.nan)
            worst = np.fmax.reduce(figure.error / unit, initial=worst)
    if not worst:
        return []
    step = 10.0 ** np.floor(np.log10(worst) - 1)
    bound = np.ceil(worst / step) * step
    return [f"Quantiles are within {bound:.2g} std of the true ones. `error` has a bound for each."]


def _of_texts(study: Study, factors: Sequence[Factor], groups: Groups) -> tuple[_Figures, _Figure]:
    values = {factor.name: Groups([factor]) for factor in factors}
    tallies = {name: Tally(check_cells(len(groups) * len(own))) for name, own in values.items()}
    by_group = Tally(len(groups))

    def term(row: Any) -> dict[str, Any]:
        group, places = groups.read(row), {name: own.read(row) for name, own in values.items()}
        return {
            "rows": by_group.mark(group),
            "known": {x: by_group.mark_in(group, arrays.minimum(places[x], 0), 1) for x in values},
            "values": {x: tallies[x].mark_in(group, places[x], len(values[x])) for x in values},
        }

    def count_values(rows: Any) -> dict[str, Any]:
        marks = sequence_record_sum(rows, term)
        return {
            "rows": by_group.counts(marks["rows"]),
            "known": {name: by_group.counts(marks["known"][name]) for name in values},
            "values": {name: tallies[name].counts(marks["values"][name]) for name in values},
        }

    sums = study.query(count_values, [*factors, *groups.factors])()
    figures: _Figures = {}
    for factor in factors:
        count = _Figure(
            sums.disclosed["known"][factor.name], sums.withheld["known"][factor.name] > 0
        )
        counts, withheld = (
            x["values"][factor.name].reshape(len(groups), -1)
            for x in (sums.disclosed, sums.withheld)
        )
        found = _frequencies(factor, count, counts, withheld > 0)
        figures |= {(factor.name, name): figure for name, figure in found.items()}
    return figures, _Figure(sums.disclosed["rows"], sums.withheld["rows"] > 0)


def _frequencies(
    factor: Factor, count: _Figure, counts: Array, withheld: Array
) -> dict[str, _Figure]:
    """The figures of a text column, from each group's count of each value."""
    named_ones, groups = len(factor.levels), np.arange(len(counts))
    top, is_present = counts.argmax(axis=1), (counts > 0) | withheld
    frequency = counts[groups, top]
    # The top value is certain if no other could pass it, even with every row that was withheld.
    unplaced = np.where(count.withheld, np.inf, count.disclosed - counts.sum(axis=1))
    rivals = counts + np.where(withheld, unplaced[:, None], 0)
    rivals[groups, top] = 0
    is_open = (rivals.max(axis=1) > frequency) | (top >= named_ones) | (frequency == 0)
    is_open &= is_present.any(axis=1)
    labels = np.array([*factor.levels, np.nan], object)
    return {
        "count": count,
        "unique": _Figure(is_present[:, :named_ones].sum(1), is_present[:, named_ones:].any(1)),
        "top": _Figure(np.where(frequency > 0, labels[top], np.nan), is_open),
        "freq": _Figure(
            np.where(frequency > 0, frequency, np.nan), is_open | withheld[groups, top]
        ),
    }


def _with_noise(
    study: Study,
    names: Sequence[str],
    groups: Groups,
    shares: Sequence[float],
    bounds: Bounds | None,
    noise: Noise,
) -> tuple[_Figures, dict[str, Any]]:
    given = {name: factor for name in names if (factor := study.given(name)) and factor.is_text}
    summaries = [
        noisy_summaries.OfText(given[name])
        if name in given
        else noisy_summaries.OfNumbers.of(Numeric(name), bounds, {_label(x): x for x in shares})
        for name in names
    ]
    found, facts = noisy_summaries.summarised(study, summaries, groups, noise)
    figures: _Figures = {}
    for name, own in zip(names, found, strict=True):
        if name in given:
            # It is the count less each level's, so it has the noise of them all.
            other, spread = own.pop(OTHER), np.sqrt(1 + len(given[name].levels)) * facts["noise"]
            own[OTHER] = np.where(other >= BEYOND_NOISE * spread, other, 0)
            if not own[OTHER].any():
                del own[OTHER]
        figures |= {(name, x): _Figure(own[x]) for x in own}
    return figures, facts


def _checked(percentiles: Sequence[float] | None) -> list[float]:
    percentiles = [0.25, 0.5, 0.75] if percentiles is None else np.ravel(percentiles).tolist()
    for share in percentiles:
        if not (is_real_number(share) and 1e-6 <= share <= 1 - 1e-6):
            problem = f"A percentile must lie between 0 and 1, unlike {share!r}."
            raise ValueError(explain(problem, "The minimum or maximum is one person's value."))
    return sorted(set(map(float, percentiles)))


def _label(share: float) -> str:
    return f"{100 * share:.10g}%"
