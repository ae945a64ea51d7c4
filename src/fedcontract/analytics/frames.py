"""Results as pandas objects, which say what they cover and never take a withheld cell for zero."""

from __future__ import annotations

import html
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract.analytics.queries import Coverage
from fedcontract.analytics.variables import OTHER, Groups
from fedcontract.extras import require
from fedcontract.types.parts import Array
from fedcontract.types.source import explain

pandas = require("pandas", "tables")


BEYOND_NOISE = 5  # Standard deviations.
# A withheld cell is a NaN with bits of its own, as a gap is in R. pandas takes it for any NaN, and
# it stays what it is wherever a copy, a selection or a sum takes it.
_MARK = 0x7FF8_0057_4845_4C44
_WITHHELD = np.uint64(_MARK).view(np.float64).item()


@attrs.frozen(eq=False)
class _Facts:
    disclosed: Any
    withheld: Any
    coverage: Coverage
    are_counts: bool
    notes: Sequence[str]
    more: Mapping[str, Any]


def _in_words(name: str) -> Callable[..., Any]:
    """A method of pandas that writes a table out, which then writes withheld cells as such."""

    def method(self: Any, *args: Any, **options: Any) -> Any:
        return getattr(self._worded(tidy=name in ("to_string", "to_html")), name)(*args, **options)

    return method


class _Result:
    """What a `Frame` and a `Series` share. Of what pandas derives, only a copy has the facts."""

    _facts: _Facts | None = None

    def __getattr__(self, name: str) -> Any:
        if (facts := self._facts) is not None:
            own = {"disclosed": facts.disclosed, "withheld": facts.withheld, **facts.more}
            own |= {"sites": facts.coverage.sites, "rows": facts.coverage.rows}
            if name in own:
                return own[name]
        return super().__getattr__(name)  # type: ignore[misc]

    def copy(self, deep: bool = True) -> Any:
        return _with_facts(self._plain().copy(deep), self._facts)

    def __reduce__(self) -> Any:
        return _with_facts, (self._plain(), self._facts)

    # pandas would skip a NaN, and so count a withheld cell as zero.
    def sum(self, *args: Any, skipna: bool = False, **options: Any) -> Any:
        return super().sum(*args, skipna=skipna, **options)  # type: ignore[misc]

    def cumsum(self, *args: Any, skipna: bool = False, **options: Any) -> Any:
        return super().cumsum(*args, skipna=skipna, **options)  # type: ignore[misc]

    def mean(self, *args: Any, skipna: bool = False, **options: Any) -> Any:
        return super().mean(*args, skipna=skipna, **options)  # type: ignore[misc]

    def groupby(self, *args: Any, **options: Any) -> Any:
        if self._has_withheld():
            problem = "pandas would count the withheld cells of this result as zero in each group."
            way_out = "Ask the sites for the larger groups, or group the result's `disclosed`."
            raise ValueError(explain(problem, way_out))
        return self._plain().groupby(*args, **options)

    to_csv, to_excel, to_string = map(_in_words, ["to_csv", "to_excel", "to_string"])
    to_latex, to_markdown = map(_in_words, ["to_latex", "to_markdown"])

    @property
    def _classes(self) -> tuple[Any, Any]:
        """The classes of what is derived from this. They are plain if nothing is withheld."""
        is_plain = self._facts is not None and not self._facts.withheld.to_numpy().any()
        return (pandas.DataFrame, pandas.Series) if is_plain else (Frame, Series)

    def __repr__(self) -> str:
        text = repr(worded := self._worded())
        if worded.ndim == 1:  # The words are no part of the data.
            text = text.removesuffix(str(worded.dtype)) + str(self.dtype)
        return "\n".join([text, *self._footer()])

    def _repr_html_(self) -> str | None:
        table: str | None = pandas.DataFrame(self._worded())._repr_html_()
        return table and table + "".join(f"<p>{html.escape(x)}</p>" for x in self._footer())

    def _plain(self: Any) -> Any:
        plain = (pandas.DataFrame if self.ndim == 2 else pandas.Series)(self)
        plain.attrs = self.attrs
        return plain

    def _has_withheld(self) -> bool:
        return any(map(_is_withheld, self._plain().to_numpy().flat))

    def _worded(self, *, tidy: bool = True) -> Any:
        """A plain copy, with words in the withheld cells."""
        if not self._has_withheld():
            return self._plain()
        cells, words = self._plain().astype(object), "withheld"
        if (facts := self._facts) is not None and facts.are_counts:
            axes = zip(cells.axes, facts.disclosed.axes, strict=True)
            if all(own.equals(first) for own, first in axes):  # A copy may have been relabelled.
                words = facts.disclosed.map(lambda x: f"withheld (>{x:.0f})" if x else "withheld")
        return (cells.map(_tidy).astype(object) if tidy else cells).mask(
            cells.map(_is_withheld), words
        )

    def _footer(self) -> list[str]:
        withheld = ["A site withheld the cells that rest on too few of its rows."]
        withheld *= self._has_withheld()
        if (facts := self._facts) is None:
            return withheld
        return [f"Covers {facts.coverage}.", *withheld, *facts.notes]


