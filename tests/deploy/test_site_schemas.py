"""A site's file under a study's schema: what a contract gets, and what the server learns."""

import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from deploy import contracts

import fedcontract as fc
from fedcontract.cli.main import main
from fedcontract.data.tables.aspects import key_of
from fedcontract.deploy import failures
from fedcontract.deploy.site_data.data_files import for_a_round, for_study
from fedcontract.deploy.site_data.single_records import SingleRecords

SCHEMA = fc.Schema(
    {"age": {"mean": 50, "scale": 10, "fill": 50}, "sex": ["Female", "Male"], "ill": ["no", "yes"]},
    label="ill",
)
BATCHES = fc.SequenceType(SCHEMA.input_spec)
PAIRS = fc.SequenceType(((np.float32, [3]), np.int64))
CELLS = fc.SequenceType({"age": np.float64, "sex": {"key": np.int64}})
OWN_WORDS = "Alter;Geschlecht;ill;name\n60,5;m;yes;Ada\n;w;no;Bo\n40;Male;no;Cy\n"
ALIASES = {"Alter": "age", "Geschlecht=m": "sex=Male", "Geschlecht=w": "sex=Female"}
MALE, FEMALE = (key_of(text, verbatim=False) for text in ("Male", "Female"))


@pytest.fixture
def file(tmp_path):
    def written(text, **options):
        (path := tmp_path / f"{len(list(tmp_path.iterdir()))}.csv").write_text(text)
        os.utime(path, (0, 0))  # The reader would wait for a file that is brand new.
        return fc.deploy.DataFile(path, **options)

    return written


def batches(data, schema=SCHEMA, batch_size=2):
    found = for_a_round(for_study(data, schema, batch_size, False), BATCHES)
    return [[part.tolist() for part in batch] for batch in found]


def records(data, expected=PAIRS, schema=SCHEMA):
    found = SingleRecords(data, None).for_study(schema).bound_to(expected)
    return [[part.tolist() for part in record] for record in found]


def counting(data):
    def count(rows):
        return fc.federated_sum(fc.sequence_record_sum(rows, lambda _: 1.0))

    contract = fc.federated_computation(count, contracts.clients(data))
    return fc.framework.serialize_computation(contract).SerializeToString()


def test_a_site_with_its_own_words_makes_the_arrays_of_a_simulation(file):
    data = file(OWN_WORDS, aliases=ALIASES)
    x, y = np.float32([[1.05, 0, 1], [0, 1, 0], [-1, 0, 1]]).tolist(), [1, 0, 0]
    assert batches(data) == [[x[:2], y[:2]], [x[2:], y[2:]]]
    assert batches(pickle.loads(pickle.dumps(data))) == batches(data)
    assert records(data) == [list(pair) for pair in zip(x, y, strict=True)]
    simulated = fc.simulation.datasets.from_schema(SCHEMA, {"a": data}).arrays_for_client("a")
    assert [part.tolist() for part in simulated] == [x, y]
    assert data.check(SCHEMA) == []
    assert data.own_columns(SCHEMA.columns) == {"age": "Alter", "sex": "Geschlecht"}


def test_an_analysis_gets_values_that_are_not_scaled_or_filled(file):
    data = file(OWN_WORDS, aliases=ALIASES)
    expected = [[60.5, MALE], [np.nan, FEMALE], [40, MALE]]
    cells = for_a_round(data.for_study(SCHEMA), CELLS)
    np.testing.assert_equal([[row["age"], row["sex"]["key"]] for row in cells], expected)
    np.testing.assert_equal(records(data, CELLS), expected)


@pytest.mark.parametrize(
    ("row", "column", "secret"),
    [("60,Xy,no", "sex", "Xy"), ("unsure,Male,no", "age", "unsure"), ("60,Male,", "ill", "gap in")],
)
def test_the_server_learns_the_column_and_the_site_the_value(file, row, column, secret):
    data = file(f"age,sex,ill\n1,Male,no\n{row}\n2,Male,no\n")
    with pytest.raises(ValueError, match=f"{secret}.* line 3") as caught:
        batches(data)
    told = str(failures.to_message(caught.value, in_full=False))
    assert f"column \\'{column}\\' has a value outside the schema" in told
    assert secret not in told
    assert not any(map(str.isdigit, told))
    (fault,) = data.check(SCHEMA)
    assert secret in fault


def test_a_check_names_every_column_at_fault(file):
    faults = file("sex,ill\nM,no\nF,ja\n").check(SCHEMA)
    assert ["'age'" in faults[0], "'M', 'F'" in faults[1], "'ja'" in faults[2]] == [True] * 3


def test_only_the_columns_that_a_type_names_are_opened(file):
    data = file("age,sex,ill\n60,Male,maybe\n").for_study(SCHEMA)
    assert len(for_a_round(data, CELLS)) == 1
    with pytest.raises(ValueError, match="The schema has no column 'name'"):
        for_a_round(data, fc.SequenceType({"name": np.str_}))


