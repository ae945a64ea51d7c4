"""Under a budget, the type that a contract declares tells the server nothing of a record."""

import os

import numpy as np
import pandas as pd
import pytest
from deploy import contracts

import fedcontract as fc
from fedcontract.data.tables.aspects import key_of
from fedcontract.deploy.failures import TaskRefused
from fedcontract.deploy.site_data.single_records import SingleRecords

GENEROUS = fc.audit.Policy(max_epsilon=1e12, delta=1e-6)


def counting(element, noise_multiplier=1e-3):
    def count(data):
        mechanism = {"clip": 1.0, "noise_multiplier": noise_multiplier}
        return fc.federated_sum(fc.sequence_record_sum(data, lambda _: 1.0, **mechanism))

    return fc.federated_computation(count, contracts.clients(fc.SequenceType(element)))


@pytest.fixture
def file(tmp_path):
    def written(text, **options):
        (path := tmp_path / f"{len(list(tmp_path.iterdir()))}.csv").write_text(text)
        os.utime(path, (0, 0))  # The reader would wait for a file that is brand new.
        return fc.deploy.DataFile(path, **options)

    return written


@pytest.fixture
def site(federation, tmp_path):
    def joined(data):
        federation.serve()
        return federation.join({"a": data}, work_dir=tmp_path / "work", policy=GENEROUS)

    return joined


def rows(data, element):
    records = SingleRecords(data, None).bound_to(fc.SequenceType(element))
    return [[part.tolist() for part in record] for record in records]


def test_a_row_that_does_not_fit_is_left_out_and_only_the_site_hears(site, file, caplog):
    handles = site(file("age,note\n50,\n200,\n,x\n7.5,\n60,\n"))

    @fc.federated_computation(contracts.clients(fc.SequenceType({"age": np.int8})))
    def count(data):
        def one(row):
            return fc.arrays.where(row["age"] >= 0, 1.0, 0.0)

        return fc.federated_sum(fc.sequence_record_sum(data, one, clip=1.0, noise_multiplier=1e-3))

    assert round(count(handles)) == 2
    assert round(counting({"age": np.int8})(handles)) == 5  # It does not read the column.
    assert round(counting({"age": np.float32, "note": np.float64})(handles)) == 5
    assert "3 of 5 records have a gap or a value" in caplog.text


def test_a_missing_column_is_named_and_costs_nothing(site, file, tmp_path):
    handles = site(file("pulse,name\n50,Ada\n60,Smith\n"))
    with pytest.raises(fc.deploy.QuorumError, match="Its data has no column 'Smith'") as caught:
        counting({"Smith": np.str_})(handles)
    assert "pulse" not in str(caught.value)
    assert fc.deploy.budget_status(tmp_path / "work", GENEROUS).epsilon == 0


def test_an_analysis_with_an_epsilon_runs_and_an_exact_one_is_refused(site, file, tmp_path):
    handles = site(file("sex,ill\n" + "F,TRUE\n" * 3 + "m,FALSE\n" * 4 + "m,\n"))
    with pytest.raises(fc.deploy.QuorumError, match="has no proved epsilon"):
        fc.analytics.crosstab(handles, "sex", "ill")
    noisy = {"levels": {"sex": ["f", "m"], "ill": [False, True]}, "epsilon": 1000, "delta": 1e-6}
    table = fc.analytics.crosstab(handles, "sex", "ill", **noisy)
    assert table.to_numpy().tolist() == [[0, 3], [4, 0]]
    spent = fc.deploy.budget_status(tmp_path / "work", GENEROUS).epsilon
    assert spent == pytest.approx(1000, rel=0.01)


def test_a_value_in_a_row_cannot_be_found_by_asking_for_it_as_a_column(file):
    text = "name,town\nAda,Leeds\nSmith,York\n1,2\nBo,Hull\nCy,Bath\n"
    with pytest.raises(ValueError, match="There is no column 'Smith'"):
        rows(file(text), {"Smith": np.str_})


