"""How a model's sums leave the sites, given that some of their cells may be small.

A site withholds a sum to which only a few of its rows add. A model's sums are centred and rotated,
so every row adds to each, and that rule would never apply. So the groups of rows that the sums
single out are first counted as they are. If a site withholds none of those counts, it sends record
sums. Otherwise its small groups are hidden among the other sites' rows by secure sums, provided
that the pooled groups are large enough for every site's rule. Those sums are openly not record
sums, so a site that admits nothing else refuses them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from fedcontract import arrays
from fedcontract.analytics.study import Study, Sums
from fedcontract.analytics.variables import Variable
from fedcontract.escaping import printable
from fedcontract.ir.failures import ClientError
from fedcontract.tracing.intrinsics import sequence_range, sequence_record_sum, sequence_stack
from fedcontract.types.parts import Array

_LARGEST_RULE = 256

# Sums over the rows that it is given, which are one record's scalars or a table's vectors.
Totals = Callable[..., Mapping[str, Any]]


class WithheldError(ValueError):
    """A result needs a sum that a site withholds, because too few rows add to it."""


class Marks(NamedTuple):
    """Conditions on rows: the groups that they are in, and what is wrong with them, by name.

    An `implied` cell, such as a reference level, is no column of the model.
    """

    cells: Mapping[str, Any]
    faults: Mapping[str, Any]
    implied: frozenset[str] = frozenset()


@attrs.frozen(eq=False)
class Gatherer:
    """Makes a study's queries. If it `is_pooled`, only totals over all sites are ever seen."""

    study: Study
    variables: Mapping[str, Variable]
    subject: str = "the model"
    is_pooled: bool = False

    def query(self, totals: Totals, *, needs_table: bool = False) -> Callable[..., Any]:
        """A function that runs one round, and gives the totals over all sites."""
        at_site = _by_table(totals) if needs_table or self.is_pooled else by_record(totals)
        query = self.study.query(at_site, self.variables.values(), secure=self.is_pooled)

        def ask(*given: Any) -> Any:
            sums = query(*given)
            if not sums.is_complete:
                raise WithheldError(
                    f"A sum for {printable(self.subject)} is withheld at {sites_in(sums)}, because "
                    "too few of the rows there add to it."
                )
            return sums.total

        return ask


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


def survey(
    gatherer: Gatherer, mark: Callable[[Any], Marks], sample: Marks
) -> tuple[Gatherer, set[str]]:
    """The way to gather a model's sums, and the cells that hold rows. Faulty rows are refused.

    `sample` has the names that `mark` gives. Only flags leave a site in the survey's first round.
    """
    study, variables = gatherer.study, gatherer.variables.values()
    cells, faults = list(sample.cells), list(sample.faults)

    def rows_in_cells(rows: Any) -> dict[str, Any]:
        marks = mark(rows)
        inside = matrix(list(marks.cells.values()))
        faulty = arrays.sum(matrix(list(marks.faults.values())), axis=1)
        return {"cells": inside @ arrays.transpose(inside), "faults": faulty}

    def small_cells(rows: Any, asked: Any) -> dict[str, Any]:
        # A fault is reported as withheld too, since that names the site.
        counts = by_record(rows_in_cells)(rows)
        flags = {
            "cells": arrays.minimum(counts.cells, 1),
            "faults": arrays.where(counts.faults == 0, counts.faults, np.nan),
        }
        return {name: arrays.where(asked[name], each, 0) for name, each in flags.items()}

    query = study.query(small_cells, variables)
    everything = {"cells": np.ones((len(cells),) * 2, bool), "faults": np.ones(len(faults), bool)}

    def sites_with(kind: str, index: Any) -> str:
        asked = {name: np.zeros_like(each) for name, each in everything.items()}
        asked[kind][index] = True
        return sites_in(query(asked))

    def too_few(are_small: Array, reason: str) -> WithheldError:
        pairs = np.argwhere(np.triu(are_small)).tolist()
        first, second = min(pairs, key=lambda pair: pair[0] != pair[1])
        group = " and ".join(dict.fromkeys([cells[first], cells[second]]))
        return WithheldError(
            f"Too few rows have {printable(group)} at {sites_with('cells', (first, second))}, "
            f"which withholds their sums. {reason} Merge levels, or leave out a term or that site."
        )

    found = query(everything)
    for index in np.flatnonzero(found.withheld["faults"])[:1]:
        raise ValueError(f"{printable(faults[index])} at {sites_with('faults', index)}.")
    are_small = found.withheld["cells"] > 0
    holders = found.disclosed["cells"] + found.withheld["cells"]
    occupied = {name for name, count in zip(cells, np.diag(holders), strict=True) if count}
    if not are_small.any():
        return gatherer, occupied

    # The overlap with an implied cell is in no sum. It is hidden if it can be, and stops nothing.
    is_column = np.array([name not in sample.implied for name in cells])
    are_withheld = are_small & (np.outer(is_column, is_column) | np.eye(len(cells), dtype=bool))
    if (are_alone := are_withheld & (holders == 1)).any():
        raise too_few(are_alone, "No other site has such rows to hide them in a secure sum.")
    pooled = attrs.evolve(gatherer, is_pooled=True)
    try:
        counts = pooled.query(rows_in_cells)()["cells"]
    except ClientError as error:
        if are_withheld.any():
            raise too_few(are_withheld, unable_to_pool(error)) from error
        return gatherer, occupied
    if (stay_small := are_withheld & (counts < least_count(gatherer))).any():
        raise too_few(stay_small, "All the sites together have too few to hide them.")
    return pooled, occupied


def least_count(gatherer: Gatherer) -> float:
    """The fewest rows whose sum every site would disclose, found from sums of made-up records."""

    def counts_of_made_up_records(rows: Any) -> Any:
        sizes = np.arange(1, _LARGEST_RULE + 1, dtype=np.int32)
        records = sequence_range(_LARGEST_RULE)
        return sequence_record_sum(records, lambda at: arrays.cast(at < sizes, np.float64))

    query = gatherer.study.query(counts_of_made_up_records, gatherer.variables.values())
    too_small = np.count_nonzero(query().withheld)
    return int(too_small) + 1 if too_small < _LARGEST_RULE else math.inf


def unable_to_pool(error: Exception) -> str:
    """A sentence on why secure sums could not stand in for what a site withholds."""
    return f"A secure sum over the sites would hide them, but it was not run ({error})."


def sites_in(sums: Sums) -> str:
    """The sites that withheld something, in words."""
    if not sums.withholders:
        return "a site that the secure sum does not name"
    return ("the sites " if sums.withholders[1:] else "the site ") + ", ".join(sums.withholders)
