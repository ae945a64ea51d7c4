"""Every kind of client data behaves alike, in Python and inside computations."""

import collections
import gc
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import fedcontract as fc
from fedcontract.simulation.datasets import ClientData, FilePerUserClientData, TestClientData

datasets = fc.simulation.datasets
NUMBERS = {
    "007": [1, 2, 3],
    "7": [4],
    "o'; DROP TABLE examples; --": [5, 6],
    "pé %[1]": [7],
    "z": [],
}


def in_memory(folder=None):
    return TestClientData(NUMBERS)


def from_function(folder):
    return ClientData.from_clients_and_tf_fn(NUMBERS, in_memory().create_tf_dataset_for_client)


def as_numbers(records):
    return records.map(lambda record: tf.strings.to_number(record, tf.int32))


def from_folder(folder):
    for client, numbers in NUMBERS.items():
        with tf.io.TFRecordWriter(str(folder / f"{client}.tfrecord")) as writer:
            for number in numbers:
                writer.write(str(number))
    (folder / "._7.tfrecord").write_text("left by macOS")
    (folder / "notes.txt").write_text("no client")
    return FilePerUserClientData(folder).preprocess(as_numbers)


def from_paths(folder):
    paths = {client: folder / f"{index}.txt" for index, client in enumerate(NUMBERS)}
    for client, path in paths.items():
        path.write_text("".join(f"{number}\n" for number in NUMBERS[client]))
    return FilePerUserClientData(paths, lambda path: as_numbers(tf.data.TextLineDataset(path)))


def from_sqlite(folder):
    source, path = TestClientData({x: {"n": n} for x, n in NUMBERS.items()}), folder / "a #1?.db"
    path = path.with_name("a #1.db") if sys.platform == "win32" else path
    datasets.save_to_sql_client_data(NUMBERS, source.create_tf_dataset_for_client, path)
    data = datasets.load_and_parse_sql_client_data(path, source.element_type_structure)
    return data.preprocess(lambda rows: rows.map(lambda row: row["n"]))


class Subclass(ClientData):
    client_ids = list(NUMBERS)  # noqa: RUF012
    element_type_structure = tf.TensorSpec([], tf.int32)

    def __init__(self, folder):
        pass

    def serializable_dataset_fn(self, client_id):
        owners = [client for client, numbers in NUMBERS.items() for _ in numbers]
        return tf.data.Dataset.from_tensor_slices(tf.range(1, 8)[tf.equal(owners, client_id)])


KINDS = [in_memory, from_function, from_folder, from_paths, from_sqlite, Subclass]


@pytest.fixture(scope="module", params=KINDS)
def data(request, tmp_path_factory):
    return request.param(tmp_path_factory.mktemp("clients"))


def listed(sequence):
    return [np.asarray(element).tolist() for element in sequence]


def test_each_client_has_its_own_elements(data):
    assert data.client_ids == list(NUMBERS)
    assert data.element_type_structure == tf.TensorSpec([], tf.int32)
    for client, numbers in NUMBERS.items():
        for spelling in (client, client.encode(), tf.constant(client)):
            assert listed(data.create_tf_dataset_for_client(spelling)) == numbers


def test_a_computation_opens_clients_by_id_and_refuses_others(data):
    doubled = data.preprocess(lambda numbers: numbers.map(lambda number: 2 * number))

    @fc.tf_computation(tf.string)
    def total(client_id):
        return doubled.create_tf_dataset_for_client(client_id).reduce(0, tf.add)

    saved = fc.framework.deserialize_computation(fc.framework.serialize_computation(total))
    assert [saved(client) for client in NUMBERS] == [2 * sum(x) for x in NUMBERS.values()]
    for unknown in ("07", "' OR ''='", ""):
        with pytest.raises(Exception, match="There is no client"):
            total(unknown)
        with pytest.raises(ValueError, match="There is no client"):
            doubled.create_tf_dataset_for_client(unknown)


def test_all_clients_come_once_in_a_seeded_order(data):
    everything = listed(data.create_tf_dataset_from_all_clients(seed=1))
    assert sorted(everything) == list(range(1, 8))
    assert everything == [number for own in data.datasets(seed=1) for number in listed(own)]


def test_a_split_keeps_each_side_from_the_other(data):
    train, test = ClientData.train_test_client_split(data, 4, seed=0)
    assert train.client_ids == ["z"]  # An empty client is never tested on.
    assert [listed(test.create_tf_dataset_for_client(x)) for x in test.client_ids] == [
        NUMBERS[client] for client in test.client_ids
    ]
    assert listed(test.dataset_computation("7")) == [4]
    with pytest.raises(Exception, match="There is no client"):
        test.dataset_computation("z")


def test_batches_end_with_each_epoch_and_follow_the_seed(data):
    assert listed(data.batches_for_client("007", 2, epochs=2)) == [[1, 2], [3]] * 2
    assert listed(data.batches_for_client("z", 2, shuffle_seed=0)) == []
    shuffled = data.batches_for_client("007", 3, epochs=6, shuffle_seed=0)
    epochs = listed(shuffled)
    assert [sorted(epoch) for epoch in epochs] == [[1, 2, 3]] * 6
    assert len(set(map(tuple, epochs))) > 1
    assert epochs == listed(shuffled)
    assert epochs == listed(data.batches_for_client("007", 3, epochs=6, shuffle_seed=0))
    assert epochs != listed(data.batches_for_client("007", 3, epochs=6, shuffle_seed=1))