ROW = fc.TensorType(np.float32, [2])
NO_SINGLE_RECORDS = [
    fc.SequenceType((np.float32, [4, 2])),
    fc.SequenceType((np.float32, [None, 2])),
    fc.TensorType(np.float32, [4, 2]),
    fc.to_type((fc.SequenceType(ROW), fc.SequenceType(ROW))),
    fc.to_type([fc.SequenceType(np.float32)] * 4),
]


@pytest.mark.parametrize("expected", NO_SINGLE_RECORDS, ids=str)
def test_data_is_given_once_and_never_whole_or_in_batches(tmp_path, expected):
    np.savez(tmp_path / "own.npz", table := np.ones((4, 2), np.float32))
    os.utime(tmp_path / "own.npz", (0, 0))
    for data in (fc.deploy.DataFile(tmp_path / "own.npz", batch_size=4), table, list(table)):
        assert len(rows(data, ROW)) == 4
        with pytest.raises(TaskRefused, match="Under its budget"):
            SingleRecords(data, None).bound_to(expected)


def test_only_record_sums_gets_no_batches_either(federation, file):
    federation.serve()
    data = file("a,b\n" + "1,2\n" * 4, batch_size=4)
    handles = federation.join({"a": data}, policy=fc.audit.Policy(only_record_sums=True))
    assert counting({"a": np.int64}, 0.0)(handles) == 4
    for shape in ([4], [None]):
        with pytest.raises(fc.deploy.QuorumError):
            counting({"a": (np.int64, shape)}, 0.0)(handles)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (fc.simulation.batches(np.ones(4), 2), "and not batches"),
        ((np.ones(4), np.ones(4)), "and not batches"),
        ([np.ones(2), np.ones(1)], "all records must be alike"),
        ([{"a": 1.0}, {"a": "x"}], "all records must be alike"),
        ([1.0, 2j], "all records must be alike"),
        ([2**60 + 1, 0.5], "would round them"),
        (3.0, "needs records"),
        ([], "an empty list has none"),
    ],
)
def test_python_data_that_is_no_list_of_like_records_is_refused_at_the_start(data, message):
    with pytest.raises(TypeError, match=message):
        SingleRecords(data, None)


def test_python_data_binds_record_by_record():
    records = [{"n": 1, "s": "a"}, {"n": 300, "s": "b"}, {"n": 2.0, "s": "c"}, {"n": -1, "s": "d"}]
    assert rows(lambda: records, {"s": np.str_, "n": np.uint8}) == [[b"a", 1], [b"c", 2]]
    assert rows(np.zeros((0, 2)), ROW) == []
    assert rows(np.array([1e30, np.inf, 2.0]), np.float16) == [[np.inf], [2.0]]
    assert rows(np.array([2.0**63, 1.0, np.nan]), np.int64) == [[1]]
    two = fc.to_type({"train": fc.SequenceType(np.bool_), "test": fc.SequenceType(np.int8)})
    bound = SingleRecords({"test": [5], "train": [0, 1, 2]}, None).bound_to(two)
    assert [each.count for each in bound] == [2, 1]


def test_pairs_bind_one_by_one(file):
    data = file("age,sex,ill\n50,f,1\n60,M,0.5\n70,m,0\n", x=["age", "sex=f", "sex=m"], y="ill")
    pair = {"y": (np.int64, [1]), "x": (np.float32, [3])}
    assert rows(data, pair) == [[[1], [50, 1, 0]], [[0], [70, 0, 1]]]


