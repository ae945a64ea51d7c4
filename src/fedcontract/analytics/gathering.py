"""How a model's sums leave the sites: as each site's record sums, or as secure sums over all.

The second kind are openly not record sums, so a site that admits nothing else refuses them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract import arrays
from fedcontract.analytics.study import Study, Sums
from fedcontract.analytics.variables import Variable
from fedcontract.executors.remote import rule_of
from fedcontract.ir.failures import ClientError
from fedcontract.tracing.intrinsics import sequence_record_sum, sequence_stack

# Sums over the rows that it is given, which are one record's scalars or a table's vectors.
Totals = Callable[..., Mapping[str, Any]]


class WithheldError(ValueError):
    """A result needs a sum that a site withholds, because too few rows add to it."""


class CannotPool(Exception):
    """A sentence on why secure sums cannot hide one site's rows among the others'."""


@attrs.frozen(eq=False)
class Gatherer:
    """Makes a study's queries. If it `is_pooled`, only totals over all sites are ever seen."""

    study: Study
    variables: Mapping[str, Variable]
    is_pooled: bool = False

    def query(self, totals: Totals, *, needs_table: bool = False) -> Callable[..., Any]:
        """A function that runs one round, and gives the totals over all sites.

        A site cannot withhold part of a sum over its whole table, so such a sum is always secure.
        """
        is_whole = needs_table or self.is_pooled
        at_site = _by_table(totals) if is_whole else by_record(totals)
        secure = is_whole and len(self.study.sites) > 1
        query = self.study.query(at_site, self.variables.values(), secure=secure)

        def ask(*given: Any) -> Any:
            sums = query(*given)
            if not sums.is_complete:
                raise WithheldError(
                    f"A sum for the model is withheld at {sites_in(sums)}, because too few of the "
                    "rows there add to it."
                )
            return sums.total

        return ask

    @contextlib.contextmanager
    def pooling(self) -> Iterator[Gatherer]:
        """A gatherer that `is_pooled`. A site's refusal of its queries becomes `CannotPool`."""
        if len(self.study.sites) == 1:
            raise CannotPool("No other site's rows can hide them.")
        try:
            yield attrs.evolve(self, is_pooled=True)
        except ClientError as error:
            if not all(map(rule_of, error.failures.values())):
                raise
            reason = f"A secure sum over the sites would hide them, but it was refused ({error})."
            raise CannotPool(reason) from error


def by_record(totals: Totals) -> Callable[..., Any]:
    """A site's function that takes `totals` as a record sum."""

    def at_site(rows: Any, *given: Any) -> Any:
        return sequence_record_sum(rows, lambda row: totals(row, *given))

    at_site.__name__ = totals.__name__
    return at_site


def _by_table(totals: Totals) -> Callable[..., Any]:
    def at_site(rows: Any, *given: Any) -> Any:
        return totals(sequence_stack(rows), *given)

    at_site.__name__ = totals.__name__
    return at_site


def matrix(columns: Sequence[Any]) -> Any:
    """Floats with a row for each of a model's columns, and a column for each record."""
    if len(columns) == 1:
        return arrays.reshape(arrays.cast(columns[0], np.float64), [1, -1])
    half = len(columns) // 2
    return arrays.concatenate(matrix(columns[:half]), matrix(columns[half:]))


def sites_in(sums: Sums) -> str:
    """The sites that withheld something, in words."""
    if not sums.withholders:
        return "a site that the secure sum does not name"
    return ("the sites " if sums.withholders[1:] else "the site ") + ", ".join(sums.withholders)
