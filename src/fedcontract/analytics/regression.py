"""Generalised linear models, fitted to the pooled rows from sums over each site's."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract import arrays
from fedcontract.analytics import formulas, newton
from fedcontract.analytics.expressions import Expression
from fedcontract.analytics.families import BINOMIAL, GAUSSIAN, POISSON, Family, family_of
from fedcontract.analytics.formulas import Design, Values
from fedcontract.analytics.frames import pandas
from fedcontract.analytics.model_rows import ModelRows
from fedcontract.analytics.operations import Category
from fedcontract.analytics.results import Estimates
from fedcontract.analytics.small_cells import Marks
from fedcontract.analytics.study import Study
from fedcontract.types.parts import Array


@attrs.frozen(eq=False)
class _Response:
    """The outcome of a model, and what is added to its linear predictor."""

    family: Family
    outcome: Expression
    offset: Expression | None
    exposure: Expression | None

    @property
    def added(self) -> list[Expression]:
        return [x for x in (self.offset, self.exposure) if x is not None]

    def name_in(self, sample: Values) -> str:
        """The outcome's name. That of a condition says that True counts as 1."""
        value, code = sample[self.outcome.code], self.outcome.code
        if not isinstance(value, Category):
            return code
        if code.startswith("C(") or any(isinstance(x, str) for x in value.levels):
            # statsmodels would take the first level, and R the second.
            column = next(iter(self.outcome.categorical), code)
            column = column if column.isidentifier() or column == code else f"Q({column!r})"
            raise ValueError(
                f"The outcome {code} has the levels {list(value.levels)!r:.300}. Say which one "
                f"counts as 1, as in I({column} == {(*value.levels, ...)[0]!r:.100}) ~ ..."
            )
        return f"{code}[True]" if value.is_boolean else code

    def numbers(self, values: Values) -> dict[str, Any]:
        return {"y": self.outcome.number_in(values), **self.offsets(values)}

    def offsets(self, values: Values) -> dict[str, Any]:
        parts = [self.offset.number_in(values)] if self.offset else []
        parts += [arrays.log(self.exposure.number_in(values))] if self.exposure else []
        return {"offset": sum(parts[1:], parts[0])} if parts else {}

    def marks(self, numbers: Mapping[str, Any]) -> Marks:
        y, code, family = numbers["y"], self.outcome.code, self.family
        cells, faults = {f"{code} other than 0": y != 0}, {}
        if family is BINOMIAL:
            cells[f"{code} other than 1"] = y != 1
            fault = f"A binomial outcome is from 0 to 1, such as I({code} > 0), but {code} is not"
            faults[fault] = (y < 0) | (y > 1)
        if family is POISSON:
            faults[f"A Poisson outcome is a count, but {code} is negative"] = y < 0
        if self.added:
            cells["an offset"] = numbers["offset"] != 0
        if self.exposure:
            fault = f"The exposure {self.exposure.code} is not above zero"
            faults[fault] = ~arrays.isfinite(numbers["offset"])
        return Marks(cells, faults, frozenset([f"{code} other than 1"]))


