"""A formula means at the sites what it means to statsmodels, or is refused by name."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import fedcontract as fc
from fedcontract.analytics import Study, glm


@pytest.fixture(scope="module")
def study(table):
    return Study(table)


@pytest.mark.parametrize(
    "terms",
    [
        "C(pain, Treatment('sharp')) + C(stage, Treatment(reference=2))",
        "C(pain, Sum) * sex + C(stage, Poly)",
        "C(pain, levels=['sharp', 'dull', 'burning']) + C(smoker) + C(stage, Helmert())",
        "pain:sex - 1",
        "C(stage) + stage:age + I(stage):time",
        "age:pain + sex / pressure",
        "(age + sex + pain) ** 2",
        "np.log(age) + np.sqrt(stage) + np.log1p(time) + np.log10(pressure) + I(age**2 / 100)",
        "np.log(age - 50.5) + np.exp(-stage) + np.abs(age - 60) + np.ceil(time / 7)",
        "np.maximum(age - 50, 0) + np.clip(time, 5, 20) + np.where(sex == 'Male', age, 0)",
        "I(pressure > 130) + I((age >= 50) & ~(pain == 'dull')) + C(stage != 1)",
        "I(smoker == True) + I((age > 60).astype(int)) + pain.isin(['dull', 'sharp'])",
        "center(age) * sex + standardize(np.log(time))",
        "C(age // 60, levels=[1, 0]) + Q('time') + stage:C(sex)",
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value encountered in log")
def test_terms_have_the_names_and_values_of_statsmodels(study, pooled, terms):
    found, expected = glm(study, f"visits ~ {terms}"), smf.glm(f"visits ~ {terms}", pooled).fit()
    pd.testing.assert_series_equal(found.params, expected.params, rtol=1e-8)
    assert found.nobs == expected.nobs
    np.testing.assert_allclose(found.predict(pooled).dropna(), expected.fittedvalues, 1e-8)


def test_a_column_may_have_any_name(pooled):
    named = pooled.rename(columns={"age": "âge (years)", "pain": "C", "time": "follow-up"})
    data = fc.simulation.datasets.from_table(named, "site")
    found = glm(data, 'visits ~ Q("âge (years)") + C', family="poisson", exposure="follow-up")
    assert list(found.params.index) == ["Intercept", "C[T.dull]", "C[T.sharp]", 'Q("âge (years)")']


def test_a_level_that_only_rows_with_gaps_have_is_left_out(pooled):
    gappy = pooled.assign(pressure=pooled.pressure.mask(pooled.pain == "burning"))
    found = glm(fc.simulation.datasets.from_table(gappy, "site"), "pressure ~ pain")
    expected = smf.glm("pressure ~ pain", gappy.dropna(subset="pressure")).fit()
    pd.testing.assert_series_equal(found.params, expected.params)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("age + sex", "needs an outcome"),
        ("ill + visits ~ age", "only one outcome"),
        ("ill ~ age +", "Cannot read the formula"),
        ("ill ~ blood pressure", r'Q\("my column"\)'),
        ("ill ~ agee", "agee"),
        ("ill ~ bs(age, df=4)", "the spline bs"),
        ("ill ~ age^2", r"a power as I\(x\*\*2\)"),
        ("ill ~ log(age)", "write np.log for log"),
        ("ill ~ sex + offset(age)", "the argument offset="),
        ("ill ~ I(age - age.mean())", "cannot run age.mean"),
        ("ill ~ __import__('os').getpid()", "cannot run"),
        ("ill ~ np.log(age, 2)", "np.log was given the wrong arguments"),
        ("ill ~ np.log(sex)", "it needs numbers"),
        ("ill ~ np.log(stage)", r"np.log\(stage\) is infinite at the sites east, north"),
        ("ill ~ I(40 < age < 60)", "join conditions with &"),
        ("ill ~ I(age > 40 & stage)", "each in brackets"),
        ("ill ~ I(sex == 'M')", r"'M' is not among the levels \['Female', 'Male'\]"),
        ("ill ~ C(pain, Treatment('none'))", "'none'"),
        ("ill ~ C(age // 10)", "must be listed"),
        ("ill ~ C(stage, levels=[0, 1, 2])", r"other than \[0, 1, 2\].* at the site east"),
        ("ill ~ C(age):C(stage):pain:sex", "the limit is 500"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(study, formula, message):
    with pytest.raises(ValueError, match=message):
        glm(study, formula)
