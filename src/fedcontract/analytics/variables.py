"""The columns of a study, and how a contract reads each from a row."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract import arrays
from fedcontract.analytics.cells import is_known, looked_up
from fedcontract.data.spellings import value_key
from fedcontract.data.tables.aspects import key_of
from fedcontract.types.source import explain, type_error

GAP, RARE = -1, -2
OTHER = "(other)"
_MOST_CELLS = 1_000_000


@attrs.frozen
class Numeric:
    """A column of numbers. If it `is_whole`, it is known to hold no fractions."""

    name: str
    is_whole: bool = attrs.field(default=False, eq=False)

    @property
    def declared(self) -> Any:
        """The column's type in a contract."""
        return np.float64

    def read(self, row: Any) -> Any:
        """A row's number as float64, or NaN for a gap."""
        return row[self.name]


@attrs.frozen
class Factor:
    """A column of categories. If it `has_rare` values, some rows have none of its `levels`."""

    name: str
    levels: tuple[Any, ...]
    has_rare: bool = False
    is_text: bool = attrs.field()

    @is_text.default
    def _has_text(self) -> bool:
        return any(isinstance(level, str) for level in self.levels)

    @property
    def declared(self) -> Any:
        """The column's type in a contract."""
        return {"key": np.int64} if self.is_text else np.float64

    def read(self, row: Any) -> Any:
        """A row's position in `levels` as int32, or else `GAP` or `RARE`."""
        cell = row[self.name]
        if self.is_text:
            return looked_up({**self._keys(), 0: GAP}, cell["key"], RARE)
        positions = {float(level): at for at, level in enumerate(self.levels)}
        return arrays.where(is_known(cell), looked_up(positions, cell, RARE), GAP)

    def _keys(self) -> dict[int, int]:
        """Each level's keys: at a site that keeps the column verbatim, and at any other."""
        spellings = collections.Counter(map(value_key, self.levels))
        return {
            key_of(level, verbatim=verbatim): at
            for at, level in enumerate(self.levels)
            for verbatim in (True, False)
            if verbatim or spellings[value_key(level)] == 1
        }


@attrs.frozen
class Aspects:
    """A column that is read as some of the fields of `data.tables.aspects`."""

    name: str
    declared: dict[str, Any]


Variable = Numeric | Factor


def named(columns: Any, argument: str) -> list[str]:
    """An argument that names one column or several, as a list."""
    names = list(columns) if isinstance(columns, list | tuple) or _is_index(columns) else [columns]
    if not all(isinstance(name, str) for name in names):
        raise type_error(f"{argument} takes the names of columns, but got {columns!r:.100}.")
    if not names or len(set(names)) < len(names):
        raise ValueError(explain(f"{argument} must name each column once, unlike {names!r:.200}."))
    return names


def _is_index(columns: Any) -> bool:
    """Whether this is an array or a pandas Index. A Series is a column's values, not its name."""
    return getattr(columns, "ndim", 0) == 1 and not hasattr(columns, "iloc")


def check_cells(count: int) -> int:
    """Refuse an analysis that would make each site work out more numbers than it should."""
    if count > _MOST_CELLS:
        problem = f"This needs {count:,} cells, and the limit is {_MOST_CELLS:,}."
        raise ValueError(explain(problem, "Ask for fewer groups, bins or columns at a time."))
    return count


def factor_with(name: str, levels: Any) -> Factor:
    """A factor with the levels that a user gave, in their order."""
    given = () if isinstance(levels, str) else levels
    found = tuple(x.item() if isinstance(x, np.generic) else x for x in given)
    is_text = all(isinstance(x, str) and x.strip() for x in found)
    is_numeric = all(isinstance(x, int | float) and math.isfinite(x) for x in found)
    if not found or len(set(found)) < len(found) or not (is_text or is_numeric):
        problem = f"The levels of {name!r} are {levels!r:.200}."
        raise ValueError(explain(problem, "Give a list of different texts, or of numbers."))
    return Factor(name, found)


@attrs.frozen
class Groups:
    """Every combination of the levels of some factors. Rare values share the level `OTHER`."""

    factors: Sequence[Factor] = ()

    def __attrs_post_init__(self) -> None:
        for factor, labels in zip(self.factors, self.labels, strict=True):
            if not labels:
                raise ValueError(explain(f"Column {factor.name!r} has nothing but gaps."))
        check_cells(math.prod(map(len, self.labels)))

    @property
    def labels(self) -> list[list[Any]]:
        """The levels of each factor."""
        return [[*x.levels, OTHER] if x.has_rare else list(x.levels) for x in self.factors]

    def __len__(self) -> int:
        return math.prod(map(len, self.labels))

    def read(self, row: Any) -> Any:
        """The position of a row's group as int32, which is negative if the row is in none."""
        group: Any = np.int32(0)
        for factor, labels in zip(self.factors, self.labels, strict=True):
            level = factor.read(row)
            if factor.has_rare:
                level = arrays.where(arrays.equal(level, RARE), len(factor.levels), level)
            group = arrays.where((group < 0) | (level < 0), GAP, group * len(labels) + level)
        return group