@attrs.frozen(eq=False, kw_only=True, repr=False)
class GLMResults(Estimates):
    """A fitted generalised linear model. Its fields are named as in statsmodels."""

    outcome: str
    scale: float
    deviance: float
    null_deviance: float
    pearson_chi2: float
    cov_type: str
    _design: Design
    _response: _Response

    @property
    def family(self) -> str:
        """The family's name."""
        return self._response.family.name.lower()

    @property
    def df_model(self) -> int:
        """The number of coefficients, less one."""
        return len(self.params) - 1

    @property
    def df_resid(self) -> int:
        """The number of rows, less the number of coefficients."""
        return self.rows - len(self.params)

    def pseudo_rsquared(self, kind: str = "cs") -> float:
        """Cox and Snell's measure of fit, or McFadden's for the kind "mcf"."""
        if kind not in ("cs", "mcf"):
            raise ValueError(f'kind must be "cs" or "mcf", but is {kind!r:.100}.')
        if kind == "mcf":
            return 1 - self.llf / self.llnull
        with np.errstate(over="ignore"):
            return float(-np.expm1(2 * (self.llnull - self.llf) / self.rows))

    def predict(self, exog: Any, *, which: str = "mean") -> Any:
        """The mean, or the "linear" predictor, for each row of a DataFrame of your own.

        The table needs the columns of the terms, the offset and the exposure. A gap gives NaN.
        """
        if which not in ("mean", "linear"):
            raise ValueError(f'which must be "mean" or "linear", but is {which!r:.100}.')
        table = pandas.DataFrame(exog)
        design = attrs.evolve(self._design, others=self._response.added)
        with np.errstate(all="ignore"):
            values = design.values_in(table)
            one = np.where(design.is_complete(values), np.ones(len(table)), np.nan)
            linear = one * (self.params.to_numpy() @ np.array(design.columns(values, one)))
            linear += self._response.offsets(values).get("offset", 0)
            result = linear if which == "linear" else self._response.family.mean(linear)
        return pandas.Series(result, index=table.index)

    def _heading(self) -> tuple[str, dict[str, Any]]:
        family = self._response.family
        return "Generalized Linear Model Regression Results", {
            "Dep. Variable": self.outcome,
            "No. Observations": self.rows,
            "Model Family": family.name,
            "Df Residuals": self.df_resid,
            "Link Function": family.link_name,
            "Df Model": self.df_model,
            "Covariance Type": self.cov_type,
            "Scale": self.scale,
            "No. Iterations": self.iterations,
            "Log-Likelihood": self.llf,
            "Pseudo R-squ. (CS)": self.pseudo_rsquared(),
            "Deviance": self.deviance,
            "AIC": self.aic,
            "Pearson chi2": self.pearson_chi2,
        }


def glm(
    data: Any,
    formula: str,
    *,
    family: Any = "gaussian",
    offset: str | None = None,
    exposure: str | None = None,
    cov_type: str = "nonrobust",
    maxiter: int = 100,
    levels: Mapping[str, Sequence[Any]] | None = None,
    secure: bool = False,
) -> GLMResults:
    """Fit a Gaussian, binomial or Poisson model, as statsmodels would on the pooled rows.

    `offset` and `exposure` name columns. `cov_type="HC0"` gives robust standard errors. An
    outcome is a number or a condition, of which True counts as 1.
    """
    outcome, terms = formulas.parse(formula)
    if outcome is None or not terms:
        raise ValueError(f'The formula needs an outcome and terms, as in "y ~ x": {formula:.200}')
    if cov_type not in ("nonrobust", "HC0"):
        raise ValueError(f'cov_type must be "nonrobust" or "HC0", but is {cov_type!r:.100}.')
    newton.check_maxiter(maxiter)
    response = _Response(
        family_of(family),
        outcome,
        None if offset is None else Expression.of_argument(offset, "offset"),
        None if exposure is None else Expression.of_argument(exposure, "exposure"),
    )
    if exposure is not None and response.family is not POISSON:
        raise ValueError("An exposure needs the Poisson family. Other families take an offset.")

    study = Study.of(data, secure=secure, levels=levels)
    design = Design.of(study, terms, [outcome, *response.added])
    name = response.name_in(design.values(design.reader.sample))
    rows = ModelRows.surveyed(study, design, response.numbers, response.marks)
    return _fitted(rows, response, name, cov_type, maxiter)


