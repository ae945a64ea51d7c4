"""Catching a site that writes M and F where an analysis asks for `Male`, and there is no schema.

A table shows such values as levels of their own. But a comparison would take them all for "not
Male". One site may well lack a value, so the sign is a site that shares no value with the others.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedcontract import arrays
from fedcontract.analytics import discovery
from fedcontract.analytics.cells import one_hot, stacked
from fedcontract.analytics.study import Study
from fedcontract.analytics.variables import RARE, Factor
from fedcontract.data.tables.aspects import Kind
from fedcontract.tracing.intrinsics import sequence_record_sum
from fedcontract.types.source import explain


def check_words(study: Study, named: Factor, known: Factor | None = None) -> None:
    """Refuse to compare a column with the `named` values if a site has its own words for all.

    `known` has the column's levels, if they have been found already.
    """
    name = named.name
    if study.schema is not None or _strangers(study, named) is None:
        return
    if (usual := study.given(name)) is None:
        known = known or discovery.factors_of(study.query, {name: Kind.TEXT})[0]
        others = tuple(x for x in known.levels if x not in named.levels)
        usual = _found_beside(study, named, others)
    if usual is None or (sites := _strangers(study, usual)) is None:
        return
    who = f"The site {', '.join(sites)}" if sites else "A site"
    problem = (
        f"{who} has values in {name!r}, but none of {list(usual.levels)!r:.300}. "
        f"If it has other words for them, its rows would never count as {named.levels[0]!r:.60}."
    )
    way_out = (
        "Have it map its words with aliases, or use a schema. If they are other categories, "
        f"list them too in Study(levels={{{name!r}: [...]}})."
    )
    raise ValueError(explain(problem, way_out))


def _strangers(study: Study, factor: Factor) -> tuple[str, ...] | None:
    """The sites that disclose other values and have none of the levels, or None if none does."""

    def flag_other_words(rows: Any) -> Any:
        def term(row: Any) -> Any:
            level = factor.read(row)
            return {"own": arrays.cast(level >= 0, np.float64), "other": one_hot(level - RARE, 1)}

        counts = sequence_record_sum(rows, term)
        # To withhold is how a site gets itself named. A count that it withheld compares as false.
        is_stranger = arrays.equal(counts["own"], 0) & (counts["other"] > 0)
        return {"flag": arrays.where(is_stranger, np.float64("nan"), np.float64(0))}

    sums = study.query(flag_other_words, [factor])()
    return None if sums.is_complete else sums.withholders


def _found_beside(study: Study, named: Factor, others: Sequence[str]) -> Factor | None:
    """The named values, and the others of the sites that have one of those.

    It is None for a column such as a hospital's name, in which each site has just its own value.
    """
    factor = Factor(named.name, (*named.levels, *others))
    is_named = np.arange(len(factor.levels)) < len(named.levels)

    def mark_shared_values(rows: Any) -> Any:
        counts = sequence_record_sum(rows, lambda x: one_hot(factor.read(x), len(factor.levels)))
        has = arrays.cast(~arrays.equal(counts, 0), np.float64)
        return {
            "beside": has * arrays.max(has * is_named.astype(np.float64)),
            "varies": stacked([arrays.cast(arrays.sum(has) > 1, np.float64)]),
        }

    totals = study.query(mark_shared_values, [factor])().total
    if totals["beside"].any() and not totals["varies"].any():
        return None
    beside = is_named | (totals["beside"] > 0)
    return Factor(named.name, tuple(x for x, y in zip(factor.levels, beside, strict=True) if y))
