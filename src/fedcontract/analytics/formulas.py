"""A formula as the columns of a model, which each site computes from its own rows.

patsy parses the formula, chooses the contrasts and names the columns, on the analyst's side. It is
shown only the levels, and a site needs neither patsy nor the formula.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract import arrays
from fedcontract.analytics.expressions import Expression, Scope
from fedcontract.analytics.operations import Category, all_given
from fedcontract.analytics.scopes import Reader
from fedcontract.analytics.study import Study
from fedcontract.analytics.variables import RARE
from fedcontract.extras import require
from fedcontract.types.parts import Array

MOST_COLUMNS = 500

Term = tuple[Expression, ...]  # Its factors. The intercept has none.
Values = Mapping[str, Any]  # Each expression's value, by its code.
# A column is a product. Each factor is a number, or is looked up by level in a vector.
_Column = tuple[tuple[str, Array | None], ...]


def parse(formula: Any) -> tuple[Expression | None, list[Term]]:
    """The outcome, if there is one, and the terms."""
    if not isinstance(formula, str):
        raise TypeError(f'A formula is text, such as "y ~ age + sex", but got {formula!r:.100}.')
    patsy = require("patsy", "analytics")
    try:
        parsed = patsy.ModelDesc.from_formula(formula)
    except patsy.PatsyError as error:
        raise ValueError(f"Cannot read the formula: {error}") from None
    left, right = (
        [tuple(Expression(factor.code) for factor in term.factors) for term in side]
        for side in (parsed.lhs_termlist, parsed.rhs_termlist)
    )
    if [len(term) for term in left] not in ([], [1]):
        raise ValueError(f"A formula can have only one outcome before its ~: {formula:.200}")
    return Expression(left[0][0].code, keeps_gaps=True) if left else None, right


@attrs.frozen(eq=False, slots=False)
class Design:
    """The terms of a model, and the `others` that a row must have too, such as its outcome.

    `levels` narrows a factor's levels to those that occur in the complete rows.
    """

    reader: Reader
    terms: Sequence[Term]
    others: Sequence[Expression] = ()
    levels: Mapping[str, tuple[Any, ...]] = attrs.field(factory=dict)

    @classmethod
    def of(cls, study: Study, terms: Sequence[Term], others: Sequence[Expression]) -> Design:
        """The design of some terms, with the kinds and levels of their columns in a study."""
        return cls(Reader.of(study, [*itertools.chain(*terms), *others]), terms, others)

    @property
    def expressions(self) -> list[Expression]:
        return list({x.code: x for x in itertools.chain(*self.terms, self.others)}.values())

    @property
    def has_intercept(self) -> bool:
        return () in self.terms

    @property
    def names(self) -> list[str]:
        """The columns' names as in statsmodels. The intercept, if there is one, comes first."""
        return list(self._columns)

    def values(self, scope: Scope) -> Values:
        found = {x.code: x.evaluate(scope) for x in self.expressions}
        return found | {code: found[code].with_levels(kept) for code, kept in self.levels.items()}

    def values_in(self, table: Any) -> Values:
        """The values for the rows of a DataFrame."""
        names = [name for x in self.expressions for name in x.columns]
        values = self.values(self.reader.in_table(table, names))
        for code, value in values.items():
            if isinstance(value, Category) and np.any(value.position == RARE):
                levels = f"{list(value.levels)!r:.300}"
                raise ValueError(f"{code} has a value outside the model's levels, {levels}.")
        return values

    def is_complete(self, values: Values) -> Any:
        """Whether a row has no gap in anything that the model needs."""
        return all_given(values.values())

    def columns(self, values: Values, one: Any) -> list[Any]:
        """Each column's value. `one` is the intercept's, and a gap gives NaN."""

        def factor(code: str, by_level: Array | None) -> Any:
            value = values[code]
            return value if by_level is None else value.mapped(by_level, gap=np.nan, rare=np.nan)

        products = ([factor(*each) for each in column] for column in self._columns.values())
        return [functools.reduce(operator.mul, factors or [one]) for factors in products]

    def cells(self, scope: Scope, values: Values) -> dict[str, Any]:
        """Whether a row is in each group that the columns can single out, by the group's name.

        The groups do not depend on the contrasts, nor on what is subtracted from a column.
        """
        cells = {}
        for term in self._groupings:
            for parts in itertools.product(*(_cells_of(x.code, values[x.code]) for x in term)):
                names, tests = zip(*parts, strict=True)
                if ":".join(names) not in cells:
                    cells[":".join(names)] = functools.reduce(operator.and_, tests)
        return cells | {x: test for x, test in self._sources(scope, values) if x not in cells}

    def implied(self) -> frozenset[str]:
        """The cells that no column marks, since they are what the other levels leave over."""
        values = self.values(self.reader.sample)

        def names(code: str, by_level: Array | None = None) -> list[str]:
            every = [name for name, _ in _cells_of(code, values[code])]
            marked = [] if by_level is None else list(itertools.compress(every, by_level))
            return marked if len(marked) == 1 else every

        def cells(products: Iterable[Iterable[list[str]]]) -> frozenset[str]:
            return frozenset(":".join(x) for each in products for x in itertools.product(*each))

        every = cells([names(x.code) for x in term] for term in self._groupings)
        sources = dict(self._sources(self.reader.sample, values))
        every |= sources.keys() - self.reader.variables.keys()
        return every - cells([names(*x) for x in column] for column in self._columns.values())

    def faults(self, values: Values) -> dict[str, Any]:
        """Whether a row has a value that no model can use, by what to tell the user."""
        return dict(_fault_of(code, value) for code, value in values.items())

    def narrowed(self, occupied: Iterable[str]) -> Design:
        """The design without the levels whose cells hold no row."""
        occupied, values, levels = set(occupied), self.values(self.reader.sample), {}
        for factor in itertools.chain(*self.terms):
            value = values[factor.code]
            if isinstance(value, Category) and not value.is_boolean:
                kept = tuple(x for x in value.levels if _cell_name(factor.code, x) in occupied)
                if kept != value.levels:
                    levels[factor.code] = kept
        return attrs.evolve(self, levels=levels)

    def check_size(self) -> None:
        """Refuse a design that is too large to send, before anything of that size is made."""
        values = self.values(self.reader.sample)
        sizes = {code: len(x.levels) for code, x in values.items() if isinstance(x, Category)}
        count = sum(math.prod(sizes.get(x.code, 1) for x in term) for term in self.terms)
        if count > MOST_COLUMNS:
            raise ValueError(
                f"The terms have {count:,} levels and columns, and the limit is {MOST_COLUMNS}."
            )

    def _sources(self, scope: Scope, values: Values) -> Iterator[tuple[str, Any]]:
        """The cells of the columns from which the numeric factors are computed."""
        for factor in itertools.chain(*self.terms):
            if not isinstance(values[factor.code], Category):
                for name in factor.columns:
                    yield from _cells_of(name, scope.columns[name])

    @property
    def _groupings(self) -> list[Term]:
        return [(x,) for term in self.terms for x in term] + [x for x in self.terms if len(x) > 1]

    @functools.cached_property
    def _columns(self) -> dict[str, _Column]:
        patsy, values = require("patsy", "analytics"), self.values(self.reader.sample)
        factors = {x.code: _StandIn(x.code, _example(values[x.code])) for x in self.expressions}
        terms = [patsy.Term([factors[x.code] for x in term]) for term in self.terms]
        try:
            (info,) = patsy.design_matrix_builders([terms], lambda: iter([{}]), eval_env=0)
        except patsy.PatsyError as error:
            levels = {code: list(x.levels) for code, x in values.items() if isinstance(x, Category)}
            message = f"Cannot code the formula: {error}. The levels are {levels!r:.500}."
            raise ValueError(message) from None
        columns = (x for parts in info.term_codings.values() for x in _columns_of(parts))
        return dict(zip(info.column_names, columns, strict=True))


