"""The descriptive statistics at real sites, each with a file and a policy of its own."""

import numpy as np
import pandas as pd
import pytest
from deploy.support import Federation

import fedcontract as fc
from fedcontract.analytics import Study, crosstab, describe, histogram, scales


@pytest.fixture
def federation():
    with Federation() as federation:
        yield federation


def written(folder, **texts):
    for site, text in texts.items():
        (folder / f"{site}.csv").write_text(text)
    return {site: folder / f"{site}.csv" for site in texts}


def test_four_site_processes_give_what_pandas_and_a_simulation_give(consortium):
    pooled, study = consortium.pooled, Study(consortium.clients)
    simulated = Study(consortium.table, min_records=3)
    found, expected = describe(study, ["pressure"]), pooled.describe()
    expected = expected.loc[found.index, found.columns]
    assert (abs(found - expected) <= found.error + 1e-6).all(axis=None)
    assert (found.sites, found.rows) == (("east", "north", "south", "west"), 720)
    pd.testing.assert_frame_equal(
        crosstab(study, "pain", "sex"), pd.crosstab(pooled.pain, pooled.sex)
    )
    bins = histogram(study, "age")
    assert bins.withheld.any() and repr(bins) == repr(histogram(simulated, "age"))


def test_sites_that_spell_and_type_a_column_in_their_own_ways_agree(federation, tmp_path):
    files = written(
        tmp_path,
        a="Grade;Ill\n" + "mild;TRUE\n" * 3 + "None;FALSE\n" * 4 + "007;TRUE\nbad;TRUE\n" * 3,
        b="ill,grade\n" + "1,MILD.\n" * 3 + "0,mild\n" * 4,
        c="grade,ill\n" + "None,0\n" * 3,
        d="grade,ill\n" + "007,0\n" * 3 + "007,\n",
    )
    federation.serve(quorum=None)
    strict = fc.audit.Policy(only_record_sums=True, columns=["grade", "ill"])
    found = crosstab(federation.join(files, policy=strict), "grade", "ill")
    assert found.T.to_dict("list") == {"007": [3, 3], "None": [7, 0], "bad": [0, 3], "mild": [4, 6]}


def test_sites_that_admit_only_secure_record_sums_give_quantiles(federation):
    federation.serve(quorum=None)
    strict = fc.audit.Policy(only_record_sums=True, require_secure_aggregation=True)
    frames = {"a": pd.DataFrame({"x": [1, 2] * 3}), "b": pd.DataFrame({"x": [2, 7] * 3})}
    files = {site: fc.deploy.DataFile(frame) for site, frame in frames.items()}
    found = describe(federation.join(files, policy=strict), "x", secure=True)
    np.testing.assert_allclose(found, pd.concat(frames).x.describe()[found.index])


def test_words_for_numbers_at_one_site_are_refused(federation, tmp_path):
    federation.serve()
    clients = federation.join(written(tmp_path, a="x\n1\n2\n3\n4\n", b="x\n?\n?\n?\n"))
    with pytest.raises(ValueError, match="'x' is mostly numbers, but is text at some site"):
        describe(clients, "x")


def test_a_result_names_only_the_sites_that_every_round_covered(federation, tmp_path):
    federation.serve()
    federation.join(written(tmp_path, a="x,y\n" + "1,2\n" * 3, b="x\n" + "3\n" * 3))
    assert scales(federation.server.clients, "y").sites == ("a",)
    study = Study(federation.server.clients)
    assert scales(study, "x").loc["x"].tolist() == [2, 1]
    with pytest.raises(fc.deploy.QuorumError, match=r"(?s)the same sites.*'b'.*no column 'y'"):
        scales(study, "y")