@pytest.mark.parametrize(
    ("text", "way_out", "option", "declared", "expected"),
    [
        ("a;b\n1,234;x\n2,5;y\n", "decimal=", {"decimal": ","}, np.float64, [1.234, 2.5]),
        ("a\n" + "f\n" * 3 + "F\n", "verbatim=", {"verbatim": ["a"]}, np.str_, [*[b"f"] * 3, b"F"]),
        (
            "a (mmHg)\n120\n130 mmHg\n140 mmHg\n",
            "dtype=",
            {"dtype": str},
            np.str_,
            [b"120", b"130 mmHg", b"140 mmHg"],
        ),
    ],
)
def test_a_table_that_needs_a_guess_is_refused_at_the_start(
    file, text, way_out, option, declared, expected
):
    with pytest.raises(ValueError, match=f"(?s)no row may decide.*{way_out}"):
        SingleRecords(file(text), None)
    SingleRecords(file(text), only=["b"])
    name = text.partition("\n")[0].partition(";")[0]
    assert rows(file(text, **option), {name: declared}) == [[x] for x in expected]


def test_a_file_with_a_title_and_semicolons_gives_its_rows(file):
    text = "Visits in March\n\nage;sex;weight\n50;Male;70,5\n60;;NA\n"
    element = {"Age": np.int32, "sex": {"key": np.int64}, "weight": np.float64}
    expected = [[50, key_of("male", verbatim=False), 70.5], [60, 0, np.nan]]
    np.testing.assert_equal(rows(file(text), element), expected)


def test_keys_come_from_arrays_and_from_the_columns_of_pairs(tmp_path, file):
    np.savez(tmp_path / "own.npz", sex=["F", "m"])
    pairs = file("age,sex,ill\n50,F,1\n60,m,0\n", x=["sex=f", "sex=m"], y="ill")
    for data in (fc.deploy.DataFile(tmp_path / "own.npz"), pairs):
        keys = rows(data, {"sex": {"key": np.int64}})
        assert keys == [[key_of(text, verbatim=False)] for text in "fm"]
        with pytest.raises(TypeError, match="cannot be taken as <digest=int64>"):
            rows(data, {"sex": {"digest": np.int64}})
    with pytest.raises(ValueError, match="no column 'age'"):
        rows(pairs, {"age": np.float64})


def test_a_frames_dates_and_numbers_are_spelled_one_by_one():
    days = pd.to_datetime(["2024-01-02", "2024-01-03 12:00"], format="mixed")
    frame = pd.DataFrame({"day": days, "n": [1, 2.5], "flag": [True, False]})
    element = dict.fromkeys(frame, np.str_)
    first = [[b"2024-01-02 00:00:00", b"1", b"True"]]
    assert rows(frame, element)[:1] == first
    assert rows(fc.deploy.DataFile(frame[:1].astype({"n": int})), element) == first


CELLS = [
    [
        "1",
        "0",
        "-0",
        "200",
        "2.5",
        "1.234",
        "1,234",
        "2,5",
        "1.234,5",
        "$5",
        "(5)",
        "NA",
        "",
        "1e40",
    ],
    ["a", "A", "a.", "b", "None", "NA", "", "5", "true", "01/02/2024", "13/02/2024", "5 mmHg"],
    ["true", "FALSE", "", "1", "maybe"],
]


def test_one_row_changes_no_other_and_makes_no_type_fail(file):
    """Random tables and their neighbours, wherever a site starts with both."""

    def bound(cells):
        text = "id\tv (mmHg)\n" + "".join(f"{at}\t{cell}\n" for at, cell in cells.items())
        try:
            data = SingleRecords(file(text), None)
        except ValueError:
            return None
        types = [np.float64, np.float16, np.int8, np.bool_, np.str_, {"key": np.int64}]
        elements = [fc.SequenceType({"id": np.int64, "v (mmHg)": each}) for each in types]
        return [{int(at): repr(rest) for at, *rest in data.bound_to(x)} for x in elements]

    random, compared = np.random.default_rng(0), 0
    for pool in CELLS * 15:
        usual = random.choice(pool, 2)
        cells = dict(enumerate(random.choice(usual, 5)))
        cells[odd := int(random.integers(5))] = random.choice(pool)
        whole, without = bound(cells), bound({at: x for at, x in cells.items() if at != odd})
        if whole and without:
            compared += 1
            for more, fewer in zip(whole, without, strict=True):
                assert {at: x for at, x in more.items() if at != odd} == fewer, cells
    assert compared > 12
