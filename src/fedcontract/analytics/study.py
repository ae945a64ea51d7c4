"""The sites of an analysis, what their columns hold, and how their sums are taken."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import attrs

from fedcontract.analytics import discovery
from fedcontract.analytics.queries import Coverage, Query, Sites, Sums
from fedcontract.analytics.variables import Aspects, Factor, Numeric, Variable, factor_with
from fedcontract.data.schema import Schema
from fedcontract.data.tables.aspects import Kind
from fedcontract.types.source import explain

__all__ = ["Coverage", "Study", "Sums"]


class Study:
    """A table's clients or a federation's, with the settings that several analyses share.

    Every function of `analytics` takes a study in the place of the data. A study asks the sites
    only once what a column holds, and all its results cover the same sites.

    With `secure`, the server sees only totals. `levels` maps a column to its categories, in the
    order in which results list them, so that the sites are not asked. Clients that have a
    `Schema` are asked for no types or levels that it declares. With `min_records`, a table's
    clients withhold what deployed sites with that rule would.
    """

    def __init__(
        self,
        data: Any,
        *,
        secure: bool = False,
        levels: Mapping[str, Sequence[Any]] | None = None,
        min_records: int | None = None,
    ) -> None:
        self.secure = secure
        self._sites = Sites(data, min_records)
        self._given = {name: factor_with(name, x) for name, x in (levels or {}).items()}
        self._kinds: dict[str, Kind] = {}
        self._factors: dict[str | Factor, Factor] = {}
        self.schema = self._sites.schema

    @classmethod
    def of(
        cls, data: Any, *, secure: bool = False, levels: Mapping[str, Sequence[Any]] | None = None
    ) -> Study:
        """A study of some data, or an existing study with these settings added to its own."""
        if not isinstance(data, Study):
            return cls(data, secure=secure, levels=levels)
        study = copy.copy(data)
        study.secure = secure or data.secure
        study._given = data._given | {x: factor_with(x, own) for x, own in (levels or {}).items()}
        return study

    @property
    def sites(self) -> tuple[str, ...]:
        """The ids of the sites that the study covers."""
        return self._sites.ids

    def given(self, name: str) -> Factor | None:
        """A column's levels, if they were given or the schema declares them."""
        if name in self._given or self.schema is None:
            return self._given.get(name)
        declared = self.schema.columns[self.schema.column_named(name)]
        levels = (False, True) if declared.type == "flag" else declared.categories
        return Factor(name, levels) if levels else None

    def query(
        self,
        at_site: Callable[..., Any],
        variables: Iterable[Variable | Aspects],
        *,
        secure: bool = False,
    ) -> Query:
        """A contract that adds up a function of each site's rows, which have these columns."""
        return Query(self._sites, at_site, variables, secure=secure or self.secure)

    def variables(
        self, names: Iterable[str], *, categorical: Collection[str] = (), flags: bool = True
    ) -> dict[str, Variable]:
        """Columns as factors if they are text, `categorical` or have given levels, or as numbers.

        With `flags`, a column of true and false is a factor too.
        """
        names = list(dict.fromkeys(names))
        kinds = self._kinds_of([name for name in names if name not in self._given])
        coded = {*discovery.TEXT, Kind.FLAG} if flags else discovery.TEXT
        sought = {x: kind for x, kind in kinds.items() if kind in coded or x in categorical}
        for name in kinds:
            # A site refuses a value outside the schema, so there is nothing to ask.
            if (declared := self.given(name)) and (name in sought or kinds[name] is not Kind.FLAG):
                self._factors[name], sought[name] = declared, kinds[name]
        # A factor with given levels is remembered under those, since another call may give others.
        keys = {x: self._given.get(x, x) for x in names if x in sought or x in self._given}
        unknown = {name: kind for name, kind in sought.items() if name not in self._factors}
        new = discovery.factors_of(self.query, unknown) if unknown else []
        new += [
            key for key in keys.values() if isinstance(key, Factor) and key not in self._factors
        ]
        others = discovery.have_other_values(self.query, new) if new else []
        for factor, has_rare in zip(new, others, strict=True):
            self._factors[keys[factor.name]] = attrs.evolve(factor, has_rare=has_rare)
        return {
            name: self._factors[keys[name]] if name in keys else Numeric(name) for name in names
        }

    def factors(self, names: Sequence[str]) -> list[Factor]:
        """Columns as categories, whatever they hold."""
        found = self.variables(names, categorical=names)
        return [factor for name in names if isinstance(factor := found[name], Factor)]

    def numbers(self, names: Iterable[str]) -> dict[str, Numeric]:
        """Columns that must hold numbers. True and false are 1 and 0."""
        kinds = self._kinds_of(list(dict.fromkeys(names)))
        for name, kind in kinds.items():
            if kind in discovery.TEXT:
                raise ValueError(explain(f"Column {name!r} is text, where numbers are needed."))
        return {name: Numeric(name, kind is not Kind.FRACTION) for name, kind in kinds.items()}

    def _kinds_of(self, names: Sequence[str]) -> dict[str, Kind]:
        if self.schema is not None:
            return {name: _kind_of(self.schema, name) for name in names}
        if unknown := [name for name in names if name not in self._kinds]:
            self._kinds.update(discovery.kinds_of(self.query, unknown))
        return {name: self._kinds[name] for name in names}

    def __repr__(self) -> str:
        return f"<Study of {len(self.sites):,} sites>"


def _kind_of(schema: Schema, name: str) -> Kind:
    declared = schema.columns[schema.column_named(name)]
    if declared.categories and not declared.is_text:
        return Kind.FRACTION if any(x % 1 for x in declared.categories) else Kind.INTEGER
    kinds = {"category": Kind.TEXT, "flag": Kind.FLAG, "integer": Kind.INTEGER}
    return kinds.get(declared.type, Kind.FRACTION)
