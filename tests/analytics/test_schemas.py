"""Analyses under a schema, and a site that has its own words where there is none."""

import numpy as np
import pandas as pd
import pytest

import fedcontract as fc
from fedcontract.simulation.datasets import from_schema, from_table

SCHEMA = fc.Schema(
    {
        "age": {"type": "integer", "mean": 50, "scale": 10},
        "sex": ["Male", "Female"],
        "pressure": {"fill": 0},
        "smoker": "flag",
        "stage": [0, 1, 2, 3],
        "ill": "flag",
    },
    label="ill",
    features=["age", "sex", "stage"],
)
SEXES = {"sex": ["Female", "Male"]}


@pytest.fixture(scope="module")
def mixed(pooled):
    """West writes M and F."""
    return pooled.assign(sex=pooled.sex.mask(pooled.site == "west", pooled.sex.str[0]))


def test_a_schema_gives_types_and_levels_and_changes_no_value(pooled, monkeypatch):
    clients = from_schema(SCHEMA, pooled, "site")
    monkeypatch.delattr("fedcontract.analytics.study.discovery.kinds_of")
    monkeypatch.delattr("fedcontract.analytics.study.discovery.factors_of")
    counts = fc.analytics.crosstab(clients, "sex", "smoker")
    assert list(counts.index) == ["Male", "Female"]
    assert counts.loc["Male", True] == ((pooled.sex == "Male") & pooled.smoker.eq(True)).sum()
    fit = fc.analytics.glm(clients, "pressure ~ age + sex")
    rows = pooled.dropna(subset="pressure")
    design = np.c_[np.ones(len(rows)), rows.sex == "Female", rows.age]
    np.testing.assert_allclose(fit.params, np.linalg.lstsq(design, rows.pressure)[0])
    noisy = fc.analytics.crosstab(clients, "stage", "ill", epsilon=1000)
    np.testing.assert_allclose(noisy, pd.crosstab(pooled.stage, pooled.ill), atol=1)
    with pytest.raises(ValueError, match="The schema has no column 'pain'"):
        fc.analytics.describe(clients, "pain")


def test_the_sites_scales_go_into_a_schema(pooled):
    scales = fc.analytics.scales(from_schema(SCHEMA, pooled, "site"), SCHEMA.feature_names)
    assert scales.loc["stage=1", "mean"] == pytest.approx((pooled.stage == 1).mean())
    age = SCHEMA.with_scales(scales).columns["age"]
    assert (age.mean, age.scale) == pytest.approx((pooled.age.mean(), pooled.age.std(ddof=0)))


def test_under_a_schema_other_words_are_refused_until_they_are_mapped(pooled, mixed):
    tables = dict(list(mixed.groupby("site")))
    with pytest.raises(ValueError, match=r"Column 'sex' has '[MF]', '[MF]'(.|\n)*'west'"):
        fc.analytics.crosstab(from_schema(SCHEMA, tables), "sex", "ill")
    aliases = {"sex=M": "sex=Male", "sex=F": "sex=Female"}
    tables["west"] = fc.deploy.DataFile(tables["west"], aliases=aliases)
    counts = fc.analytics.crosstab(from_schema(SCHEMA, tables), "sex", "ill")
    np.testing.assert_array_equal(counts, pd.crosstab(pooled.sex, pooled.ill)[::-1])


@pytest.mark.parametrize(
    "analysis",
    [
        lambda data: fc.analytics.glm(data, "age ~ I(sex == 'Male')"),
        lambda data: fc.analytics.glm(data, "age ~ sex.isin(['Male'])", levels=SEXES),
        lambda data: fc.analytics.scales(data, ["sex=Male"]),
    ],
    ids=["comparison", "given levels", "scales"],
)
def test_without_a_schema_a_site_of_m_and_f_never_counts_as_not_male(mixed, analysis):
    with pytest.raises(ValueError, match="The site west has values in 'sex', but none of"):
        analysis(from_table(mixed, "site"))


def test_a_site_may_lack_a_value_or_have_one_of_its_own(pooled, mixed, table):
    found = fc.analytics.scales(table, ["pain=burning", "site=west"])["mean"]
    np.testing.assert_allclose(found, [(pooled.pain == "burning").mean(), 120 / 720])
    both = fc.analytics.scales(from_table(mixed, "site"), ["sex=Male", "sex=M"])["mean"]
    assert both.sum() == pytest.approx((pooled.sex == "Male").mean())


@pytest.mark.usefixtures("_repeatable_noise")
def test_a_noisy_summary_shows_the_values_that_are_none_of_its_levels(mixed, table):
    noisy = {"levels": SEXES, "epsilon": 100}
    found = fc.analytics.describe(from_table(mixed, "site"), "sex", **noisy)
    assert found["(other)"] == pytest.approx(120, abs=5)
    assert "(other)" not in fc.analytics.describe(table, "sex", **noisy)
