"""What the results of all models share: estimates with their errors, and a summary."""

from __future__ import annotations

import html
import math
import statistics
import textwrap
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract.analytics.frames import pandas
from fedcontract.analytics.study import Coverage
from fedcontract.escaping import printable
from fedcontract.types.parts import Array

_STAYS = "has a value for each row, and rows stay at the sites."
_INSTEAD = {
    "fit": "is not needed: this is the fitted model already.",
    **dict.fromkeys(["fittedvalues", "mu", "resid", "resid_deviance", "resid_pearson"], _STAYS),
    **dict.fromkeys(["resid_response", "martingale_residuals", "schoenfeld_residuals"], _STAYS),
    "baseline_cumulative_hazard": "would disclose the times of events. Use kaplan_meier.",
}


@attrs.frozen(eq=False, repr=False)
class Summary:
    """A model's facts and its `table` of coefficients, which show as text or in a notebook."""

    title: str
    facts: dict[str, Any]
    table: Any
    coverage: Coverage

    def as_text(self) -> str:
        """The summary as plain text."""
        names = ["", *map(printable, self.table.index)]
        columns = [[name, *map(_shown, values)] for name, values in self.table.items()]
        padded = [_padded(names, str.ljust), *(_padded(x, str.rjust) for x in columns)]
        header, *body = map("   ".join, zip(*padded, strict=True))
        labels, values = [f"{x}:" for x in self.facts], list(map(_shown, self.facts.values()))
        halves = [
            map(
                "  ".join,
                zip(
                    _padded(labels[at::2], str.ljust),
                    _padded(values[at::2], str.rjust),
                    strict=True,
                ),
            )
            for at in (0, 1)
        ]
        facts = list(map("    ".join, zip(*halves, strict=True)))
        width = max(len(header), len(facts[0]))
        covers = textwrap.wrap(printable(f"Covers {self.coverage}"), width)
        top = [self.title.center(width).rstrip(), "=" * width, *facts, *covers, "=" * width]
        return "\n".join([*top, header, "-" * width, *body, "=" * width])

    def as_html(self) -> str:
        """The summary as HTML."""
        cells = [
            f"<th>{label}</th><td>{html.escape(_shown(value))}</td>"
            for label, value in self.facts.items()
        ]
        rows = "".join(f"<tr>{a}{b}</tr>" for a, b in zip(cells[::2], cells[1::2], strict=True))
        covers = f"<p>Covers {html.escape(str(self.coverage))}</p>"
        table = self.table.to_html(float_format=_shown)
        return f"<table><caption>{self.title}</caption>{rows}</table>{covers}{table}"

    __repr__ = as_text
    _repr_html_ = as_html


@attrs.frozen(eq=False, kw_only=True, repr=False)
class Covering:
    """A result that says which sites and how many rows it rests on."""

    coverage: Coverage

    @property
    def sites(self) -> tuple[str, ...]:
        """The ids of the sites that the result covers."""
        return self.coverage.sites

    @property
    def rows(self) -> int:
        """The number of rows that the result covers, which are those without a gap."""
        return self.coverage.rows


@attrs.frozen(eq=False, kw_only=True, repr=False)
class Estimates(Covering):
    """A fitted model's coefficients. Tests and intervals use the normal distribution."""

    _names: Sequence[str]
    _estimates: Array
    _covariance: Array
    iterations: int
    llf: float
    llnull: float

    @property
    def nobs(self) -> int:
        """statsmodels' name for `rows`."""
        return self.rows

    @property
    def params(self) -> Any:
        """The coefficients, as a Series by term."""
        return self._series(self._estimates)

    @property
    def bse(self) -> Any:
        """The standard errors."""
        return self._series(np.sqrt(np.diag(self._covariance)))

    @property
    def tvalues(self) -> Any:
        """Each coefficient divided by its standard error."""
        return self.params / self.bse

    @property
    def pvalues(self) -> Any:
        """The two-sided p-values of Wald's tests."""
        return self._series([math.erfc(abs(z) / math.sqrt(2)) for z in self.tvalues])

    @property
    def aic(self) -> float:
        """Akaike's information criterion."""
        return 2 * len(self._names) - 2 * self.llf

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, from the log-likelihood."""
        return math.log(self.rows) * len(self._names) - 2 * self.llf

    bic_llf = bic

    def cov_params(self) -> Any:
        """The covariance of the coefficients, as a DataFrame."""
        return pandas.DataFrame(self._covariance, self._names, self._names, copy=True)

    def conf_int(self, alpha: float = 0.05) -> Any:
        """Confidence intervals, with the lower ends in the column 0 and the upper ends in 1."""
        margin = normal_quantile(alpha) * self.bse
        ends = {0: self.params - margin, 1: self.params + margin}
        return pandas.DataFrame(ends)

    def summary(self, alpha: float = 0.05) -> Summary:
        """The fit as a table, with the sites and rows that it covers."""
        table = pandas.DataFrame(self._columns(alpha))
        return Summary(*self._heading(), table, self.coverage)

    def _heading(self) -> tuple[str, dict[str, Any]]:
        """The summary's title, and its facts in pairs."""
        raise NotImplementedError

    def _columns(self, alpha: float) -> dict[str, Any]:
        tests = {"z": self.tvalues, "P>|z|": self.pvalues}
        return {"coef": self.params, "std err": self.bse, **tests, **self._interval(alpha)}

    def _interval(self, alpha: float) -> dict[str, Any]:
        ends = self.conf_int(alpha)
        return {f"[{alpha / 2:g}": ends[0], f"{1 - alpha / 2:g}]": ends[1]}

    def _series(self, values: Any) -> Any:
        return pandas.Series(values, self._names, copy=True)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"{name} {_INSTEAD.get(name, f'is no field of {type(self).__name__}.')}"
        )

    def __repr__(self) -> str:
        return self.summary().as_text()

    def _repr_html_(self) -> str:
        return self.summary().as_html()


def normal_quantile(alpha: float) -> float:
    """The half-width, in standard errors, of an interval that misses with the chance `alpha`."""
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must be between 0 and 1, such as 0.05, but is {alpha!r}.")
    return -statistics.NormalDist().inv_cdf(alpha / 2)


def _shown(value: Any) -> str:
    if not isinstance(value, float):
        return printable(str(value))
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e7 else f"{value:.2e}"


def _padded(texts: Sequence[str], justify: Any) -> list[str]:
    width = max(map(len, texts))
    return [justify(text, width) for text in texts]
