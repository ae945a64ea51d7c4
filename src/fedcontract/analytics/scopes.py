"""The columns that a formula's expressions refer to, at a site or in a table of the analyst's."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract import arrays
from fedcontract.analytics.cells import is_known, or_zero
from fedcontract.analytics.expressions import Expression, Scope
from fedcontract.analytics.frames import pandas
from fedcontract.analytics.gathering import Gatherer
from fedcontract.analytics.operations import Category
from fedcontract.analytics.small_cells import Marks, survey
from fedcontract.analytics.study import Study
from fedcontract.analytics.variables import GAP, RARE, Factor, Numeric
from fedcontract.analytics.vocabularies import check_words


@attrs.frozen(eq=False)
class Reader:
    """The variables of some expressions, and the moments of what they centre or standardise."""

    variables: Mapping[str, Numeric | Factor]
    # Columns of numbers that are categorical only where `C` is applied to them.
    coded: frozenset[str]
    moments: Mapping[str, tuple[float, float]] = attrs.field(factory=dict)

    @classmethod
    def of(cls, study: Study, expressions: Sequence[Expression]) -> Reader:
        """Ask the sites for the kinds and levels of the columns."""
        names = list(dict.fromkeys(name for x in expressions for name in x.columns))
        categorical = list(dict.fromkeys(name for x in expressions for name in x.categorical))
        variables, bare = study.variables(names, categorical=categorical), study.variables(names)
        reader = cls(variables, frozenset(x for x in categorical if isinstance(bare[x], Numeric)))
        compared = {pair for x in expressions for pair in x.compared}
        for name, known in variables.items():
            if isinstance(known, Factor):
                if named := tuple(x for x in known.levels if (name, x) in compared):
                    check_words(study, Factor(name, named), known)
        for inner in (inner for x in expressions for inner in x.scaled):
            if inner.code not in reader.moments:
                found = {inner.code: reader._moments(study, inner)}
                reader = attrs.evolve(reader, moments={**reader.moments, **found})
        return reader

    @property
    def sample(self) -> Scope:
        """A made-up row, on which an expression shows its kind, its levels and its mistakes."""
        return self._scope(lambda x: np.int32(0) if isinstance(x, Factor) else np.float64(1))

    def at_site(self, rows: Any) -> Scope:
        """The columns of one traced row, or of a traced table."""
        return self._scope(lambda x: x.read(rows))

    def in_table(self, table: Any, names: Sequence[str]) -> Scope:
        """Some columns of a DataFrame."""
        if absent := [name for name in names if name not in table]:
            raise ValueError(f"The model needs the column {absent[0]!r}, which the table lacks.")
        some = attrs.evolve(self, variables={name: self.variables[name] for name in names})
        return some._scope(lambda x: _read(table[x.name], x))

    def _scope(self, read: Callable[[Numeric | Factor], Any]) -> Scope:
        values = {
            name: Category(read(x), x.levels) if isinstance(x, Factor) else read(x)
            for name, x in self.variables.items()
        }
        numbers = {name: read(Numeric(name)) for name in values if name in self.coded}
        return Scope(values | numbers, values, self.moments)

    def _moments(self, study: Study, expression: Expression) -> tuple[float, float]:
        """As in patsy, the deviation divides by the count."""

        def number(scope: Scope) -> Any:
            return expression.number_in({expression.code: expression.evaluate(scope)})

        def marks(scope: Scope) -> Marks:
            x, code = number(scope), expression.code
            cells = {f"a value of {code}": is_known(x), code: abs(x) > 0}
            return Marks(cells, {f"{code} is infinite": abs(x) == np.inf})

        def moments(rows: Any, center: Any) -> dict[str, Any]:
            x = arrays.reshape(number(self.at_site(rows)), [-1])
            is_given, x = is_known(x), or_zero(x - center)
            totals = {"count": arrays.cast(is_given, np.float64), "sum": x, "squares": x * x}
            return {name: arrays.sum(each) for name, each in totals.items()}

        gatherer = Gatherer(study, self.variables)
        gatherer, _ = survey(gatherer, lambda rows: marks(self.at_site(rows)), marks(self.sample))
        ask = gatherer.query(moments)
        first = ask(np.float64(0))
        count = max(first["count"], 1)
        mean = first["sum"] / count
        return float(mean), float(np.sqrt(ask(np.float64(mean))["squares"] / count))


def _read(values: Any, variable: Numeric | Factor) -> Any:
    if not isinstance(variable, Factor):
        numbers = pandas.to_numeric(values)
        return numbers.to_numpy(np.float64, na_value=np.nan)
    positions, is_given = np.full(len(values), GAP, np.int32), values.notna().to_numpy()
    known = {level: position for position, level in enumerate(variable.levels)}
    positions[is_given] = [known.get(value, RARE) for value in values[is_given]]
    return positions
