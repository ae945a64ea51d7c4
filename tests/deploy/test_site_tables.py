"""One contract fits the table of every site, whatever each happens to hold."""

import numpy as np
import pandas as pd
import pytest
from deploy.contracts import clients

import fedcontract as fc

PAIRS = (fc.TensorType(np.float32, [3]), np.int32)


@pytest.fixture
def file(tmp_path):
    def file(text, **options):
        (path := tmp_path / f"{len(list(tmp_path.iterdir()))}.csv").write_text(text)
        return fc.deploy.DataFile(path, shuffle=False, **options)

    return file


def rows_at(federation, element, sites):
    federation.serve()
    handles = federation.join(sites, policy=fc.audit.Policy.open())
    return fc.federated_computation(lambda x: x, clients(fc.SequenceType(element)))(handles)


def test_each_column_takes_the_dtype_that_the_contract_declares(federation, file):
    element = {"smokes": np.float32, "ill": np.bool_, "n": np.int32, "ward": np.str_}
    sites = {
        "a": file("smokes,ill,n,ward,unused\nTRUE,TRUE,3,7,about 5\n"),
        "b": file("Visits\nWARD; Ill ;N;Smokes\n;1;3,0;\n"),
        "c": fc.deploy.DataFile(pd.DataFrame({"smokes": [1], "ill": 1.0, "n": 3, "ward": np.nan})),
    }
    found = rows_at(federation, element, sites)
    np.testing.assert_equal(
        {site: [dict(row) for row in rows] for site, rows in found.items()},
        {
            site: [{"smokes": smokes, "ill": True, "n": 3, "ward": ward}]
            for site, smokes, ward in [("a", 1, b"7"), ("b", np.nan, b""), ("c", 1, b"")]
        },
    )


def test_a_gap_that_an_integer_cannot_hold_is_named(federation, file):
    rows = clients(fc.SequenceType({"n": np.int32}))
    federation.serve(contracts=[fc.federated_computation(lambda x: x, rows)])
    with pytest.raises(TypeError, match=r"(?s)'n' has a gap in line 3.*Declare a float"):
        federation.start("a", file("n,m\n1,1\n,2\n"), policy=fc.audit.Policy.open()).result(60)


def test_sites_code_text_by_the_names_that_they_agree_on(federation, file, tmp_path):
    names = {"x": ["age", "sex=Female", "sex=Male"], "y": "outcome", "classes": ["well", "ill"]}
    book = tmp_path / "visits.xlsx"
    pd.DataFrame({"age": [50], "sex": "MALE", "outcome": "Well"}).to_excel(book, startrow=2)
    sites = {
        "a": file("age,sex,outcome\n30,Female,well\n", **names),
        "b": file("Outcome;Sex;Age\nILL;male ;40,5\n", **names),
        "c": fc.deploy.DataFile(book, **names),
    }
    found = rows_at(federation, PAIRS, sites)
    assert {site: [(x.tolist(), y) for x, y in rows] for site, rows in found.items()} == {
        "a": [([30, 1, 0], 0)],
        "b": [([40.5, 0, 1], 1)],
        "c": [([50, 0, 1], 0)],
    }


@pytest.mark.parametrize(
    ("x", "classes", "message"),
    [
        (["sex"], ["ill"], "'sex=VALUE' for each value"),
        (["sex=Male"], None, "List its values in classes"),
        (["sex=Male"], ["well"], "class 'ill' is not among"),
        (["sex=Female"], ["ill"], "category 'Male' of 'sex' is not among"),
        (["sex=Male"], ["ill", "ILL"], "one value of .outcome."),
    ],
)
def test_text_that_has_no_agreed_code_is_refused(file, x, classes, message):
    with pytest.raises(ValueError, match=message):
        file("sex,outcome\nMale,ill\n", x=x, y="outcome", classes=classes)


@pytest.mark.parametrize("listed", ["x", "classes"])
def test_a_site_that_lists_names_in_another_order_is_turned_away(federation, file, listed):
    text, names = "age,dose,ill\n30,2,no\n", {"x": ["age", "dose"], "classes": ["no", "yes"]}
    federation.serve()
    own = {"x": ["years", "dose"], "aliases": {"years": "age"}}
    renamed = file(text.replace("age", "years"), y="ill", **names | own)
    federation.join({"a": file(text, y="ill", **names), "b": renamed})
    swapped = file(text, y="ill", **names | {listed: [x.upper() for x in names[listed][::-1]]})
    with pytest.raises(ConnectionError, match=f"lists {listed} in another order"):
        federation.start("c", swapped).result(60)
    assert list(federation.server.clients) == ["a", "b"]
