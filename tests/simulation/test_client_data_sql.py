"""SQLite files of clients. Those in `sqlite/` hold synthetic data that TFF 0.87.0 read back."""

import contextlib
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from fedcontract.simulation import datasets

THREE_CLIENTS = Path(__file__).with_name("sqlite") / "three_clients.sqlite"
SPECS = {
    "count": tf.TensorSpec([], tf.int32),
    "vector": tf.TensorSpec([3], tf.float32),
    "text": tf.TensorSpec([], tf.string),
}


def run_sql(path, query):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        return database.execute(query).fetchall()


def rows_of(data, client):
    return [
        [np.asarray(value).tolist() for value in row.values()]
        for row in data.create_tf_dataset_for_client(client)
    ]


def save(data, path, **options):
    datasets.save_to_sql_client_data(
        data.client_ids, data.create_tf_dataset_for_client, path, **options
    )


@pytest.fixture
def path(tmp_path):
    return Path(shutil.copyfile(THREE_CLIENTS, tmp_path / "clients.sqlite"))


def test_a_file_of_tff_is_read_and_left_as_it_was(path):
    data = datasets.load_and_parse_sql_client_data(path, SPECS)
    assert data.client_ids == ["alice", "bob", "carol"]
    assert rows_of(data, "bob") == [[-4, [0.25, -0.25, 8], "café".encode()]]
    assert rows_of(data, "carol") == [[50, [0, 0, 0], b""], [60, [9, 8, 7], b"two words"]]
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == THREE_CLIENTS.read_bytes()


def test_a_saved_file_holds_what_tff_wrote(tmp_path):
    def content(path):
        examples = run_sql(path, "SELECT * FROM examples")
        parsed = [(*row[:2], tf.train.Example.FromString(row[2])) for row in examples]
        return parsed, run_sql(path, "SELECT * FROM client_metadata")

    save(datasets.load_and_parse_sql_client_data(THREE_CLIENTS, SPECS), tmp_path / "new" / "a.db")
    assert content(tmp_path / "new" / "a.db") == content(THREE_CLIENTS)


def test_rows_of_clients_and_splits_may_be_interleaved(path):
    owners = ["alice", "bob", "bob"] * 700
    values = [f"('{'xy'[n % 5 == 0]}', '{x}', CAST('{n}' AS BLOB))" for n, x in enumerate(owners)]
    run_sql(path, f"INSERT INTO examples VALUES {','.join(values)}")
    run_sql(path, "INSERT INTO client_metadata VALUES ('bob', 'x', 1120), ('alice', 'x', 560)")
    data = datasets.SqlClientData(path, "x")
    expected = [b"%d" % n for n, x in enumerate(owners) if x == "bob" and n % 5]
    assert list(data.create_tf_dataset_for_client("bob").as_numpy_iterator()) == expected
    assert len(datasets.SqlClientData(path).create_tf_dataset_for_client("bob")) == 1401


def test_other_dtypes_and_an_unknown_dimension_come_back(tmp_path):
    def dataset_fn(_):
        return tf.data.Dataset.range(3).map(
            lambda n: {
                "pairs": tf.ones([n, 2], tf.float16),
                "odd": n % 2 == 1,
                "large": tf.constant(2**64 - 1, tf.uint64),
            }
        )

    datasets.save_to_sql_client_data(["a"], dataset_fn, tmp_path / "a.db")
    data = datasets.load_and_parse_sql_client_data(tmp_path / "a.db", dataset_fn("a").element_spec)
    assert data.element_type_structure == dataset_fn("a").element_spec
    assert rows_of(data, "a") == [[[[1, 1]] * n, n == 1, 2**64 - 1] for n in range(3)]


def test_a_number_that_does_not_fit_its_spec_is_an_error():
    data = datasets.load_and_parse_sql_client_data(
        THREE_CLIENTS, {"count": tf.TensorSpec([], tf.uint8)}
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match="outside the range of uint8"):
        rows_of(data, "bob")


@pytest.mark.parametrize(
    ("clients", "options", "error"),
    [
        ({"a": {"x": [1]}}, {}, FileExistsError),
        ({"a": ([1], [2])}, {"allow_overwrite": True}, TypeError),
        (
            {"a": {"x": np.ones(1)}, "b": {"x": np.full(1, 1e99)}},
            {"allow_overwrite": True},
            TypeError,
        ),
    ],
)
def test_a_failed_save_leaves_the_old_file(path, clients, options, error):
    with pytest.raises(error):
        save(datasets.TestClientData(clients), path, **options)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == THREE_CLIENTS.read_bytes()


def test_a_replaced_file_never_gives_the_rows_of_another_client(path):
    data = datasets.SqlClientData(path)
    assert len(list(data.create_tf_dataset_for_client("bob"))) == 1
    save(datasets.TestClientData({"alice": {"x": [1] * 9}}), path, allow_overwrite=True)
    with pytest.raises(tf.errors.FailedPreconditionError):
        list(data.create_tf_dataset_for_client("bob"))


def test_what_is_no_database_of_clients_is_named(path):
    with pytest.raises(ValueError, match=r"splits are \['default_split'\]"):
        datasets.SqlClientData(path, "train")
    run_sql(path, "DELETE FROM examples WHERE client_id = 'bob'")
    with pytest.raises(ValueError, match="'bob', but holds none"):
        datasets.SqlClientData(path).create_tf_dataset_for_client("bob")
    path.write_text("<html>Not found</html>")
    with pytest.raises(ValueError, match="not a database"):
        datasets.SqlClientData(path)
    with pytest.raises(FileNotFoundError):
        datasets.SqlClientData(path.with_name("other"))