class Frame(_Result, pandas.DataFrame):  # type: ignore[misc, name-defined]
    """A DataFrame in which a withheld cell is NaN, and is printed as withheld.

    It has the `sites` and the number of `rows` that it covers. `withheld` marks the cells, and
    `disclosed` has each figure over those sites alone that did not withhold it.
    """

    _constructor = property(lambda self: self._classes[0])
    _constructor_sliced = property(lambda self: self._classes[1])
    to_html = _in_words("to_html")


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
    result = _with_facts(_marked(disclosed, withheld), facts)
    result.attrs.update(sites=list(coverage.sites), rows=coverage.rows)
    return result


def _with_facts(plain: Any, facts: _Facts | None) -> Any:
    result = (Frame if plain.ndim == 2 else Series)(plain)
    result.attrs = plain.attrs
    object.__setattr__(result, "_facts", facts)
    return result


def _marked(disclosed: Any, withheld: Any) -> Any:
    """The figures with the mark in each withheld cell. pandas's `mask` would write its own NaN."""
    if disclosed.ndim == 2:
        columns = {name: _marked(disclosed[name], withheld[name]) for name in disclosed}
        return pandas.DataFrame(columns, disclosed.index, disclosed.columns)
    if not withheld.any():
        return disclosed.copy()
    cells = np.where(withheld, _WITHHELD, disclosed.to_numpy())
    return pandas.Series(cells, disclosed.index, cells.dtype, disclosed.name)


def _is_withheld(cell: Any) -> bool:
    return isinstance(cell, float) and np.float64(abs(cell)).view(np.uint64) == _MARK


def index_of(groups: Groups) -> Any:
    """An index with an entry for each group, as `groupby` gives it."""
    names = [factor.name for factor in groups.factors]
    if len(names) > 1:
        return pandas.MultiIndex.from_product(groups.labels, names=names)
    return pandas.Index(groups.labels[0], name=names[0]) if names else pandas.RangeIndex(1)


def stand_out(index: Any, counts: Array, noise: float) -> Array:
    """Which groups of a noisy result to show: those with `OTHER` only if they surely have rows."""
    is_other = index.to_frame().isin([OTHER]).any(axis="columns").to_numpy()
    return np.asarray(~is_other | (counts > BEYOND_NOISE * noise))


def _tidy(cell: Any) -> Any:
    """A column that holds a word gets no number format from pandas."""
    if not isinstance(cell, float | np.floating):
        return cell
    if np.isnan(cell):
        return "NaN"
    if 0 < abs(float(cell)) < 1e-3:
        return f"{cell:.3e}"
    return np.format_float_positional(cell, pandas.get_option("display.precision"), trim="-")
