"""A client's own file is its data, and stays with it."""

import keras
import numpy as np
import pandas as pd
import pytest
from deploy.contracts import clients
from ml_dtypes import bfloat16

import fedcontract as fc
from fedcontract.deploy.site_data.data_files import for_a_round

ROWS = fc.SequenceType({"age": np.float32, "ward": np.str_})
TABLE = "name,age,ward\nA,30,007\nB,41,é\n"


@fc.federated_computation(clients(ROWS))
def total_age(visits):
    def add_up(own):
        return fc.sequence_reduce(own, np.float32(0), lambda total, row: total + row.age)

    return fc.federated_sum(fc.federated_map(add_up, visits))


def test_fed_avg_equals_its_simulation_and_no_example_reaches_the_server(federation, tmp_path):
    def model_fn():
        return keras.Sequential([keras.Input([3]), keras.layers.Dense(2, "softmax")])

    random, examples = np.random.default_rng(0), {}
    optimizer = fc.learning.optimizers.build_sgdm(0.1)
    process = fc.learning.algorithms.build_weighted_fed_avg(model_fn, optimizer)
    federation.serve(contracts=[process.next])
    relay = federation.relay()
    for name, size in {"a": 9, "b": 20}.items():
        x, y = examples[name] = random.random((size, 3), "f4"), random.integers(2, size=size)
        np.savez(tmp_path / name, x=x, y=y)
        file = fc.deploy.DataFile(tmp_path / f"{name}.npz", batch_size=4, shuffle=False)
        federation.join({name: file}, address=relay.address, policy=fc.audit.Policy.open())

    def numbers_seen():
        seen = relay.uploaded.getvalue()
        return sum(number.tobytes() in seen for x, _ in examples.values() for number in x.flat)

    batches = {name: fc.simulation.batches(own, 4) for name, own in examples.items()}
    deployed, simulated = (
        fc.simulation.train(process, data, rounds=3, progress=False)
        for data in (federation.server.clients, batches)
    )
    fc.testing.assert_values_close(deployed.weights, simulated.weights)
    assert numbers_seen() == 0
    # The search does find examples that are sent.
    fc.federated_computation(lambda x: x, process.next.type_signature.parameter[1])(
        federation.server.clients
    )
    assert numbers_seen() == 29 * 3


@pytest.mark.parametrize("form", ["csv", "marked csv", "parquet", "frame"])
def test_a_contract_gets_the_columns_that_it_names(federation, tmp_path, form):
    (source := tmp_path / "visits.csv").write_text(TABLE, encoding="utf-8")
    frame = pd.read_csv(source, dtype={"ward": str})
    if form == "marked csv":
        source.write_text(TABLE + ",,\n", encoding="utf-8-sig", newline="\r\n")
    elif form == "parquet":
        frame.to_parquet(source := tmp_path / "visits.parquet")
    federation.serve()
    own = fc.deploy.DataFile(frame) if form == "frame" else source
    handles = federation.join({"a": own}, policy=fc.audit.Policy.open())
    rows = fc.federated_computation(lambda x: x, clients(ROWS))(handles)["a"]
    assert [dict(row) for row in rows] == [
        {"age": 30, "ward": b"007"},
        {"age": 41, "ward": "é".encode()},
    ]


def test_a_column_declared_as_text_keeps_its_zeros(federation, tmp_path):
    (source := tmp_path / "visits.csv").write_text("age,ward\n30,007\n41,08\n")
    federation.serve()
    handles = federation.join({"a": source}, policy=fc.audit.Policy.open())
    rows = fc.federated_computation(lambda x: x, clients(ROWS))(handles)["a"]
    assert [row["ward"] for row in rows] == [b"007", b"08"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("years,ward\n30,a\n", "'age'"),
        ("age;ward\n1.234;a\n", "decimal"),
        ("age,ward\nthirty,a\n", "age"),
    ],
)
def test_a_table_that_does_not_fit_is_refused_when_the_client_joins(
    federation, tmp_path, text, cause
):
    (source := tmp_path / "visits.csv").write_text(text)
    federation.serve(contracts=[total_age])
    with pytest.raises((TypeError, ValueError), match=cause):
        federation.start("a", source).result(60)