def test_arrays_are_split_and_batched_without_tensorflow():
    program = """
import sys, numpy as np, fedcontract as fc
data = fc.simulation.datasets.TestClientData({str(n): np.arange(n) for n in range(1, 6)})
for side in data.train_test_client_split(data, 2, seed=0):
    for client in side.client_ids:
        assert [x.tolist() for x in side.batches_for_client(client, 9)] == [[*range(int(client))]]
assert "tensorflow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_preprocessing_is_traced_once_and_opened_clients_leave_nothing_behind():
    traces = []
    source = TestClientData({str(n): [n, n] for n in range(30)})
    data = source.preprocess(lambda numbers: numbers.map(lambda n: traces.append(n) or -n))

    def objects_after_opening_all():
        for client in data.client_ids:
            assert listed(data.create_tf_dataset_for_client(client)) == [-int(client)] * 2
        gc.collect()
        return len(gc.get_objects())

    warm = objects_after_opening_all()
    assert objects_after_opening_all() - warm < len(data.client_ids)
    assert len(traces) == 1


@pytest.mark.parametrize("global_seed", [None, 5])
def test_a_shuffle_in_preprocessing_differs_from_one_opening_to_the_next(global_seed):
    def two_openings():
        tf.random.set_seed(global_seed)
        data = TestClientData({"a": np.arange(30)}).preprocess(lambda numbers: numbers.shuffle(30))
        return [listed(data.create_tf_dataset_for_client("a")) for _ in range(2)]

    try:
        first, second = two_openings()
        assert first != second
        assert ([first, second] == two_openings()) == (global_seed is not None)
    finally:
        tf.random.set_seed(None)


def test_preprocessing_may_need_eager_tensors():
    data = in_memory().preprocess(lambda numbers: numbers.batch(numbers.cardinality().numpy()))
    assert listed(data.create_tf_dataset_for_client("007")) == [[1, 2, 3]]


def test_preprocessing_that_counts_a_client_in_python_counts_each():
    data = in_memory().preprocess(lambda numbers: numbers.take(len(list(numbers)) - 1))
    assert [listed(data.create_tf_dataset_for_client(x)) for x in ("007", "7")] == [[1, 2], []]


def test_a_dataset_outlives_the_client_data_that_made_its_table():
    def encode(words):
        pairs = tf.lookup.KeyValueTensorInitializer(["no", "yes"], [0, 1])
        return words.map(tf.lookup.StaticHashTable(pairs, -1).lookup)

    dataset = (
        TestClientData({"a": ["yes", "?"]}).preprocess(encode).create_tf_dataset_for_client("a")
    )
    gc.collect()
    assert listed(dataset) == [1, -1]


def test_a_function_of_plain_python_gets_plain_ids():
    data = ClientData.from_clients_and_tf_fn(
        ["a", "b"], lambda client: tf.data.Dataset.from_tensors(f"<{client}>")
    )
    assert listed(data.create_tf_dataset_for_client(b"b")) == [b"<b>"]
    assert sorted(listed(data.create_tf_dataset_from_all_clients())) == [b"<a>", b"<b>"]


def test_fields_keep_their_order_and_strings_their_bytes():
    rows = collections.OrderedDict(y=["é", b"\0\0"], x=([1.5, 2], np.eye(2)))
    data = TestClientData({"a": rows})
    assert str(data.dataset_computation.type_signature) == (
        "(str -> <y=str,x=<float32,float64[2]>>*)"
    )
    assert [row["y"] for row in data.dataset_computation("a")] == ["é".encode(), b"\0\0"]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: TestClientData({}), ValueError, "no clients"),
        (lambda: TestClientData({"a": ([1], [1, 2])}), ValueError, "'a' have the shapes"),
        (lambda: TestClientData({"a": [1], "b": [0.5]}), TypeError, "'b' has float32"),
        (lambda: TestClientData({"a": {"x": [1]}, "b": {"y": [1]}}), TypeError, "'b' has the fi"),
        (lambda: ClientData.from_clients_and_tf_fn("aba", print), ValueError, "'a' is given 2"),
        (lambda: in_memory().preprocess(lambda _: 1).element_type_structure, TypeError, "Dataset"),
        (lambda: in_memory().batches_for_client("7", 0), ValueError, "batch_size is 0"),
    ],
)
def test_bad_input_is_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_folder_must_hold_one_file_for_each_client(tmp_path):
    (tmp_path / "a.txt").write_text("line")
    with pytest.raises(ValueError, match=r"no file named <client>\.tfrecord"):
        fc.simulation.FilePerUserClientData(tmp_path)
    data = FilePerUserClientData.create_from_dir(tmp_path, tf.data.TextLineDataset)
    assert listed(data.create_tf_dataset_for_client("a")) == [b"line"]
    (tmp_path / "a.csv").touch()
    with pytest.raises(ValueError, match="both be the client 'a'"):
        FilePerUserClientData.create_from_dir(tmp_path)


def test_a_client_of_over_100_mib_is_read_in_full():
    data = TestClientData({"large": np.ones((110, 2**20), np.int8)})

    @fc.tf_computation(fc.SequenceType(fc.TensorType(np.int8, [None, 2**20])))
    def count(batches):
        return batches.reduce(
            0, lambda so_far, x: so_far + tf.reduce_sum(tf.cast(x[:, -1], tf.int32))
        )

    assert count(data.batches_for_client("large", 8)) == 110
    assert count(data.create_tf_dataset_for_client("large").batch(8)) == 110


@pytest.mark.parametrize("row", [np.int64([1, 2]), np.uint8([1, 2]), np.array([b"a"], object)])
def test_a_list_of_tensors_keeps_their_dtype(row):
    rows = TestClientData({"a": [tf.constant(row)]}).arrays_for_client("a")
    assert rows.dtype == row.dtype and rows.tolist() == [row.tolist()]


def test_an_integer_beyond_int64_is_refused_and_not_wrapped_around():
    with pytest.raises(TypeError, match="outside the range of int64"):
        TestClientData({"a": [2**63 + 5]})
