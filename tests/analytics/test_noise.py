"""Descriptive statistics with an epsilon."""

import numpy as np
import pandas as pd
import pytest

import fedcontract as fc
from fedcontract.analytics import crosstab, describe, histogram, scales

LEVELS = {"sex": ["Female", "Male"], "pain": ["burning", "dull", "sharp"], "smoker": [False, True]}
BOUNDS = {"age": (20, 100), "pressure": (60, 220)}
ANALYSES = {
    "describe": lambda data, **more: describe(
        data, ["age", "pressure", "pain"], by="sex", bounds=BOUNDS, levels=LEVELS, **more
    ),
    "crosstab": lambda data, **more: crosstab(data, "pain", "smoker", levels=LEVELS, **more),
    "histogram": lambda data, **more: histogram(data, "age", 8, bounds=BOUNDS, **more),
    "scales": lambda data, **more: scales(data, ["age", "sex=Male"], bounds=BOUNDS, **more),
}

pytestmark = pytest.mark.usefixtures("_repeatable_noise")


@pytest.mark.parametrize("name", ANALYSES)
def test_the_audit_proves_the_epsilon_of_the_only_contract(table, name, monkeypatch):
    contracts, invoke = [], fc.framework.ExecutionContext.invoke

    def spy(context, computation, argument):
        contracts.append(computation)
        return invoke(context, computation, argument)

    monkeypatch.setattr(fc.framework.ExecutionContext, "invoke", spy)
    found = ANALYSES[name](table, epsilon=2, delta=1e-5, secure=name == "crosstab")
    assert contracts == [found.contract]
    assert 1.99 < fc.audit.report(found.contract).epsilon(1e-5) <= 2
    assert "epsilon 2 at delta 1e-05" in repr(found) and "Covers about" in repr(found)


def test_with_little_noise_the_figures_are_those_of_pandas(table, pooled):
    found, groups = ANALYSES["describe"](table, epsilon=1e4), pooled.groupby("sex")
    for column in BOUNDS:
        expected = groups[column].describe()[found[column].columns]
        np.testing.assert_allclose(found[column], expected, atol=1)
    assert found["pain"].to_dict() == groups.pain.describe().drop(columns="unique").to_dict()
    np.testing.assert_allclose(
        ANALYSES["scales"](table, epsilon=1e4), scales(table, ["age", "sex=Male"]), rtol=0.01
    )


def test_rows_with_none_of_the_given_levels_do_not_vanish(table):
    settings = {"epsilon": 5, "levels": LEVELS | {"sex": ["Female", "M"]}}
    found = crosstab(table, "sex", "pain", **settings)
    assert (list(found.index), list(found)) == (["Female", "M", "(other)"], LEVELS["pain"])
    assert found.loc["(other)"].sum() == pytest.approx(420, abs=20)
    found = describe(table, "sex", by="sex", **settings)
    np.testing.assert_allclose(found["count"], [300, 0, 420], atol=20)


def test_the_stated_noise_is_the_noise_in_the_counts():
    x = np.repeat(np.arange(400.0), 100)
    table = fc.simulation.datasets.from_table(
        pd.DataFrame({"s": list("abcd") * 10**4, "x": x}), "s"
    )
    found = histogram(table, "x", 400, bounds=(0, 400), epsilon=1)
    assert (found - 100).std() == pytest.approx(found.noise, rel=0.15)


@pytest.mark.parametrize(
    ("analysis", "message"),
    [
        (lambda data: describe(data, "age", epsilon=1), "'age' needs bounds"),
        (lambda data: describe(data, "age", epsilon=1, bounds=(5, 5)), "the lower one first"),
        (lambda data: histogram(data, "age", epsilon=1), "'age' needs bounds"),
        (lambda data: crosstab(data, "sex", "pain", epsilon=1), "Pass levels="),
        (lambda data: histogram(data, "age", [0, 1], epsilon=0), "epsilon"),
    ],
)
def test_what_would_have_to_come_from_the_data_must_be_given(table, analysis, message):
    with pytest.raises(ValueError, match=message):
        analysis(table)
