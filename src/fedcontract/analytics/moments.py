"""Counts, means and sums of squares of numeric columns, for each group."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract import arrays
from fedcontract.analytics.cells import is_known, one_hot, or_zero, outer, stacked
from fedcontract.analytics.study import Study
from fedcontract.analytics.variables import Groups, Variable
from fedcontract.tracing.intrinsics import sequence_record_sum
from fedcontract.types.parts import Array
from fedcontract.types.source import explain


@attrs.frozen(eq=False)
class Moments:
    """Figures over the sites that disclosed them, in arrays of the shape [groups, columns]."""

    count: Array
    mean: Array
    # The mean of the squared distances from the mean, over `used` rows.
    variance: Array
    used: Array
    is_count_withheld: Array
    is_withheld: Array
    # For each group, its rows, with or without gaps, and whether any were withheld.
    rows: Array
    are_rows_withheld: Array

    def deviation(self, ddof: int) -> Array:
        """The standard deviation, which is NaN for no more than `ddof` rows."""
        spare = np.where(self.used > ddof, self.used - ddof, np.nan)
        deviation: Array = np.sqrt(self.variance * self.used / spare)
        return deviation


def moments_of(
    study: Study,
    variables: Sequence[Variable],
    readers: Sequence[Callable[[Any], Any]],
    groups: Groups,
) -> Moments:
    """The moments of the numbers that `readers` take from a row, leaving out NaN.

    A second round measures from the first round's means, so that no digits are lost far from zero.
    """
    shape = len(groups), len(readers)

    def term(row: Any, centres: Any) -> dict[str, Any]:
        group, x = groups.read(row), stacked([read(row) for read in readers])
        which = one_hot(group, len(groups))
        distance = x - arrays.take(centres, arrays.maximum(group, 0))
        powers = or_zero(stacked([x * 0 + 1, x, distance, distance * distance]))
        return {"rows": which, "powers": outer(which, powers)}

    def sum_powers(rows: Any, centres: Any) -> dict[str, Any]:
        sums = sequence_record_sum(rows, lambda row: term(row, centres))
        powers = arrays.reshape(arrays.transpose(sums["powers"]), [4, *shape[::-1]])
        # A mean needs its sum and its count from the same sites. And a sum that is withheld, since
        # few rows are not zero, must not follow from the same sum about another centre.
        is_whole = arrays.all(is_known(powers), axis=0)
        count = arrays.take(powers, np.int32(0))
        powers = arrays.where(is_whole, powers, np.nan)
        return {"rows": sums["rows"], "count": count, "powers": powers}

    query = study.query(sum_powers, [*variables, *groups.factors])
    centres = np.zeros(shape)
    for _ in range(2):
        sums = query(centres)
        used, _, distance, squares = sums.disclosed["powers"].transpose(0, 2, 1)
        with np.errstate(all="ignore"):
            shift = distance / used
            mean, variance = centres + shift, np.maximum(squares / used - shift * shift, 0)
        centres = np.nan_to_num(mean)
    if not np.isfinite(variance[used > 0]).all():
        raise ValueError(explain("A column's numbers are so large that their squares overflow."))
    return Moments(
        count=sums.disclosed["count"].T,
        mean=mean,
        variance=variance,
        used=used,
        is_count_withheld=sums.withheld["count"].T > 0,
        is_withheld=sums.withheld["powers"][0].T > 0,
        rows=sums.disclosed["rows"],
        are_rows_withheld=sums.withheld["rows"] > 0,
    )
