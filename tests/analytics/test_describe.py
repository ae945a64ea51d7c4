"""`describe` against pandas on the pooled rows."""

import numpy as np
import pandas as pd
import pytest

import fedcontract as fc
from fedcontract.analytics import Study, describe

QUARTILES = ["25%", "50%", "75%"]
EXACT = ["count", "mean", "std"]


def clients_of(**sites):
    frame = pd.concat(pd.DataFrame({"site": site, "x": x}) for site, x in sites.items())
    return fc.simulation.datasets.from_table(frame, "site")


def assert_describes(found, expected):
    """Both have the statistics as rows."""
    np.testing.assert_allclose(found.loc[EXACT], expected.loc[EXACT], rtol=1e-7)
    assert np.all(abs(found.loc[QUARTILES] - expected.loc[QUARTILES]) <= found.error.loc[QUARTILES])


def test_it_equals_pandas_with_gaps_and_far_from_zero(table, pooled):
    columns = ["age", "pressure", "stamp"]
    found, expected = describe(table, columns), pooled[columns].describe()
    assert list(found.index) == [*EXACT, *QUARTILES]
    assert_describes(found, expected)
    assert found.at["mean", "stamp"] == pytest.approx(expected.at["mean", "stamp"], abs=1e-6)
    assert (found.error.loc[QUARTILES] < 0.015 * found.loc["std"]).all(axis=None)
    assert found.loc[QUARTILES, "age"].tolist() == expected.loc[QUARTILES, "age"].tolist()
    assert not found.error["age"].any()
    assert (found.sites, found.rows) == (("east", "north", "south", "west"), 720)
    assert "Covers 720 rows at 4 sites: east, north, south, west." in repr(found)


def test_groups_are_laid_out_as_by_pandas(table, pooled):
    found = describe(table, ["pressure", "visits"], by=["stage", "smoker"])
    expected = pooled.groupby(["stage", "smoker"])[["pressure", "visits"]].describe()
    expected = expected.drop(columns=["min", "max"], level=1)
    assert list(found.index) == list(expected.index) and found.index.names == ["stage", "smoker"]
    assert list(found.columns) == list(expected.columns)
    assert (abs(found - expected.to_numpy()) <= found.error + 1e-9).all(axis=None)
    assert found.rows == pooled.smoker.count()


def test_text_has_its_own_statistics(table, pooled):
    found = describe(table, "pain", by="sex")
    assert found.to_dict() == pooled.groupby("sex").pain.describe().to_dict()
    mixed = describe(table, ["smoker", "pain"], percentiles=[])
    assert list(mixed.index) == ["count", "unique", "top", "freq", "mean", "std"]
    assert mixed.at["mean", "smoker"] == pytest.approx(pooled.smoker.mean())


RANDOM = np.random.default_rng(1)
SHAPES = {
    "long tail": np.exp(4 * RANDOM.normal(size=400)),
    "one outlier": np.r_[RANDOM.normal(size=399), 1e6],
    "mostly zero": np.where(RANDOM.random(400) < 0.8, 0, RANDOM.poisson(9, size=400)),
    "tiny": 1e-20 * RANDOM.normal(size=400),
    "constant": np.full(400, 0.1),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_quantiles_under_the_sites_rule_are_bounded_and_near_in_rank(shape):
    x = SHAPES[shape]
    study = Study(clients_of(a=x[:30], b=x[30:150], c=x[150:]), min_records=3)
    found = describe(study, "x")
    assert_describes(found, pd.Series(x).describe())
    low, high = np.quantile(x, [[0.22, 0.47, 0.72], [0.28, 0.53, 0.78]])
    assert np.all((low <= found[QUARTILES]) & (found[QUARTILES] <= high))


def test_small_groups_have_quartiles_within_their_bounds():
    x = np.random.default_rng(3).normal(1e9, 5, 600)
    frame = pd.DataFrame({"s": "a", "g": np.arange(600) // 10, "x": x, "whole": x.round()})
    study = Study(fc.simulation.datasets.from_table(frame, "s"), min_records=3)
    found = describe(study, ["x", "whole"], by="g")
    expected = frame.groupby("g")[["x", "whole"]].describe()[found.columns]
    assert (abs(found - expected) <= found.error + 1e-6).all(axis=None)


def test_no_round_places_a_person_more_closely_than_a_cell_of_three(monkeypatch):
    # The outlier makes the first range too wide, so the search takes several rounds.
    own = np.r_[np.random.default_rng(2).normal(size=40), 1e5]
    answers, call = [], fc.analytics.queries.Query.__call__

    def spy(query, *given):
        sums = call(query, *given)
        if "at_least" in sums.disclosed:
            answers.append(sums.disclosed)
        return sums

    monkeypatch.setattr(fc.analytics.queries.Query, "__call__", spy)
    describe(Study(clients_of(a=own), min_records=3), "x", percentiles=[0.02, 0.5, 0.98])
    assert len(answers) > 2
    counts = np.unique(np.concatenate([x[y] for x in answers for y in ("at_least", "at_most")]))
    assert len(counts) > 5 and np.diff(counts).min() >= 3


def test_what_rests_on_a_withheld_cell_is_withheld():
    study = Study(clients_of(a=np.arange(20.0), b=[100.0, np.nan, np.nan, 200.0]), min_records=3)
    found = describe(study, "x")
    assert found.isna().all() and found.withheld.all()
    assert found.disclosed[["count", "mean"]].tolist() == [20, 9.5]
    assert repr(found).count("withheld") == 7


def test_a_sum_of_one_value_does_not_leave_about_another_centre():
    study = Study(clients_of(a=np.arange(20.0), b=[0, 0, 0, 0, 987.0]), min_records=3)
    found = describe(study, "x")
    assert found["count"] == 25 and found.withheld[["mean", "std"]].all()
    assert found.disclosed["mean"] == 9.5


def test_a_figure_that_does_not_exist_is_not_called_withheld():
    frame = pd.DataFrame({"site": "a", "g": ["u", "v"], "x": [2.5, np.nan]})
    found = describe(fc.simulation.datasets.from_table(frame, "site"), "x", by="g")
    expected = frame.groupby("g").x.describe().drop(columns=["min", "max"])
    pd.testing.assert_frame_equal(found, expected)
    assert "withheld" not in repr(found)


def test_the_top_value_is_withheld_if_withheld_rows_could_change_it():
    table = clients_of(a=["u"] * 6 + ["v"] * 5 + ["w"] * 3, b=["v"] * 2 + ["w"] * 3)
    found = describe(Study(table, min_records=3), "x")
    assert found[["count", "unique"]].tolist() == [19, 3] and found.withheld[["top", "freq"]].all()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"columns": "agee"}, ValueError, "no column 'agee'"),
        ({"columns": []}, ValueError, "must name each column once"),
        ({"columns": pd.Series(["a"])}, TypeError, "takes the names of columns"),
        ({"columns": "age", "percentiles": [1]}, ValueError, "one person's value"),
        ({"columns": "age", "bounds": (0, 1)}, ValueError, "no effect without an epsilon"),
    ],
)
def test_mistakes_are_named(table, arguments, error, message):
    with pytest.raises(error, match=message):
        describe(table, **arguments)
