"""Kaplan-Meier curves on a grid of times, from counts of events and censorings between them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from fedcontract import arrays
from fedcontract.analytics import gathering
from fedcontract.analytics.cells import Tally, position_among
from fedcontract.analytics.formulas import Design
from fedcontract.analytics.frames import pandas, shown
from fedcontract.analytics.gathering import CannotPool, Gatherer, WithheldError
from fedcontract.analytics.hazards import FollowUp
from fedcontract.analytics.model_rows import ModelRows
from fedcontract.analytics.results import Covering, normal_quantile
from fedcontract.analytics.small_cells import least_count
from fedcontract.analytics.study import Coverage, Study
from fedcontract.analytics.variables import Groups
from fedcontract.display import figures
from fedcontract.types.parts import Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_CELLS = 100_000
# How follow-up ends: by censoring or by the event, before the next time of the grid or just then.
_ENDINGS = 4
_CENSORED, _EVENTS, _THEN = [0, 1], [2, 3], [1, 3]
_COLUMNS = ["Surv prob", "Surv prob SE", "num at risk", "num events"]


@attrs.frozen(eq=False, repr=False)
class SurvivalCurves(Covering):
    """Kaplan-Meier curves. A figure that is withheld is NaN, and is printed as withheld."""

    _cells: Any
    duration: str

    @property
    def table(self) -> Any:
        """A row for each group and time, with the columns of statsmodels' `SurvfuncRight`."""
        return self._shown(self._cells)

    @property
    def surv_prob(self) -> Any:
        """The chance of surviving beyond each time."""
        return self._shown(self._cells["Surv prob"])

    @property
    def surv_prob_se(self) -> Any:
        """Its standard error, by Greenwood's formula."""
        return self._shown(self._cells["Surv prob SE"])

    @property
    def withheld(self) -> Any:
        """Whether each row of the table is withheld."""
        return self._cells["Surv prob"].isna().rename("withheld")

    def conf_int(self, alpha: float = 0.05) -> Any:
        """Pointwise intervals on the scale of log(-log), with the ends in the columns 0 and 1."""
        survival, error = self._cells["Surv prob"], self._cells["Surv prob SE"]
        with np.errstate(all="ignore"):
            spread = error / (survival * np.log(survival))
            power = np.exp(normal_quantile(alpha) * spread.fillna(0))
        ends = {0: survival ** (1 / power), 1: survival**power}
        return self._shown(pandas.DataFrame(ends))

    def summary(self) -> Any:
        """The `table`."""
        return self.table

    def plot(self, *, alpha: float | None = 0.05) -> Figure:
        """The curves as steps, each in a band of confidence unless `alpha` is None."""
        figure = figures.new(5.5, 3.6)
        axes, table = figure.add_subplot(), self._cells.join(self.conf_int(alpha or 0.05))
        by = list(range(table.index.nlevels - 1))
        groups = table.groupby(level=by if by[1:] else 0, sort=False) if by else [("", table)]
        labels = []
        for group, rows in groups:
            rows = rows[rows["num at risk"] + rows["num events"] > 0]
            times = [0, *rows.index.get_level_values(-1)]
            (line,) = axes.step(times, [1, *rows["Surv prob"]], where="post", marker=".")
            if alpha is not None:
                low, high, colour = [1, *rows[0]], [1, *rows[1]], line.get_color()
                axes.fill_between(times, low, high, step="post", alpha=0.15, color=colour, lw=0)
            labels.append(", ".join(map(str, group)) if isinstance(group, tuple) else str(group))
        hidden = f"; times withheld: {self.withheld.sum()}" * bool(self.withheld.any())
        axes.set_title(f"{self.coverage}{hidden}", fontsize="small", wrap=True, **figures.AS_TEXT)
        axes.set_xlabel(self.duration, **figures.AS_TEXT)
        axes.set(ylabel="survival", ylim=(0, 1.02), xlim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        if by:
            figures.legend(axes, axes.lines, labels)
        return figure

    def _shown(self, cells: Any) -> Any:
        return shown(cells, cells.isna(), self.coverage)

    def __repr__(self) -> str:
        return repr(self.table)

    def _repr_html_(self) -> Any:
        return self.table._repr_html_()


def kaplan_meier(
    data: Any,
    *,
    duration: str,
    event: str,
    times: Sequence[float],
    by: str | Sequence[str] | None = None,
    levels: Mapping[str, Sequence[Any]] | None = None,
    secure: bool = False,
) -> SurvivalCurves:
    """Kaplan and Meier's estimate for the pooled rows, at some times.

    It is exact if the grid has every duration. Otherwise, as in a life table, someone who is
    censored between two times counts as half a person at risk between them. The table counts
    those at risk at each time, and the events since the time before.

    A time is withheld if too few rows are at risk then, or had the event since the time before.
    Those events count at the next time that is shown.
    """
    grid, follow_up = _grid(times), FollowUp.of(duration, event)
    names = [] if by is None else [by] if isinstance(by, str) else list(by)
    study = Study.of(data, secure=secure, levels=levels)
    groups = Groups(study.factors(names))
    # A group has cells for each time, and for those who outlast the grid.
    shape = (len(groups), len(grid) + 1, _ENDINGS)
    if len(groups) * len(grid) > _MOST_CELLS:
        size = f"{len(groups):,} groups at {len(grid):,} times"
        raise ValueError(f"{size} are too many: the limit is {_MOST_CELLS:,} in all.")
    if not len(groups):
        raise ValueError(f"No row has a value in all of {', '.join(names)}.")
    design = Design.of(study, [()], [follow_up.duration, follow_up.event])
    model = ModelRows.surveyed(study, design, follow_up.numbers, follow_up.marks)

    def cell_of(rows: Any) -> Any:
        values, group = design.values(design.reader.at_site(rows)), groups.read(rows)
        numbers = follow_up.numbers(values)
        interval = len(grid) - position_among(-grid[::-1], -numbers["duration"])
        is_at_time = numbers["duration"] == arrays.take(np.append(grid, np.inf), interval)
        has_event = (numbers["event"] == 1) & (interval < len(grid))
        ending = 2 * arrays.cast(has_event, np.int32) + arrays.cast(is_at_time, np.int32)
        cell = (group * shape[1] + interval) * _ENDINGS + ending
        return arrays.where(design.is_complete(values) & (group >= 0), cell, -1)

    variables = {**design.reader.variables, **{x.name: x for x in groups.factors}}
    counts, least = _counted(model, Gatherer(study, variables), cell_of, shape)
    index = pandas.MultiIndex.from_product([*groups.labels, grid], names=[*names, "Time"])
    table = pandas.DataFrame(
        np.concatenate([_curve(own, least) for own in counts]),
        index if names else index.get_level_values(0),
        _COLUMNS,
    )
    return SurvivalCurves(table, duration, coverage=Coverage(study.sites, round(counts.sum())))


def _grid(times: Any) -> Array:
    try:
        grid = np.array(times, np.float64)
    except (TypeError, ValueError):
        grid = np.zeros(0)
    is_vector = grid.ndim == 1 and len(grid) and np.isfinite(grid).all()
    if not is_vector or grid[0] < 0 or (np.diff(grid) <= 0).any():
        raise ValueError(f"times must rise from 0 or more, as in [6, 12, 24], not {times!r:.200}.")
    return grid


def _counted(
    model: ModelRows, gatherer: Gatherer, cell_of: Callable[[Any], Any], shape: tuple[int, int, int]
) -> tuple[Array, float]:
    """The pooled count of each cell, and the least count that may be shown."""
    size = shape[0] * shape[1] * shape[2]
    tally = Tally(size)

    def survival_counts(row: Any) -> dict[str, Any]:
        return {"counts": tally.mark(cell_of(row))}

    def has_small_cells(rows: Any) -> Any:
        return arrays.sum(gathering.by_record(survival_counts)(rows).counts) * 0

    def pooled_survival_counts(rows: Any) -> dict[str, Any]:
        below = arrays.searchsorted(arrays.sort(cell_of(rows)), np.arange(size + 1, dtype=np.int32))
        cells = np.arange(size)
        return {"counts": arrays.take(below, cells + 1) - arrays.take(below, cells)}

    found = gatherer.study.query(has_small_cells, gatherer.variables.values())()
    if found.is_complete:
        return tally.counts(gatherer.query(survival_counts)()["counts"]).reshape(shape), 1

    problem = f"Too few rows end between two of the times at {gathering.sites_in(found)}."
    try:
        with gatherer.pooling() as pooled:
            least, (coverage, means) = least_count(gatherer), model.means("event")
            most = round(float(means["event"]) * coverage.rows) // least
            if (asked := shape[0] * (shape[1] - 1)) > most:
                raise WithheldError(
                    f"{problem} So fine a grid would tell when single events occur. There are "
                    f"events for {most:,.0f} times in all groups together, and this has {asked:,}."
                )
            return pooled.query(pooled_survival_counts)()["counts"].reshape(shape), least
    except CannotPool as reason:
        raise WithheldError(f"{problem} {reason} Use fewer times.") from reason.__cause__


def _curve(counts: Array, least: float) -> Array:
    """One group's rows of the table, from its count of each ending at each time."""
    rows = np.full((len(counts) - 1, len(_COLUMNS)), np.nan)
    entered, ended, survival, greenwood = counts.sum(), np.zeros(_ENDINGS), 1.0, 0.0
    for row, own in zip(rows, counts, strict=False):
        ended += own
        events, at_risk = ended[_EVENTS].sum(), entered - ended.sum() + own[_THEN].sum()
        if any(0 < count < least for count in (events, entered, at_risk)):
            continue
        if events:
            censored_between = ended[_CENSORED].sum() - own[_CENSORED[-1]]
            exposed = entered - censored_between / 2
            survival *= 1 - events / exposed
            greenwood += events / (exposed * (exposed - events)) if survival else 0
        row[:] = survival, survival * np.sqrt(greenwood), at_risk, events
        entered, ended = entered - ended.sum(), np.zeros(_ENDINGS)
    return rows
