"""Cox's proportional hazards, with a baseline hazard for each site.

A risk set then never spans two sites. So each site computes its own partial likelihood, and no
time leaves it. That takes all of a site's rows at once, so these are secure sums, not record sums.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract import arrays
from fedcontract.analytics import formulas, newton
from fedcontract.analytics.expressions import Expression
from fedcontract.analytics.formulas import Design, Values
from fedcontract.analytics.model_rows import ModelRows
from fedcontract.analytics.results import Estimates
from fedcontract.analytics.small_cells import Marks
from fedcontract.analytics.study import Study
from fedcontract.types.parts import Array

_SMALLEST_LOG_RISK = -600.0


@attrs.frozen(eq=False)
class FollowUp:
    """How long each row was observed, and whether that ended in the event."""

    duration: Expression
    event: Expression

    @classmethod
    def of(cls, duration: str, event: str) -> FollowUp:
        return cls(
            Expression.of_argument(duration, "duration"), Expression.of_argument(event, "event")
        )

    def numbers(self, values: Values) -> dict[str, Any]:
        return {"duration": self.duration.number_in(values), "event": self.event.number_in(values)}

    def marks(self, numbers: Mapping[str, Any]) -> Marks:
        event, code = numbers["event"], self.event.code
        faults = {
            f"The duration {self.duration.code} is negative": numbers["duration"] < 0,
            f'An event is 0 or 1, or a test such as "{code} == 2", but {code} has another value': (
                (event != 0) & (event != 1)
            ),
        }
        return Marks({"the event": event == 1}, faults)


@attrs.frozen(eq=False, kw_only=True, repr=False)
class CoxResults(Estimates):
    """A fitted Cox model. Its coefficients are the logarithms of hazard ratios."""

    duration: str
    events: int

    @property
    def hazard_ratios(self) -> Any:
        """The exponential of each coefficient."""
        return np.exp(self.params)

    def _heading(self) -> tuple[str, dict[str, Any]]:
        return "Proportional Hazards Regression Results", {
            "Dep. Variable": self.duration,
            "No. Observations": self.rows,
            "Ties": "Efron",
            "No. Events": self.events,
            "Strata": "sites",
            "Log-Likelihood": self.llf,
            "No. Iterations": self.iterations,
            "LL-Null": self.llnull,
        }

    @np.errstate(over="ignore")
    def _columns(self, alpha: float) -> dict[str, Any]:
        ratios = {"log HR": self.params, "log HR SE": self.bse, "HR": self.hazard_ratios}
        interval = {name: np.exp(end) for name, end in self._interval(alpha).items()}
        return {**ratios, "t": self.tvalues, "P>|t|": self.pvalues, **interval}


def cox(
    data: Any,
    formula: str,
    *,
    duration: str,
    event: str,
    maxiter: int = 100,
    levels: Mapping[str, Sequence[Any]] | None = None,
    secure: bool = False,
) -> CoxResults:
    """Fit a Cox model that is stratified by site, with Efron's method for ties.

    The formula has only terms, as in `"age + sex"`. `event` names a column of 0 and 1 or of true
    and false, or is a comparison such as `"status == 'dead'"`.
    """
    follow_up = FollowUp.of(duration, event)
    outcome, terms = formulas.parse(formula)
    if outcome is not None and outcome.code != follow_up.duration.code:
        raise ValueError(f'Only the duration may come before ~. Write "age + sex": {formula:.200}')
    newton.check_maxiter(maxiter)
    study = Study.of(data, secure=secure, levels=levels)
    # The baseline hazard takes the intercept's place, so factors are coded as if there were one.
    design = Design.of(study, [(), *filter(None, terms)], [follow_up.duration, follow_up.event])
    model = ModelRows.surveyed(study, design, follow_up.numbers, follow_up.marks)
    names = model.design.names[1:]
    if not names:
        raise ValueError(f"The formula has no term that varies: {formula:.200}")
    coverage, means = model.means("event")
    if not means["event"]:
        raise newton.FitError(f"No row has the event {event}.")

    def cox_step(rows: Any, given: Any) -> dict[str, Any]:
        one, x, others = model.read(rows)
        x = arrays.transpose(arrays.take(x, np.arange(1, 1 + len(names))))
        duration = arrays.reshape(arrays.where(one > 0, others["duration"], -1), [-1])
        return _partial_likelihood(x, duration, arrays.transpose(others["event"]), given)

    ask = model.gatherer.query(cox_step, needs_table=True)

    def evaluate(basis: Array, point: Array) -> Mapping[str, Array]:
        sums = dict(ask({"basis": basis, "coefficients": point[:, None]}))
        return sums | {"deviance": np.asarray(np.inf)} if sums["underflows"] else sums

    sizes = np.sqrt(means["squares"][1:])
    columns = newton.Terms(names, sizes, np.zeros(len(names)), within="within the sites")
    fit = newton.solve(evaluate, columns, maxiter=maxiter)
    return CoxResults(
        names=names,
        estimates=fit.params,
        covariance=fit.covariance(),
        coverage=coverage,
        iterations=fit.iterations,
        llf=-float(fit.last["deviance"]) / 2,
        llnull=-float(fit.first["deviance"]) / 2,
        duration=duration,
        events=round(float(fit.first["weight"])),
    )


def _partial_likelihood(x: Any, duration: Any, event: Any, given: Any) -> dict[str, Any]:
    """One stratum's deviance, score and information.

    `x` and `event` have a row for each person. Whoever has a gap has a negative duration.
    """
    # From the longest duration to the shortest, a risk set is all rows to the end of a tie.
    order = _order_of(-duration)
    x, event, keys = arrays.take(x, order), arrays.take(event, order), arrays.take(-duration, order)
    start = arrays.searchsorted(keys, keys)
    end = arrays.length(keys) - _reversed(arrays.searchsorted(*[_reversed(-keys)] * 2))

    def at_risk_and_tied(values: Any, of_events: Any) -> tuple[Any, Any]:
        return arrays.take(_running(values), end), _between(_running(of_events), start, end)

    def from_here_on(values: Any, positions: Any) -> Any:
        return arrays.take(_reversed(_running(_reversed(values))), positions)

    # Centring within the site changes nothing but the rounding.
    is_ever_at_risk = arrays.cast(from_here_on(event, start) > 0, np.float64)
    center = arrays.sum(x * is_ever_at_risk, axis=0) / arrays.maximum(
        arrays.sum(is_ever_at_risk), 1
    )
    z = ((x - center) * is_ever_at_risk) @ given.basis
    predictor = z @ given.coefficients
    predictor -= arrays.max(predictor)
    risk = arrays.exp(arrays.maximum(predictor, _SMALLEST_LOG_RISK))

    # The k-th of d tied events sees a risk set without the share k / d of each of them.
    events = _running(event)
    earlier = _between(events, start, arrays.arange(arrays.length(keys)))
    share = event * earlier / arrays.maximum(_between(events, start, end), 1)
    at_risk, tied = at_risk_and_tied(risk, risk * event)
    total = at_risk - share * tied
    at_risk, tied = at_risk_and_tied(risk * z, risk * event * z)
    mean = event * (at_risk - share * tied) / total

    hazard, spared = event / total, share / total
    spared = from_here_on(spared, start) - from_here_on(spared, end)
    expected = risk * (from_here_on(hazard, start) - event * spared)
    return {
        "deviance": 2 * arrays.sum(event * (arrays.log(total) - predictor)),
        "weight": arrays.sum(event),
        "underflows": arrays.max(hazard * np.exp(_SMALLEST_LOG_RISK)) > 1e-20,
        "score": arrays.sum(event * z - mean, axis=0),
        "information": arrays.transpose(z * expected) @ z - arrays.transpose(mean) @ mean,
    }


def _order_of(keys: Any) -> Any:
    """The positions that sort a vector."""
    count = arrays.length(keys)
    ranks = arrays.searchsorted(arrays.sort(keys), keys)
    ranks, positions, count = (
        arrays.cast(x, np.int64) for x in (ranks, arrays.arange(count), count)
    )
    return arrays.sort(ranks * count + positions) % arrays.maximum(count, 1)


def _reversed(x: Any) -> Any:
    count = arrays.length(x)
    return arrays.take(x, count - 1 - arrays.arange(count))


def _running(x: Any) -> Any:
    """The sum of a matrix's rows before each position, the one past the end included."""
    (_, width) = arrays.type_of(x).shape or ()
    return arrays.cumsum(arrays.concatenate(np.zeros((1, width or 0)), x))


def _between(running: Any, start: Any, end: Any) -> Any:
    return arrays.take(running, end) - arrays.take(running, start)
