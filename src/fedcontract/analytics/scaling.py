"""The means and scales that standardise a model's features."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fedcontract import arrays
from fedcontract.analytics.cells import is_known
from fedcontract.analytics.frames import pandas, shown
from fedcontract.analytics.moments import moments_of
from fedcontract.analytics.noise import DELTA, Bounds, Noise, range_of, refuse_unused
from fedcontract.analytics.noisy_summaries import OfNumbers, summarised
from fedcontract.analytics.queries import Coverage
from fedcontract.analytics.study import Study
from fedcontract.analytics.variables import Factor, Groups, Numeric, Variable, factor_with, named
from fedcontract.analytics.vocabularies import check_words
from fedcontract.types.source import explain

_Feature = tuple[Variable, Callable[[Any], Any]]
_ROUNDING = 16 * np.finfo(np.float64).eps


def scales(
    data: Any,
    features: str | Sequence[str],
    *,
    fill: float | Mapping[str, float] | None = None,
    secure: bool = False,
    epsilon: float | None = None,
    delta: float = DELTA,
    bounds: Bounds | None = None,
) -> Any:
    """A row for each feature, with the `mean` and the `scale` for `(x - mean) / scale`.

    The features are named as in `feature_names`: a numeric column, or `column=value` for a one-hot
    entry. A gap is left out, or counts as `fill`. The scale is the standard deviation about the
    mean of all rows, or 1 where that is zero. With an `epsilon`, each site adds noise, and the
    numeric columns need `bounds`.
    """
    study, names = Study.of(data, secure=secure), named(features, "features")
    fills = fill if isinstance(fill, Mapping) else dict.fromkeys(names, fill)
    if unknown := [name for name in fills if name not in names]:
        raise ValueError(explain(f"fill names {unknown[0]!r}, which is none of the features."))
    variables, readers = zip(
        *(_feature(study, name, fills.get(name)) for name in names), strict=True
    )
    facts: dict[str, Any] = {}
    if epsilon is None:
        refuse_unused(bounds)
        study.numbers(x.name for x in variables if isinstance(x, Numeric))
        for factor in _one_hot_columns(variables):
            check_words(study, factor)
        moments = moments_of(study, variables, readers, Groups())
        mean, scale, withheld = moments.mean[0], moments.deviation(0)[0], moments.is_withheld[0]
        is_partial = moments.are_rows_withheld[0]
        coverage = Coverage(study.sites, int(moments.rows[0]), "over" * int(is_partial))
    else:
        summaries = [
            OfNumbers(x, read, *range_of(name, bounds if isinstance(x, Numeric) else (0, 1)))
            for name, x, read in zip(names, variables, readers, strict=True)
        ]
        found, facts = summarised(study, summaries, Groups(), Noise(epsilon, delta, len(names)))
        count, mean, scale = (np.array([x[y][0] for x in found]) for y in ("count", "mean", "std"))
        # Noise can take a deviation to nothing, and dividing by that would blow a feature up.
        halves = np.array([(x.high - x.low) / 2 for x in summaries])
        scale = np.maximum(scale, halves * np.sqrt(facts["noise"] / np.maximum(2 * count, 1)))
        withheld, coverage = (
            np.zeros(len(names), bool),
            Coverage(study.sites, int(max(count)), "about"),
        )
    scale = np.where(scale <= _ROUNDING * abs(mean), 1.0, scale)
    table = pandas.DataFrame({"mean": mean, "scale": scale}, names)
    return shown(table, pandas.DataFrame(dict.fromkeys(table, withheld), names), coverage, **facts)


def _one_hot_columns(variables: Sequence[Variable]) -> list[Factor]:
    """Each column with all the values for which it has an entry."""
    values: dict[str, list[str]] = {}
    for x in variables:
        if isinstance(x, Factor):
            values.setdefault(x.name, []).extend(x.levels)
    return [Factor(name, tuple(levels)) for name, levels in values.items()]


def _feature(study: Study, name: str, fill: float | None) -> _Feature:
    column, equals, value = name.partition("=")
    if equals:
        levels = [value]
        if study.schema is not None:
            declared = study.schema.columns[study.schema.column_named(column)].categories
            if not (levels := [x for x in declared if str(x) == value]):
                raise ValueError(explain(f"The schema has no category {value!r} in {column!r}."))
        factor = factor_with(column, levels)
        return factor, lambda row: arrays.cast(arrays.equal(factor.read(row), 0), np.float64)
    numeric = Numeric(name)
    if fill is None:
        return numeric, numeric.read
    return numeric, lambda row: arrays.where(is_known(x := numeric.read(row)), x, float(fill))
