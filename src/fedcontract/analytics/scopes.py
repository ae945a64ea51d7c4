"""The columns that a formula's expressions refer to, at a site or in a table of the analyst's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract import arrays
from fedcontract.analytics.expressions import Category, Expression, Scope
from fedcontract.analytics.frames import pandas
from fedcontract.analytics.gathering import Gatherer
from fedcontract.analytics.study import Study
from fedcontract.analytics.variables import GAP, RARE, Factor, Numeric


@attrs.frozen(eq=False)
class Reader:
    """The variables of some expressions, and the moments of what they centre or standardise."""

    variables: Mapping[str, Numeric | Factor]
    moments: Mapping[str, tuple[float, float]] = attrs.field(factory=dict)

    @classmethod
    def of(cls, study: Study, expressions: Sequence[Expression]) -> Reader:
        """Ask the sites for the kinds and levels of the columns."""
        names = list(dict.fromkeys(name for x in expressions for name in x.columns))
        categorical = list(dict.fromkeys(name for x in expressions for name in x.categorical))
        reader = cls(study.variables(names, categorical=categorical))
        for inner in (inner for x in expressions for inner in x.scaled):
            if inner.code not in reader.moments:
                found = {inner.code: reader._moments(study, inner)}
                reader = cls(reader.variables, {**reader.moments, **found})
        return reader

    @property
    def sample(self) -> Scope:
        """A made-up row, on which an expression shows its kind, its levels and its mistakes."""
        columns = {
            name: Category(np.int32(0), x.levels) if isinstance(x, Factor) else np.float64(1)
            for name, x in self.variables.items()
        }
        return Scope(columns, self.moments)

    def at_site(self, rows: Any) -> Scope:
        """The columns of one traced row, or of a traced table."""
        columns = {
            name: Category(x.read(rows), x.levels) if isinstance(x, Factor) else x.read(rows)
            for name, x in self.variables.items()
        }
        return Scope(columns, self.moments)

    def in_table(self, table: Any, names: Sequence[str]) -> Scope:
        """Some columns of a DataFrame."""
        if absent := [name for name in names if name not in table]:
            raise ValueError(f"The model needs the column {absent[0]!r}, which the table lacks.")
        return Scope({x: _column(table[x], self.variables[x]) for x in names}, self.moments)

    def _moments(self, study: Study, expression: Expression) -> tuple[float, float]:
        """As in patsy, the deviation divides by the count."""

        def moments(rows: Any, center: Any) -> dict[str, Any]:
            value = expression.evaluate(self.at_site(rows))
            x = arrays.reshape(expression.number_in({expression.code: value}), [-1])
            is_given = arrays.isfinite(x)
            x = arrays.where(is_given, x - center, 0)
            totals = {"count": arrays.cast(is_given, np.float64), "sum": x, "squares": x * x}
            return {name: arrays.sum(each) for name, each in totals.items()}

        gatherer = Gatherer(study, self.variables, subject=f"the mean of {expression.code}")
        ask = gatherer.query(moments)
        first = ask(np.float64(0))
        count = max(first["count"], 1)
        mean = first["sum"] / count
        return float(mean), float(np.sqrt(ask(np.float64(mean))["squares"] / count))


def _column(values: Any, variable: Numeric | Factor) -> Any:
    if not isinstance(variable, Factor):
        numbers = pandas.to_numeric(values)
        return numbers.to_numpy(np.float64, na_value=np.nan)
    positions, is_given = np.full(len(values), GAP, np.int32), values.notna().to_numpy()
    known = {level: position for position, level in enumerate(variable.levels)}
    positions[is_given] = [known.get(value, RARE) for value in values[is_given]]
    return Category(positions, variable.levels)
