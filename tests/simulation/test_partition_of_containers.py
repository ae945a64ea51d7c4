"""Sparse matrices, DataFrames and PyTorch's datasets are dealt as their arrays would be."""

import pickle
import subprocess
import sys

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from torch.utils import data as torch_data

import fedcontract as fc
from fedcontract.data.partitions import sparse_rows

partition = fc.simulation.datasets.partition
Y = np.arange(24) % 3
X = (np.eye(3)[Y] * np.arange(1, 25)[:, None] / 8).astype(np.float32)


def dealt(source, scheme="dirichlet", **options):
    data = partition(source, 3, scheme, **options)
    return [data.arrays_for_client(client) for client in data.client_ids]


def assert_same(got, expected):
    np.testing.assert_equal(got, expected)
    assert repr(got) == repr(expected)


def dense_model(width=3):
    dense = keras.layers.Dense(3, activation="softmax", kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((width,)), dense])
    model.compile(loss="sparse_categorical_crossentropy")
    return model


def process_of(model_fn):
    sgd = fc.learning.optimizers.build_sgdm(0.1)
    return fc.learning.algorithms.build_weighted_fed_avg(model_fn, sgd)


def losses(process, data):
    history = fc.simulation.train(process, data, rounds=2, batch_size=3, epochs=2, progress=False)
    return [x.metrics["train/loss"] for x in history]


@pytest.fixture(scope="module")
def process():
    return process_of(dense_model)


@pytest.fixture(scope="module")
def expected_losses(process):
    return pytest.approx(losses(process, partition((X, Y), 3)), rel=1e-5)


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil", "dok", "dia", "bsr"])
@pytest.mark.parametrize("kind", ["matrix", "array"])
def test_sparse_matrix_of_any_format(form, kind):
    matrix = getattr(scipy.sparse, f"{form}_{kind}")
    assert_same(dealt((matrix(X), Y)), dealt((X, Y)))
    assert_same(dealt({"x": X, "y": matrix(np.eye(3)[Y])}), dealt({"x": X, "y": np.eye(3)[Y]}))


def test_sparse_rows_are_dense_however_they_are_opened():
    twice = scipy.sparse.csr_array(([1, 2, 4, 8], [1, 0, 1, 1], [0, 3, 3, 4]), shape=(3, 2))
    data = partition({"x": twice, "name": ["a", "b", "c"]}, 2)
    rows = {b"a": [2, 5], b"b": [0, 0], b"c": [0, 8]}
    assert data.element_type_structure["x"].shape == (2,)
    for client in data.client_ids:
        expected = [(name, rows[name]) for name in data.arrays_for_client(client)["name"]]
        own = data.create_tf_dataset_for_client(client).as_numpy_iterator()
        for opened in (own, data.dataset_computation(client)):
            assert [(row["name"], row["x"].tolist()) for row in opened] == expected
    part, _ = data.train_test_client_split(data, 1)
    (client,) = part.client_ids
    assert_same(part.arrays_for_client(client), data.arrays_for_client(client))


def test_matrix_too_large_to_be_dense_is_read_batch_by_batch():
    count = 300_000  # 360 GB when dense.
    data = partition((scipy.sparse.eye_array(count, dtype=np.float32), np.arange(count)), 2)
    ((x, y),) = data.batches_for_client("1", 4, shuffle_seed=0).take(1).as_numpy_iterator()
    assert x.shape == (4, count) and x.argmax(1).tolist() == y.tolist()


def test_worker_of_a_tensorflow_program_reads_a_large_matrix_as_a_dataset(monkeypatch):
    sent = pickle.dumps(partition(scipy.sparse.csr_array(X), 3))
    with monkeypatch.context() as worker:
        worker.delitem(sys.modules, "tensorflow")
        assert pickle.loads(sent)._gives_datasets


def test_sparse_matrix_trains_as_its_dense_form(process, expected_losses, monkeypatch):
    data = partition((scipy.sparse.csr_matrix(X), Y), 3)
    assert losses(process, data) == expected_losses
    monkeypatch.setattr(sparse_rows, "_MOST_DENSE_BYTES", 0)
    assert losses(process, data) == expected_losses


class Items(torch_data.Dataset):
    """Writes each example into the same tensor, and gives its label as Python's int."""

    def __init__(self):
        self.buffer = torch.zeros(3)

    def __len__(self):
        return len(Y)

    def __getitem__(self, index):
        return self.buffer.copy_(torch.tensor(X[index % len(Y)])), int(Y[index % len(Y)])