def _fitted(
    rows: ModelRows, response: _Response, name: str, cov_type: str, maxiter: int
) -> GLMResults:
    family, code, design = response.family, response.outcome.code, rows.design
    coverage, means = rows.means("y", *["offset"] * bool(response.added))
    count, names, is_linear = coverage.rows, design.names, family is GAUSSIAN
    if not family.lowest < means["y"] < family.highest:
        raise newton.FitError(f"Separation: {code} is {means['y']:g} in every row.")
    if count < len(names) + is_linear:
        raise newton.FitError(f"{count} rows are too few for {len(names)} coefficients.")

    # The model with only an intercept is the yardstick of the fit, and its start.
    level = family.link(float(means["y"])) - float(means.get("offset", 0))
    constant = newton.Terms(["Intercept"], np.ones(1), np.zeros(1))
    null = newton.solve(_null_sums(rows, family, level), constant, is_linear=is_linear)
    level = level + null.params[0] if design.has_intercept else 0.0
    center = np.array([0, *means["x"][1:]]) if design.has_intercept else np.zeros(len(names))
    fit = newton.solve(
        _sums(rows, family, level, center, is_robust=cov_type == "HC0"),
        newton.Terms(names, np.sqrt(means["squares"]), center, design.has_intercept),
        maxiter=maxiter,
        is_linear=is_linear,
    )

    deviance, null_deviance = float(fit.last["deviance"]), float(null.last["deviance"])
    if is_linear:
        scale = deviance / (count - len(names))
        llf = _gaussian_likelihood(deviance, count, deviance / count)
        llnull = _gaussian_likelihood(null_deviance, count, scale)
    else:
        scale, llnull = 1.0, float(null.last["log_likelihood"])
        llf = llnull + (null_deviance - deviance) / 2
    squares = fit.last.get("squared_scores")
    return GLMResults(
        names=names,
        estimates=fit.params + level * (np.arange(len(names)) == 0),
        covariance=scale * fit.covariance() if squares is None else fit.covariance(squares),
        coverage=coverage,
        iterations=fit.iterations,
        llf=llf,
        llnull=llnull,
        outcome=name,
        scale=scale,
        deviance=deviance,
        null_deviance=null_deviance,
        pearson_chi2=float(fit.last["pearson_chi2"]),
        cov_type=cov_type,
        design=design,
        response=response,
    )


def _sums(
    model: ModelRows, family: Family, level: float, center: Array, *, is_robust: bool
) -> newton.Evaluate:
    def glm_step(rows: Any, given: Any) -> dict[str, Any]:
        one, x, others = model.read(rows)
        z = given.basis @ (x - given.center)
        base = given.level + others.get("offset", 0)
        fit = family.fit(others["y"], base, given.coefficients @ z)
        residual, weight = one * fit.residual, one * fit.variance
        sums = {
            "deviance": arrays.sum(one * fit.deviance),
            "pearson_chi2": arrays.sum(residual * residual / fit.variance),
            "weight": arrays.sum(weight),
            "score": z @ arrays.transpose(residual),
            "information": (z * weight) @ arrays.transpose(z),
        }
        if is_robust:
            sums["squared_scores"] = (z * (residual * residual)) @ arrays.transpose(z)
        return sums

    ask = model.gatherer.query(glm_step)

    def evaluate(basis: Array, point: Array) -> Mapping[str, Array]:
        given = {"center": center[:, None], "level": np.float64(level)}
        sums = ask({**given, "basis": basis.T, "coefficients": point[None]})
        return {**sums, "score": sums["score"][:, 0]}

    return evaluate


def _null_sums(model: ModelRows, family: Family, level: float) -> newton.Evaluate:
    def null_model_step(rows: Any, given: Any) -> dict[str, Any]:
        one, _, others = model.read(rows)
        fit = family.fit(others["y"], given.level + others.get("offset", 0), given.intercept)
        terms = {"deviance": fit.deviance, "score": fit.residual, "weight": fit.variance}
        if family.saturated is not None:
            terms["log_likelihood"] = family.saturated(others["y"]) - fit.deviance / 2
        return {name: arrays.sum(one * term) for name, term in terms.items()}

    ask = model.gatherer.query(null_model_step)

    def evaluate(basis: Array, point: Array) -> Mapping[str, Array]:
        sums = ask({"level": np.float64(level), "intercept": (basis @ point)[0]})
        return {**sums, "score": basis[0] * sums["score"], "information": basis**2 * sums["weight"]}

    return evaluate


def _gaussian_likelihood(squares: float, count: int, variance: float) -> float:
    if variance == 0:
        return -math.inf if squares else math.inf
    return -(squares / variance + count * math.log(2 * math.pi * variance)) / 2