def test_bfloat16_in_an_npz_file_is_read_as_numbers(tmp_path):
    np.savez(tmp_path / "halves.npz", np.array([1.5, 2.0**100], bfloat16))
    got = for_a_round(fc.deploy.DataFile(tmp_path / "halves.npz"), fc.TensorType(bfloat16, [2]))
    fc.testing.assert_values_equal(got, [1.5, 2.0**100])


def test_an_npz_file_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "objects.npz", x=np.array([{}]))
    with pytest.raises(ValueError, match=r"objects\.npz cannot be read"):
        fc.deploy.DataFile(tmp_path / "objects.npz")


@pytest.mark.parametrize("rows", [[], [None]])
def test_arrays_of_an_npz_file_that_differ_in_length_are_refused(tmp_path, rows):
    np.savez(tmp_path / "uneven.npz", x=np.zeros(2), y=np.zeros(3))
    column = fc.TensorType(np.float64, rows)
    with pytest.raises(ValueError, match="one row for each example"):
        for_a_round(fc.deploy.DataFile(tmp_path / "uneven.npz"), fc.SequenceType((column, column)))


def test_a_fill_that_would_do_nothing_is_refused():
    with pytest.raises(ValueError, match="give x and y"):
        fc.deploy.DataFile(pd.DataFrame({"age": [30, None]}), fill=0)


def test_a_label_keeps_its_type_where_it_comes_before_the_features(federation):
    rows = fc.SequenceType(fc.StructType([("y", np.int32), ("x", fc.TensorType(np.float32, [1]))]))
    file = fc.deploy.DataFile(pd.DataFrame({"age": [30], "ill": [1]}), x=["age"], y="ill")
    federation.serve()
    handles = federation.join({"a": file}, policy=fc.audit.Policy.open())
    (row,) = fc.federated_computation(lambda x: x, clients(rows))(handles)["a"]
    assert (row.y, row.x.tolist()) == (1, [30])


@pytest.mark.parametrize(
    ("written", "label", "expected"),
    [
        ("1", fc.TensorType(np.float32, [None, 1]), [[1.0], [0.0]]),
        ("1.0", fc.TensorType(np.int32, [None]), [1, 0]),
    ],
)
def test_a_label_takes_the_form_that_the_model_declares(
    federation, tmp_path, written, label, expected
):
    (source := tmp_path / "visits.csv").write_text(f"age,ill\n30,{written}\n41,0\n")
    file = fc.deploy.DataFile(source, x=["age"], y="ill", shuffle=False)
    data = clients(fc.SequenceType({"x": fc.TensorType(np.float32, [None, 1]), "y": label}))
    federation.serve()
    handles = federation.join({"a": file}, policy=fc.audit.Policy.open())
    (batch,) = fc.federated_computation(lambda x: x, data)(handles)["a"]
    assert (batch["y"].tolist(), batch["y"].dtype) == (expected, label.dtype)


def test_a_fraction_is_not_rounded_to_a_class(federation):
    file = fc.deploy.DataFile(pd.DataFrame({"age": [30], "ill": [0.5]}), x=["age"], y="ill")
    data = clients(fc.SequenceType((fc.TensorType(np.float32, [1]), np.int32)))
    federation.serve(contracts=[fc.federated_computation(lambda x: x, data)])
    with pytest.raises(TypeError, match="int32 but got float32"):
        federation.start("a", file, policy=fc.audit.Policy.open()).result(60)


def test_a_row_of_totals_is_not_taken_for_an_example(tmp_path):
    (source := tmp_path / "visits.csv").write_text("name,age,ill\nA,30,1\nB,41,0\nTotal,70,1\n")
    with pytest.raises(ValueError, match=r"(?s)Line 4, with 'Total'.*skipfooter=1"):
        fc.deploy.DataFile(source, x=["age"], y="ill")
    fc.deploy.DataFile(source, x=["age"], y="ill", skipfooter=1)
    source.write_text("operation,age,ill\ntotal,30,1\npartial,41,0\ntotal,71,1\n")
    fc.deploy.DataFile(source, x=["age"], y="ill")