class Stream(torch_data.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


TENSORS = torch.tensor(X, requires_grad=True), torch.tensor(Y)


@pytest.mark.parametrize("source", [Items(), torch_data.TensorDataset(*TENSORS), TENSORS])
def test_torch_data_is_dealt_as_its_arrays(source, process, expected_losses):
    assert_same(dealt(source), dealt((X, Y)))
    assert_same(dealt(source, labels=TENSORS[1] // 2), dealt((X, Y), labels=Y // 2))
    assert losses(process, partition(source, 3)) == expected_losses


def test_torch_stream_is_dealt_alike_in_any_order_and_in_batches():
    items = [{"x": torch.tensor(x), "label": f"kind {y}"} for x, y in zip(X, Y, strict=True)]
    clients = dealt(Stream(items))
    assert sorted(x for own in clients for x in own["x"].tolist()) == sorted(X.tolist())
    assert all(
        b"kind %d" % x.argmax() == y for c in clients for x, y in zip(*c.values(), strict=True)
    )
    assert_same(dealt(Stream(items[::-1])), clients)
    assert_same(dealt(Stream(torch_data.DataLoader(items, 5)), batched=True), clients)


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        (Stream([]), {}, "is empty"),
        (Stream([torch.zeros(1), torch.zeros(2)]), {}, "Pad them"),
        (Stream([]), {"labels": Y}, "order may change"),
        (torch_data.Dataset(), {}, "has no length"),
        (torch_data.DataLoader(Items()), {}, "Pass its dataset"),
        (pd.DataFrame(X, columns=list("aba")), {}, "Two columns are named 'a'"),
        ((pd.DataFrame(X), pd.Series(Y[1:])), {}, "one row for each example"),
    ],
)
def test_data_that_cannot_be_dealt_is_refused(source, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        partition(source, 2, **options)


def test_no_framework_is_imported_to_find_out_what_the_data_is():
    script = """import sys, numpy, fedcontract as fc
fc.simulation.datasets.partition((numpy.eye(4), [0, 1] * 2), 2, "shards")
assert not {"torch", "scipy", "pandas", "tensorflow"} & set(sys.modules)"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


COLUMNS = {
    "visit": 2**53 + np.arange(24),
    "dose": X.sum(1),
    "age": np.arange(24, dtype=np.uint8),
    "smokes": Y == 0,
    "ward": np.array([b"a", b"A ", b"1/2/2020"], object)[Y],
    "7": np.where(Y == 1, np.nan, 1.0),
}
FRAME = pd.DataFrame(COLUMNS).rename(columns={"7": 7}).set_axis(np.arange(24)[::-1] // 2)
FRAME["ward"] = FRAME["ward"].str.decode("utf-8").astype("category")


@pytest.mark.parametrize("scheme", ["iid", "dirichlet"])
def test_frame_keeps_its_columns_names_and_kinds_whatever_its_index(scheme):
    assert_same(dealt(FRAME.assign(label=Y), scheme), dealt(COLUMNS | {"label": Y}, scheme))
    labels = pd.Series(Y, index=[f"row {at}" for at in range(24)], dtype="Int64")
    assert_same(dealt((FRAME, labels), scheme), dealt((COLUMNS, Y), scheme))
    assert_same(dealt(FRAME["dose"], scheme, labels=labels), dealt(X.sum(1), scheme, labels=Y))


def test_clients_can_be_pickled():
    examples = partition(FRAME.assign(y=Y), 3, "shards").examples(["dose"], "y")
    for data in (examples, partition((scipy.sparse.csr_array(X), Y), 3), partition((X, Y), 3)):
        copy = pickle.loads(pickle.dumps(data))
        assert_same(copy.arrays_for_client("1"), data.arrays_for_client("1"))


def test_labels_may_be_a_column_or_a_frame_of_their_own():
    expected = dealt(X, labels=Y)
    for labels in (pd.DataFrame({"y": Y}), pd.get_dummies(Y), pd.Categorical(Y)):
        assert_same(dealt(pd.Series(list(X)), labels=labels), expected)
    assert_same(dealt(FRAME, labels="smokes"), dealt(COLUMNS, labels=Y == 0))


def test_frame_trains_as_examples_or_by_its_columns_names(process, expected_losses):
    frame = pd.DataFrame(X, columns=["w", "u", "v"])
    examples = partition(frame.assign(y=Y), 3).examples(["w", "u", "v"], "y")
    assert losses(process, examples) == expected_losses

    def by_name():
        inputs = {name: keras.Input((), name=name) for name in frame}
        model = keras.Model(inputs, dense_model()(keras.ops.stack(list(inputs.values()), 1)))
        model.compile(loss="sparse_categorical_crossentropy")
        return model

    assert losses(process_of(by_name), partition((frame, pd.Series(Y)), 3)) == expected_losses


def test_frame_in_a_pair_trains_a_model_that_takes_a_matrix(process, expected_losses):
    assert losses(process, partition((pd.DataFrame(X), pd.Series(Y)), 3)) == expected_losses


def test_frame_in_a_pair_still_trains_a_matrix_model_after_a_split_of_the_clients(process):
    def trained(features):
        data = partition((features, Y), 3)
        return losses(process, data.train_test_client_split(data, 1, seed=0)[0])

    assert trained(pd.DataFrame(X)) == pytest.approx(trained(X), rel=1e-5)
