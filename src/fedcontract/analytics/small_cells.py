"""Whether a model's sums may leave each site as they are, only as secure sums, or not at all.

A site withholds a sum to which only a few of its rows add. A model's sums are centred and rotated,
so every row adds to each, and that rule would never apply. So the groups of rows that the sums
single out, its cells, are first counted as they are. A site says whether it would withhold any of
those counts, but not which: the cells that one person is in would spell out that person's row.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fedcontract import arrays
from fedcontract.analytics import gathering
from fedcontract.analytics.cells import is_known
from fedcontract.analytics.gathering import CannotPool, Gatherer, WithheldError, matrix, sites_in
from fedcontract.analytics.study import Sums
from fedcontract.escaping import printable
from fedcontract.tracing.intrinsics import sequence_range, sequence_record_sum
from fedcontract.types.parts import Array

_LARGEST_RULE = 256
# A site with fewer rows for each cell sends about as many sums as its rows have values.
_ROWS_A_CELL = 3


class Marks(NamedTuple):
    """Conditions on rows: the cells that they are in, and what is wrong with them, by name.

    The first cell has all the rows that count. An `implied` cell, such as a reference level, is no
    column of the model.
    """

    cells: Mapping[str, Any]
    faults: Mapping[str, Any]
    implied: frozenset[str] = frozenset()


def survey(
    gatherer: Gatherer, mark: Callable[[Any], Marks], sample: Marks
) -> tuple[Gatherer, set[str]]:
    """The way to gather a model's sums, and the cells that hold rows. Faulty rows are refused.

    `sample` has the names that `mark` gives.
    """
    cells = _Cells(gatherer, mark, sample)
    found = cells.flags(faults=..., occupied=..., withholds=..., has_few=...)
    for index in np.flatnonzero(found.withheld["faults"])[:1]:
        fault = printable(list(sample.faults)[index])
        raise ValueError(f"{fault} at {sites_in(cells.flags(faults=index))}.")

    withholds, counts = found.withheld["withholds"], found.disclosed["occupied"]
    if withholds or found.withheld["has_few"]:
        try:
            with gatherer.pooling() as pooled:
                counts = cells.pooled_counts(pooled, checks=bool(withholds))
            gatherer = pooled
        except CannotPool as reason:
            if withholds:
                raise cells.withheld_at_a_site(str(reason)) from reason.__cause__
    return gatherer, {name for name, count in zip(sample.cells, counts, strict=True) if count}


def least_count(gatherer: Gatherer) -> float:
    """The fewest rows whose sum every site would disclose.

    No contract can read a site's rule, so the sites count made-up records and withhold as usual.
    """

    def counts_of_made_up_records(rows: Any) -> Any:
        sizes = np.arange(1, _LARGEST_RULE + 1, dtype=np.int32)
        records = sequence_range(_LARGEST_RULE)
        return sequence_record_sum(records, lambda at: arrays.cast(at < sizes, np.float64))

    query = gatherer.study.query(counts_of_made_up_records, gatherer.variables.values())
    too_small = np.count_nonzero(query().withheld)
    return int(too_small) + 1 if too_small < _LARGEST_RULE else math.inf


class _Cells:
    """Questions about the matrix that counts the rows in each pair of cells."""

    def __init__(self, gatherer: Gatherer, mark: Callable[[Any], Marks], sample: Marks) -> None:
        self._mark, self._names = mark, list(sample.cells)
        count = len(self._names)
        is_column = np.array([name not in sample.implied for name in self._names])
        # The entries that the sums single out: each cell, and then the overlaps of two columns.
        overlaps = np.argwhere(np.triu(np.outer(is_column, is_column), 1))
        self._pairs = np.concatenate([np.arange(count).repeat(2).reshape(-1, 2), overlaps])
        self._positions = (self._pairs @ [count, 1]).astype(np.int32)
        self._shapes = {
            "faults": (len(sample.faults),),
            "occupied": (count,),
            "first_withheld": (len(self._pairs),),
            "withholds": (),
            "has_few": (),
        }

        def small_cells(rows: Any, asked: Any) -> dict[str, Any]:
            found = self._flags_at_site(gathering.by_record(self._counts)(rows))
            return {name: arrays.where(asked[name], each, 0) for name, each in found.items()}

        self._ask = gatherer.study.query(small_cells, gatherer.variables.values())

    def flags(self, **entries: Any) -> Sums:
        """The sites' flags. All are zero but the entries that are asked for."""
        asked = {name: np.zeros(shape, bool) for name, shape in self._shapes.items()}
        for name, index in entries.items():
            asked[name][index] = True
        return self._ask(asked)

    def pooled_counts(self, pooled: Gatherer, *, checks: bool) -> Array:
        """Each cell's rows at all sites. With `checks`, any entry that stays small is refused."""

        def rows_in_cells(rows: Any, wanted: Any) -> dict[str, Any]:
            counts = self._singled_out(self._counts(rows)["cells"])
            return {"counts": arrays.where(self._ranks < wanted, counts, 0)}

        ask, count = pooled.query(rows_in_cells), len(self._names)
        least = least_count(pooled) if checks else 1
        # A cell is known to be large before its parts are counted, or they would describe its rows.
        for wanted in sorted({1, count, len(self._pairs)}) if checks else [count]:
            counts: Array = ask(np.int32(wanted))["counts"]
            for index in np.flatnonzero((counts > 0) & (counts < least))[:1]:
                raise self._too_few(index, "at all the sites together, so a model's sums")
        return counts[:count]

    def withheld_at_a_site(self, reason: str) -> WithheldError:
        """The refusal that names a site, and the first entry that it withholds."""
        index = np.flatnonzero(self.flags(first_withheld=...).withheld["first_withheld"])[0]
        sites = sites_in(self.flags(first_withheld=index))
        return self._too_few(index, f"at {sites}, so its sums", f" {reason}", " or that site")

    @property
    def _ranks(self) -> Array:
        return np.arange(len(self._pairs), dtype=np.int32)

    def _counts(self, rows: Any) -> dict[str, Any]:
        marks = self._mark(rows)
        inside = matrix(list(marks.cells.values()))
        faulty = arrays.sum(matrix(list(marks.faults.values())), axis=1)
        return {"cells": inside @ arrays.transpose(inside), "faults": faulty}

    def _singled_out(self, counts: Any) -> Any:
        return arrays.take(arrays.reshape(counts, [-1]), self._positions)

    def _flags_at_site(self, counts: Any) -> dict[str, Any]:
        own, none = self._singled_out(counts.cells), len(self._pairs)
        first = arrays.min(arrays.where(is_known(own), np.int32(none), self._ranks))
        sizes, rows = arrays.take(own, self._ranks[: len(self._names)]), arrays.take(own, 0)
        is_thin = (rows > 0) & (rows < _ROWS_A_CELL * len(self._names))
        raised = {
            "faults": counts.faults != 0,
            "first_withheld": self._ranks == first,
            "withholds": first < none,
            "has_few": is_thin | ~arrays.all(is_known(counts.cells)),
        }
        # A flag is raised by withholding it, since that names the site.
        flags = {name: arrays.where(x, np.float64("nan"), 0) for name, x in raised.items()}
        return flags | {"occupied": arrays.where(first < none, 0, arrays.minimum(sizes, 1))}

    def _too_few(self, index: Any, sums: str, reason: str = "", more: str = "") -> WithheldError:
        names = [printable(self._names[at]) for at in dict.fromkeys(self._pairs[index])]
        return WithheldError(
            f"Too few rows have {' and '.join(names)} {sums} would disclose their values.{reason} "
            "Merge a level with another, as in I(stage >= 2) or pain.isin(['dull', 'sharp']), "
            f"or leave out a term{more}."
        )
