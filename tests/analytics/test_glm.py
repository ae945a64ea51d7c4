"""`glm` gives what statsmodels gives on the pooled rows, or names why there is no answer."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import fedcontract as fc
from fedcontract.analytics import FitError, Study, glm

FAMILIES = {
    "gaussian": sm.families.Gaussian,
    "binomial": sm.families.Binomial,
    "poisson": sm.families.Poisson,
}
SCALARS = "llf llnull aic bic_llf deviance null_deviance pearson_chi2 scale df_model df_resid nobs"


@pytest.fixture(scope="module")
def study(table):
    return Study(table, min_records=3)


def clients(frame):
    return fc.simulation.datasets.from_table(frame, "site")


def reference(frame, formula, family="gaussian", cov_type="nonrobust", **options):
    model = smf.glm(formula, frame, family=FAMILIES[family](), **options)
    return model.fit(tol=1e-13, cov_type=cov_type)


def assert_same_fit(found, expected):
    for name in "params", "bse", "tvalues", "pvalues":
        mine, theirs = getattr(found, name), getattr(expected, name)
        pd.testing.assert_series_equal(mine, theirs, rtol=1e-7, atol=1e-10, obj=name)
    pd.testing.assert_frame_equal(found.conf_int(0.1), expected.conf_int(0.1), rtol=1e-7)
    pd.testing.assert_frame_equal(found.cov_params(), expected.cov_params(), rtol=1e-6)
    for name in SCALARS.split():
        assert getattr(found, name) == pytest.approx(getattr(expected, name), rel=1e-8), name
    assert found.pseudo_rsquared() == pytest.approx(expected.pseudo_rsquared(), rel=1e-7)


@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("pressure ~ age + sex + pain + smoker", "gaussian"),
        ("ill ~ age + pressure + pain * sex + C(stage)", "binomial"),
        ("visits ~ age + smoker + pain", "poisson"),
        ("visits ~ 0 + age + pressure", "poisson"),
        ("I(stage / 3) ~ age + pain", "binomial"),
        ("ill ~ 1", "binomial"),
    ],
)
def test_every_field_is_that_of_statsmodels(study, pooled, formula, family):
    assert_same_fit(glm(study, formula, family=family), reference(pooled, formula, family))


def test_offsets_exposures_and_robust_errors(study, pooled):
    formula, months = "visits ~ sex + age", pooled.time
    found = glm(study, formula, family="poisson", exposure="time", offset="stage", cov_type="HC0")
    expected = reference(pooled, formula, "poisson", "HC0", exposure=months, offset=pooled.stage)
    assert_same_fit(found, expected)
    np.testing.assert_allclose(found.predict(pooled), expected.fittedvalues)
    found = glm(study, "ill ~ sex", family=sm.families.Binomial(), offset="np.log(time)")
    assert_same_fit(found, reference(pooled, "ill ~ sex", "binomial", offset=np.log(months)))


@pytest.mark.parametrize(
    ("outcome", "column", "test"),
    [("smoker", "smoker", "== True"), ("I(pressure > 130)", "pressure", "> 130")],
)
def test_true_counts_as_one_and_an_unknown_outcome_as_a_gap(study, pooled, outcome, column, test):
    found, known = glm(study, f"{outcome} ~ age", family="binomial"), pooled.dropna(subset=column)
    ones = known.assign(y=1 * known.eval(f"{column} {test}"))
    assert_same_fit(found, reference(ones, "y ~ age", "binomial"))
    assert found.outcome == f"{outcome}[True]"


def test_a_gap_can_be_the_outcome(study, pooled):
    found = glm(study, "np.isnan(pressure) ~ 1")
    assert found.params.item() == pytest.approx(pooled.pressure.isna().mean())


@pytest.mark.parametrize(
    ("outcome", "near", "family", "secure"),
    [("y", "visits", "gaussian", True), ("ill", "ill", "binomial", False)],
)
def test_values_of_any_size_lose_no_digits(pooled, outcome, near, family, secure):
    far = pooled.assign(a=pooled.age + 1e12, b=pooled.stage * 1e-12, y=pooled.visits + 1e12)
    found = glm(clients(far), f"{outcome} ~ a + b", family=family, secure=secure)
    expected = reference(pooled, f"{near} ~ age + stage", family)
    np.testing.assert_allclose(found.params[1:], expected.params[1:] * [1, 1e12], 1e-9)
    np.testing.assert_allclose(found.bse[1:], expected.bse[1:] * [1, 1e12], 1e-9)


def test_powers_of_a_year_are_not_taken_for_collinear(pooled):
    data = clients(pooled.assign(year=pooled.age + 1950))
    found = glm(data, "ill ~ year + I(year**2) + I(year**3)", family="binomial")
    shifted = pooled.assign(x=pooled.age - 55)
    expected = reference(shifted, "ill ~ x + I(x**2) + I(x**3)", "binomial")
    assert found.params.iloc[-1] == pytest.approx(expected.params.iloc[-1], rel=1e-7)
    assert found.bse.iloc[-1] == pytest.approx(expected.bse.iloc[-1], rel=1e-7)


def test_one_extreme_value_is_not_taken_for_separation(pooled):
    odd = pooled.assign(age=pooled.age.mask(pooled.index == pooled.ill.idxmax(), 9_999_999))
    found = glm(clients(odd), "ill ~ age", family="binomial")
    # That row is fitted perfectly, so it adds nothing.
    expected = reference(odd[odd.age < 200], "ill ~ age", "binomial")
    np.testing.assert_allclose([found.params, found.bse], [expected.params, expected.bse], 1e-7)


@pytest.mark.parametrize(
    ("formula", "terms"),
    [
        ("ill ~ age + sex + I(age * 12)", ["age", "I(age * 12)"]),
        ("ill ~ age + stamp + sex + I(stamp + age / 7)", ["age", "stamp", "I(stamp + age / 7)"]),
        ("ill ~ age + I(0 * age + 0.1)", ["Intercept", "I(0 * age + 0.1)"]),
        ("ill ~ age + I(age > 200)", ["I(age > 200)[T.True]"]),
        ("ill ~ pain + I(pain == 'dull')", ["pain[T.dull]", "I(pain == 'dull')[T.True]"]),
    ],
)
def test_collinear_terms_are_named(study, formula, terms):
    with pytest.raises(FitError, match=r"^Collinearity") as caught:
        glm(study, formula, family="binomial")
    assert list(caught.value.terms) == terms


@pytest.mark.parametrize(
    ("formula", "family", "term"),
    [
        ("I(age > 55) ~ age", "binomial", "age"),
        ("I(ill * (pain != 'dull')) ~ age + pain", "binomial", "pain[T.dull]"),
        ("I(visits * (stage < 3)) ~ age + C(stage)", "poisson", "C(stage)[T.3]"),
    ],
)
def test_separating_terms_are_named(pooled, formula, family, term):
    two_sites = Study(clients(pooled[pooled.site.isin(["east", "west"])]), min_records=3)
    with pytest.raises(FitError, match=r"^Separation") as caught:
        glm(two_sites, formula, family=family)
    assert caught.value.terms == (term,)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("ill ~ age", {"family": "binomial", "maxiter": 1}, "No convergence after 1 .* age"),
        ("I(age > 0) ~ sex", {"family": "binomial"}, r"I\(age > 0\) is 1 in every row"),
        ("stage ~ age", {"family": "binomial"}, "from 0 to 1.* at the sites east, north"),
        ("I(2 - stage) ~ age", {"family": "poisson"}, "is negative at the site east."),
        ("sex ~ age", {"family": "binomial"}, r"which one counts as 1, as in I\(sex == 'Female'\)"),
        ("C(ill) ~ age", {"family": "binomial"}, r"as in I\(ill == 0\)"),
        ("visits ~ age", {"family": "poisson", "exposure": "stage"}, "stage is not above zero"),
        ("visits ~ age", {"offset": "sex"}, "Cannot use sex: it needs numbers"),
        ("visits ~ age", {"exposure": "time"}, "needs the Poisson family"),
        ("visits ~ age", {"family": "gamma"}, "family must be"),
        ("ill ~ age", {"family": sm.families.Binomial(sm.families.links.Probit())}, "not Probit"),
        ("ill ~ np.log(-age)", {}, "No row has a value in all of"),
    ],
)
def test_a_model_without_an_answer_says_why(study, formula, options, message):
    with pytest.raises(ValueError, match=message):
        glm(study, formula, **options)


def test_a_result_predicts_prints_and_can_be_kept(study, pooled):
    formula = "ill ~ pressure + pain + I(age < 50)"
    found = pickle.loads(pickle.dumps(glm(study, formula, family="binomial")))
    expected = reference(pooled, formula, "binomial")
    pd.testing.assert_series_equal(found.predict(pooled), expected.predict(pooled))
    with pytest.raises(ValueError, match="pain has a value outside the model's levels"):
        found.predict(pooled.assign(pain="new"))
    with pytest.raises(AttributeError, match="rows stay at the sites"):
        _ = found.fittedvalues

    lines = str(found.summary()).splitlines()
    assert f"Covers {int(expected.nobs)} rows at 4 sites: east, north, south, west" in lines
    row = next(line for line in lines if line.startswith("pain[T.dull]")).split()
    assert row[1:3] == [f"{x['pain[T.dull]']:.4f}" for x in (expected.params, expected.bse)]
    assert "I(age &lt; 50)" in found.summary()._repr_html_()