def test_a_site_with_a_budget_admits_only_what_has_an_epsilon(federation, tmp_path, pooled):
    federation.serve(quorum=None)
    policy = fc.audit.Policy(max_epsilon=60, delta=1e-6, only_record_sums=True)
    clients = federation.join({"a": fc.deploy.DataFile(pooled)}, policy=policy, work_dir=tmp_path)
    settings = {"epsilon": 50, "bounds": (20, 100), "levels": {"sex": ["Female", "Male"]}}
    with pytest.raises(fc.deploy.QuorumError, match="max_epsilon"):
        describe(clients, "age")
    found = describe(clients, "age", by="sex", **settings).loc[["Female", "Male"]]
    np.testing.assert_allclose(found["mean"], pooled.groupby("sex").age.mean(), atol=1)
    with pytest.raises(fc.deploy.QuorumError, match="max_epsilon"):
        describe(clients, "age", by="sex", **settings)


def test_a_site_that_trains_gives_its_features_scales_and_no_others(federation, pooled):
    federation.serve(quorum=None)
    features = ["age", "sex=Female", "sex=Male"]
    clients = federation.join({"a": fc.deploy.DataFile(pooled, x=features, y="ill")})
    expected = [pooled.age.mean(), *(pooled.sex.value_counts(normalize=True).sort_index())]
    np.testing.assert_allclose(scales(clients, features)["mean"], expected)
    with pytest.raises(fc.deploy.QuorumError, match="no column 'visits'"):
        scales(clients, "visits")


def own_words(folder, **options):
    """A site's file in which "Age" and "AGE" are other columns than the study's age."""
    text = "Alter,Age,AGE,Geschlecht,krank\n" + "30,7,8,m,ja\n50,7,8,W,nein\n" * 3
    aliases = {"Alter": "age", "Geschlecht=m": "sex=Male", "Geschlecht=w": "sex=Female"}
    if options:
        aliases |= {"krank": "ill", "nein": "0", "ja": "1"}
    else:
        aliases |= {"krank=nein": "ill=0", "krank=ja": "ill=1"}
    return fc.deploy.DataFile(written(folder, own=text)["own"], aliases=aliases, **options)


TRAINING = {"x": ["Alter", "Geschlecht=w", "Geschlecht=m"], "y": "krank", "classes": ["nein", "ja"]}


@pytest.mark.parametrize("options", [{}, TRAINING], ids=["table", "pairs"])
@pytest.mark.parametrize("epsilon", [None, 1e4])
def test_an_analysis_uses_a_sites_aliases(federation, tmp_path, options, epsilon):
    federation.serve(quorum=None)
    policy = fc.audit.Policy(**{"max_epsilon": 1e6, "delta": 1e-6} if epsilon else {})
    site = {"a": own_words(tmp_path, **options)}
    clients = federation.join(site, policy=policy, work_dir=tmp_path / "work")
    noise = {"epsilon": epsilon, "bounds": {"age": (20, 60), "ill": (0, 1)}} if epsilon else {}
    found = scales(clients, ["age", "sex=Male", "ill"], **noise)
    np.testing.assert_allclose(found["mean"], [40, 0.5, 0.5], rtol=0.1)
    if epsilon is None:
        assert crosstab(clients, "sex", "ill").to_dict() == {
            0: {"Female": 3, "Male": 0},
            1: {"Female": 0, "Male": 3},
        }


def test_another_spelling_does_not_reach_a_column_that_is_not_offered(federation):
    federation.serve(quorum=None)
    frame = pd.DataFrame({"x": [1.0] * 3, "X": 99.0, "y": 2})
    clients = federation.join({"a": fc.deploy.DataFile(frame, x=["x"], y="y")})
    assert scales(clients, ["X", "y"])["mean"].tolist() == [1, 2]
    assert scales(clients, ["x", "y"])["mean"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("aliases", "message"),
    [
        ({"agee": "years"}, "no column 'agee'"),
        ({"age": "x", "visits": "x"}, "do not match 'age' with one column"),
        ({"pain=dull": "pain=1"}, "make numbers of the column 'pain', but not of"),
    ],
)
def test_aliases_that_do_not_fit_the_file_stop_the_site(pooled, aliases, message):
    with pytest.raises(ValueError, match=message):
        fc.deploy.DataFile(pooled, aliases=aliases)
