"""What every regression does before it iterates: it checks the rows, and finds their means."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import attrs
import numpy as np

from fedcontract import arrays
from fedcontract.analytics.expressions import Scope
from fedcontract.analytics.formulas import Design, Values
from fedcontract.analytics.gathering import Gatherer, matrix
from fedcontract.analytics.small_cells import Marks, survey
from fedcontract.analytics.study import Coverage, Study
from fedcontract.types.parts import Array

_COMPLETE = "all that the model needs"


class Rows(NamedTuple):
    """Some rows at a site, one in each column of these matrices. One with a gap is all zeros."""

    one: Any
    x: Any
    others: dict[str, Any]


@attrs.frozen(eq=False)
class ModelRows:
    """The complete rows of a design. `others` gives the numbers that go with `x`, by name."""

    design: Design
    gatherer: Gatherer
    others: Callable[[Values], Mapping[str, Any]]

    @classmethod
    def surveyed(
        cls,
        study: Study,
        design: Design,
        others: Callable[[Values], Mapping[str, Any]],
        own_marks: Callable[[Mapping[str, Any]], Marks],
    ) -> ModelRows:
        """Refuse faulty rows and small cells. `own_marks` finds those of the other numbers."""

        def marks_in(scope: Scope) -> Marks:
            values = design.values(scope)
            is_complete, own = design.is_complete(values), own_marks(others(values))
            cells = {**design.cells(scope, values), **own.cells}
            faults = {**design.faults(values), **own.faults}
            return Marks(
                {_COMPLETE: is_complete} | {name: x & is_complete for name, x in cells.items()},
                {name: x & is_complete for name, x in faults.items()},
                implied | own.implied,
            )

        design.check_size()
        reader, implied = design.reader, design.implied()
        with np.errstate(all="ignore"):
            sample = marks_in(reader.sample)
        gatherer = Gatherer(study, reader.variables)
        gatherer, occupied = survey(gatherer, lambda rows: marks_in(reader.at_site(rows)), sample)
        if _COMPLETE not in occupied:
            raise ValueError(f"No row has a value in all of {', '.join(reader.variables)}.")
        return cls(design.narrowed(occupied), gatherer, others)

    def read(self, rows: Any) -> Rows:
        """One traced row, or a traced table."""
        values = self.design.values(self.design.reader.at_site(rows))
        is_complete = arrays.reshape(self.design.is_complete(values), [1, -1])
        one = arrays.cast(is_complete, np.float64)
        x = self.design.columns(values, one)
        others = {
            name: arrays.where(is_complete, matrix([each]), 0)
            for name, each in self.others(values).items()
        }
        return Rows(one, arrays.where(is_complete, matrix(x), 0), others)

    def means(self, *others: str) -> tuple[Coverage, dict[str, Array]]:
        """The coverage, and the means of `x`, of its `squares` and of some other numbers."""

        def column_totals(rows: Any) -> dict[str, Any]:
            one, x, own = self.read(rows)
            totals = {name: arrays.sum(own[name]) for name in others}
            by_column = {"x": arrays.sum(x, axis=1), "squares": arrays.sum(x * x, axis=1)}
            return {"rows": arrays.sum(one), **by_column, **totals}

        totals = self.gatherer.query(column_totals)()
        coverage = Coverage(self.gatherer.study.sites, round(totals["rows"]))
        return coverage, {name: total / coverage.rows for name, total in totals.items()}
