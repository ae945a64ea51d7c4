"""What a private analysis needs: a share of the budget for each sum, bounds, and known levels."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from fedcontract.analytics.queries import Query
from fedcontract.analytics.study import Study
from fedcontract.analytics.variables import Factor
from fedcontract.audit.epsilon import noise_multiplier_of
from fedcontract.tracing.intrinsics import sequence_record_sum
from fedcontract.types.dtypes import is_real_number
from fedcontract.types.source import explain

DELTA = 1e-6
Range = tuple[float, float]
Bounds = Range | Mapping[str, Range]


@attrs.frozen
class Noise:
    """The noise with which `count` record sums together keep to an epsilon, at each site."""

    epsilon: float
    delta: float
    count: int = 1
    multiplier: float = attrs.field(init=False)

    @multiplier.default
    def _calibrated(self) -> float:
        return noise_multiplier_of(self.epsilon, self.delta, count=self.count)

    def record_sum(self, rows: Any, term: Callable[[Any], Any], norm: float = 1.0) -> Any:
        """One of the sums, of terms whose L2 norm is at most `norm`."""
        return sequence_record_sum(rows, term, clip=norm, noise_multiplier=self.multiplier)

    def facts(self, study: Study, query: Query, norm: float = 1.0) -> dict[str, Any]:
        """What a result says about its noise."""
        deviation = self.multiplier * norm * math.sqrt(len(study.sites))
        note = (
            f"Each site added noise, for epsilon {self.epsilon:g} at delta {self.delta:g}. "
            f"The noise in a count has a standard deviation of {deviation:.3g}."
        )
        more = {"epsilon": self.epsilon, "delta": self.delta, "contract": query.contract()}
        return {"notes": [note], "noise": deviation, **more}


def factors_of(study: Study, names: Sequence[str], epsilon: float | None) -> list[Factor]:
    """Columns as categories. With an epsilon, the sites cannot be asked for their levels."""
    if epsilon is None:
        return study.factors(names)
    factors = []
    for name in names:
        if (factor := study.given(name)) is None:
            problem = f"With an epsilon, the sites cannot be asked what {name!r} holds."
            raise ValueError(explain(problem, f"Pass levels={{{name!r}: [...]}}."))
        factors.append(attrs.evolve(factor, has_rare=True))
    return factors


def range_of(name: str, bounds: Bounds | None) -> Range:
    """A column's bounds, from one pair for all columns or a pair for each."""
    pair = bounds.get(name) if isinstance(bounds, Mapping) else bounds
    if pair is None:
        way_out = f"Pass bounds={{{name!r}: (low, high)}}, chosen without a look at the data."
        raise ValueError(explain(f"The column {name!r} needs bounds.", way_out))
    match tuple(pair) if hasattr(pair, "__iter__") else pair:
        case (low, high) if is_real_number(low) and is_real_number(high):
            if 0 < float(high) - float(low) < math.inf:
                return float(low), float(high)
    problem = f"The bounds of {name!r} are {pair!r:.100}."
    raise ValueError(explain(problem, "Give two finite numbers, the lower one first."))


def refuse_unused(bounds: Bounds | None) -> None:
    """Refuse bounds without an epsilon, which could pass for privacy."""
    if bounds is not None:
        raise ValueError(explain("bounds have no effect without an epsilon.", "Pass both."))
