"""`crosstab`, `histogram` and `scales` against pandas and NumPy on the pooled rows."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest

import fedcontract as fc
from fedcontract.analytics import Study, crosstab, histogram, scales


def test_a_crosstab_equals_that_of_pandas(table, pooled):
    pd.testing.assert_frame_equal(
        crosstab(table, "pain", "stage"), pd.crosstab(pooled.pain, pooled.stage)
    )
    found = crosstab(table, ["site", "pain"], "smoker")
    expected = pd.crosstab([pooled.site, pooled.pain], pooled.smoker)
    assert ("west", "burning") not in found.index
    assert found.to_dict() == expected.to_dict() and found.rows == pooled.smoker.count()


@pytest.fixture(scope="module")
def withheld():
    rows = (
        [("a", "<b>", "x")] * 5 + [("a", "c", "y")] * 4 + [("b", "<b>", "x"), ("b", "Smith", "y")]
    )
    table = fc.simulation.datasets.from_table(
        pd.DataFrame(rows, columns=["site", "r", "c"]), "site"
    )
    return crosstab(Study(table, min_records=3), "r", "c")


def test_a_withheld_cell_is_shown_as_withheld(withheld):
    np.testing.assert_array_equal(withheld, [[np.nan, 0], [0, 4], [0, np.nan]])
    assert list(withheld.index) == ["<b>", "c", "(other)"]
    assert withheld.disclosed.at["<b>", "x"] == 5
    for text in repr(withheld), withheld._repr_html_().replace("&gt;", ">"):
        assert "withheld (>5)" in text and "over 9 rows" in text and "NaN" not in text
    assert "<b>" not in withheld._repr_html_()


def test_a_sum_never_takes_a_withheld_cell_for_zero(withheld):
    np.testing.assert_array_equal(withheld.sum(axis=1), [np.nan, 4, np.nan])
    assert np.isnan([withheld["x"].sum(), withheld.T.sum().sum(), withheld["y"].mean()]).all()
    assert withheld.attrs == {"sites": ["a", "b"], "rows": 9}


def test_a_copy_or_a_part_still_says_withheld(withheld):
    for same in withheld.copy(), copy.deepcopy(withheld), pickle.loads(pickle.dumps(withheld)):
        assert repr(same) == repr(withheld) and same.attrs == withheld.attrs
    for part in withheld.T, withheld.head(1), withheld["x"], withheld.round(), withheld.sum():
        assert repr(part).count("withheld") > 1 and "NaN" not in repr(part)
    assert withheld.to_csv().splitlines()[1] == "<b>,withheld (>5),0.0"
    assert repr(withheld.reindex(["c", "new"])).count("NaN") == 2
    with pytest.raises(ValueError, match="would count the withheld cells of this result as zero"):
        withheld.groupby(["u", "u", "v"])


def test_a_rare_true_is_named():
    frame = pd.DataFrame({"s": "a", "ill": [False] * 5 + [True]})
    study = Study(fc.simulation.datasets.from_table(frame, "s"), min_records=3)
    assert crosstab(study, "ill", "s").withheld.a.to_dict() == {False: False, True: True}


def test_given_levels_set_the_order_and_the_rest_is_other(table, pooled):
    found = crosstab(table, "pain", "ill", levels={"pain": ["SHARP", "dull"]})
    assert list(found.index) == ["SHARP", "dull", "(other)"]
    np.testing.assert_array_equal(found, pd.crosstab(pooled.pain, pooled.ill)[::-1])


@pytest.mark.parametrize("bins", [[40, 50, 55, 70], 30])
def test_a_histogram_equals_that_of_numpy(table, pooled, bins):
    found = histogram(table, "age", bins, bounds=(40, 70))
    counts, edges = np.histogram(pooled.age, bins, (40, 70))
    assert found.tolist() == counts.tolist() and found.index.left.tolist() == edges[:-1].tolist()


def test_chosen_bins_are_round_and_hold_every_value(table, pooled):
    found = histogram(table, "pressure", by="sex")
    assert found.index.left.tolist() == [-np.inf, *range(90, 180, 10)]
    for sex, pressure in pooled.dropna(subset="pressure").groupby("sex").pressure:
        counts, _ = np.histogram(pressure, [*found.index.left, np.inf])
        assert found[sex].tolist() == counts.tolist()
    assert histogram(table, "stamp").max() < 0.25 * len(pooled)
    assert histogram(table, "stage").index.left[1:].tolist() == list(range(-3, 6))


@pytest.mark.parametrize(
    ("column", "bins", "message"),
    [
        ("sex", 3, "is text"),
        ("age", 0, "positive number"),
        ("age", [1, 1, 2], "must increase"),
        ("age", 10**9, "the limit is"),
    ],
)
def test_bad_bins_are_refused(table, column, bins, message):
    with pytest.raises(ValueError, match=message):
        histogram(table, column, bins)


def test_scales_standardise_the_features_of_examples(table):
    examples = table.examples(["age", "pressure", "pain"], "ill", fill=130)
    x = np.concatenate([examples.arrays_for_client(site)[0] for site in examples.client_ids])
    found = scales(table, examples.feature_names, fill=130)
    standard = (x - found["mean"].to_numpy()) / found["scale"].to_numpy()
    np.testing.assert_allclose([standard.mean(0), standard.std(0)], [[0] * 5, [1] * 5], atol=1e-6)
    with pytest.raises(ValueError, match="'presure', which is none of the features"):
        scales(table, "pressure", fill={"presure": 0})


def test_a_constant_feature_has_the_scale_one():
    table = fc.simulation.datasets.from_table(pd.DataFrame({"s": list("aab"), "x": 0.1}), "s")
    assert scales(table, "x").loc["x"].tolist() == [pytest.approx(0.1), 1]