@attrs.frozen(eq=False)
class _StandIn:
    """A factor in patsy's protocol, which shows its kind and levels and holds no data."""

    code: str
    example: Any
    origin: None = None

    def name(self) -> str:
        return self.code

    def memorize_passes_needed(self, state: Any, environment: Any) -> int:
        return 0

    def eval(self, state: Any, data: Any) -> Any:
        return self.example


def _example(value: Any) -> Any:
    if isinstance(value, Category):
        return require("patsy.builtins", "analytics").C([], value.contrast, list(value.levels))
    return np.zeros(1)


def _columns_of(subterms: Sequence[Any]) -> Iterator[_Column]:
    for subterm in subterms:
        coded = subterm.contrast_matrices
        choices = [
            [(x.code, column) for column in (coded[x].matrix.T if x in coded else [None])]
            for x in subterm.factors
        ]
        # The first factor's level changes fastest.
        yield from (column[::-1] for column in itertools.product(*choices[::-1]))


def _cell_name(code: str, level: Any) -> str:
    return f"{code}[{level}]"


def _cells_of(code: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Category):
        return [(_cell_name(code, x), value.position == at) for at, x in enumerate(value.levels)]
    return [(code, abs(value) > 0)]


def _fault_of(code: str, value: Any) -> tuple[str, Any]:
    if not isinstance(value, Category):
        return f"{code} is infinite", ~arrays.isfinite(value)
    return (
        f"{code} has a level other than {list(value.levels)!r:.300}. A level that is rare at every "
        "site is not named to you, so list it in levels=. The level occurs",
        value.position == RARE,
    )
