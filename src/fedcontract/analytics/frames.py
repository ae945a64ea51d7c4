"""Results as pandas objects, which say what they cover and never take a withheld cell for zero."""

from __future__ import annotations

import html
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract.analytics.queries import Coverage
from fedcontract.analytics.variables import Groups
from fedcontract.extras import require

pandas = require("pandas", "tables")


@attrs.frozen(eq=False)
class _Facts:
    disclosed: Any
    withheld: Any
    coverage: Coverage
    are_counts: bool
    notes: Sequence[str]
    more: Mapping[str, Any]

    @property
    def is_complete(self) -> bool:
        return not self.withheld.to_numpy().any()


class _Result:
    """What a `Frame` and a `Series` share. One that pandas derives from another has no facts."""

    _facts: _Facts | None = None

    def __getattr__(self, name: str) -> Any:
        if (facts := self._facts) is not None:
            own = {"disclosed": facts.disclosed, "withheld": facts.withheld, **facts.more}
            own |= {"sites": facts.coverage.sites, "rows": facts.coverage.rows}
            if name in own:
                return own[name]
        return super().__getattr__(name)  # type: ignore[misc]

    # pandas would skip a NaN, and so count a withheld cell as zero.
    def sum(self, *args: Any, skipna: bool = False, **options: Any) -> Any:
        return super().sum(*args, skipna=skipna, **options)  # type: ignore[misc]

    def cumsum(self, *args: Any, skipna: bool = False, **options: Any) -> Any:
        return super().cumsum(*args, skipna=skipna, **options)  # type: ignore[misc]

    def mean(self, *args: Any, skipna: bool = False, **options: Any) -> Any:
        return super().mean(*args, skipna=skipna, **options)  # type: ignore[misc]

    @property
    def _classes(self) -> tuple[Any, Any]:
        """The classes of what is derived from this. They are plain if nothing is withheld."""
        is_plain = self._facts is not None and self._facts.is_complete
        return (pandas.DataFrame, pandas.Series) if is_plain else (Frame, Series)

    def __repr__(self) -> str:
        text = repr(worded := self._worded())
        if worded.ndim == 1:  # The words are no part of the data.
            text = text.removesuffix(str(worded.dtype)) + str(self.dtype)
        return "\n".join([text, *self._footer()])

    def _repr_html_(self) -> str | None:
        table: str | None = pandas.DataFrame(self._worded())._repr_html_()
        return table and table + "".join(f"<p>{html.escape(x)}</p>" for x in self._footer())

    def _worded(self: Any) -> Any:
        """A plain copy, with words in the withheld cells."""
        plain = (pandas.DataFrame if self.ndim == 2 else pandas.Series)(self)
        if (facts := self._facts) is None or facts.is_complete:
            return plain
        is_withheld = facts.withheld.reindex_like(plain).eq(True) & plain.isna()
        words = facts.disclosed.map(
            lambda x: f"withheld (>{x:.0f})" if facts.are_counts and x > 0 else "withheld"
        )
        return plain.astype(object).map(_tidy).mask(is_withheld, words)

    def _footer(self) -> list[str]:
        if (facts := self._facts) is None:
            return []
        withheld = "A site withheld the cells that rest on too few of its rows."
        return [f"Covers {facts.coverage}.", *[withheld] * (not facts.is_complete), *facts.notes]


class Frame(_Result, pandas.DataFrame):  # type: ignore[misc, name-defined]
    """A DataFrame in which a withheld cell is NaN, and is printed as withheld.

    It has the `sites` and the number of `rows` that it covers. `withheld` marks the cells, and
    `disclosed` has each figure over those sites alone that did not withhold it.
    """

    _constructor = property(lambda self: self._classes[0])
    _constructor_sliced = property(lambda self: self._classes[1])


class Series(_Result, pandas.Series):  # type: ignore[misc, name-defined]
    """A Series with the additions of a `Frame`."""

    _constructor = property(lambda self: self._classes[1])
    _constructor_expanddim = property(lambda self: self._classes[0])


def shown(
    disclosed: Any,
    withheld: Any,
    coverage: Coverage,
    *,
    are_counts: bool = False,
    notes: Sequence[str] = (),
    **more: Any,
) -> Any:
    """A result from a DataFrame or Series and a mask like it. `more` are further attributes."""
    facts = _Facts(disclosed, withheld, coverage, are_counts, notes, more)
    result = (Frame if disclosed.ndim == 2 else Series)(disclosed.mask(withheld))
    object.__setattr__(result, "_facts", facts)
    result.attrs.update(sites=list(coverage.sites), rows=coverage.rows)
    return result


def index_of(groups: Groups) -> Any:
    """An index with an entry for each group, as `groupby` gives it."""
    names = [factor.name for factor in groups.factors]
    if len(names) > 1:
        return pandas.MultiIndex.from_product(groups.labels, names=names)
    return pandas.Index(groups.labels[0], name=names[0]) if names else pandas.RangeIndex(1)


def _tidy(cell: Any) -> Any:
    """A column that holds a word gets no number format from pandas."""
    if not isinstance(cell, float | np.floating):
        return cell
    if np.isnan(cell):
        return "NaN"
    if 0 < abs(float(cell)) < 1e-3:
        return f"{cell:.3e}"
    return np.format_float_positional(cell, pandas.get_option("display.precision"), trim="-")