def test_a_schema_gets_no_column_beyond_a_sites_own_lists(file):
    data = file("age,sex,ill\n60,Male,no\n", x=["age"], y="ill", classes=["no", "yes"])
    for read in (batches, records):
        with pytest.raises(ValueError, match="no column 'sex'"):
            read(data)


def test_data_that_is_no_table_never_passes_for_a_schemas(tmp_path):
    x, y = np.zeros((2, 3), np.float32), np.zeros(2, np.int64)
    np.savez(tmp_path / "own.npz", x=x, y=y)
    pairs = list(zip(x, y, strict=True))
    for data in (fc.deploy.DataFile(tmp_path / "own.npz"), pairs, lambda: pairs):
        for read in (batches, records):
            with pytest.raises(failures.TaskRefused, match="no table"):
                read(data)
    frame = pd.DataFrame({"age": [60], "sex": "Male", "ill": "no"})
    assert batches(lambda: frame) == [[[[1, 0, 1]], [0]]]


@pytest.mark.parametrize(
    "row", ["60,Xy,no", "60,Male,", "inf,Male,no", "1e300,Male,no", "60,Male,maybe"]
)
def test_under_a_budget_a_record_outside_the_schema_changes_no_other(file, caplog, row):
    others = "age,sex,ill\n60,Male,no\n,Female,yes\n"
    assert records(file(f"{others}{row}\n")) == records(file(others))
    assert "in line 4" in caplog.text
    assert "the server is not told" in caplog.text
    np.testing.assert_equal(
        records(file(f"{others}{row}\n"), CELLS)[:2], records(file(others), CELLS)
    )


def test_under_a_budget_an_analysis_counts_other_words_as_one_other_value(file, caplog):
    (_, one), (_, another) = records(file("age,sex,ill\n60,M,no\n50,F,no\n"), CELLS)
    assert one == another
    assert one not in (0, MALE, FEMALE)
    assert "'M', 'F'" in caplog.text
    assert records(file("age,sex,ill\nold,Male,no\nyoung,Male,no\n")) == []


def test_the_audit_and_the_policy_see_the_columns_behind_x_and_y(tmp_path, capsys, monkeypatch):
    named = counting(fc.SequenceType({"x": (np.float32, [3]), "y": np.int64}))
    for contract in (named, counting(PAIRS)):
        assert fc.audit.report(contract, schema=SCHEMA).columns == ("age", "sex", "ill")
    fc.audit.admit(fc.audit.Policy(columns=["x", "y"]), named)
    fc.audit.admit(fc.audit.Policy(columns=["age", "sex", "ill"]), named, SCHEMA)
    with pytest.raises(fc.audit.PolicyError, match="columns, at column age"):
        fc.audit.admit(fc.audit.Policy(columns=["x", "y"]), named, SCHEMA)
    # The contract uses no cell, but a refusal of one would show what `sex` holds.
    with pytest.raises(fc.audit.PolicyError, match="at column sex"):
        fc.audit.admit(fc.audit.Policy(columns=["age"]), counting(CELLS), SCHEMA)
    fc.audit.admit(fc.audit.Policy(columns=["age", "sex"]), counting(CELLS), SCHEMA)
    with pytest.raises(fc.audit.PolicyError, match=r"rule schema.*the schema gives"):
        fc.audit.admit(fc.audit.Policy(), counting(fc.SequenceType((np.float32, [4]))), SCHEMA)

    (tmp_path / "contract").write_bytes(named)
    (tmp_path / "schema").write_text(SCHEMA.to_toml())
    (tmp_path / "policy").write_text('columns = ["age", "ill"]')
    contract, schema, policy = (str(tmp_path / x) for x in ("contract", "schema", "policy"))
    monkeypatch.setattr("sys.argv", ["", "audit", contract, "--schema", schema, "--policy", policy])
    with pytest.raises(SystemExit, match="1"):
        main()
    printed = capsys.readouterr()
    assert "Columns read\n  age\n  sex\n  ill\n" in printed.out
    assert "at column sex" in printed.err


def test_studies_share_one_parse_and_a_slow_one_blocks_no_other(file):
    lines, has_begun, may_end = [], threading.Event(), threading.Event()

    def slowly(text):
        has_begun.set()
        assert may_end.wait(30)
        return text

    data = file(
        "age,sex,ill\n60,Male,no\n", converters={"ill": slowly}, skiprows=lambda x: lines.append(x)
    )
    with ThreadPoolExecutor(4) as pool:
        trainings = [pool.submit(batches, data) for _ in range(3)]
        assert has_begun.wait(30)
        parsed = len(lines)
        try:
            assert len(pool.submit(for_a_round, data.for_study(SCHEMA), CELLS).result(30)) == 1
        finally:
            may_end.set()
    assert [x.result() for x in trainings] == [[[[[1, 0, 1]], [0]]]] * 3
    assert len(lines) == parsed > 0
