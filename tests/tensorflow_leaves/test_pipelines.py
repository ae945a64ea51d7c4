"""A `tf.data` pipeline is read into arrays only where that keeps its meaning."""

import gc

import numpy as np
import pytest
import tensorflow as tf

import fedcontract as fc
from fedcontract.tensorflow.data import dataset_cache

VECTOR = fc.TensorType(np.int64, [None])


@fc.tf_computation(np.int64, VECTOR)
def take_in(so_far, batch):
    """A digest that depends on the numbers, their order and where each batch ends."""
    return (31 * so_far + tf.reduce_sum(batch * tf.range(1, 1 + tf.size(batch, tf.int64)))) % 10**9


def digests_of(element):
    return fc.federated_computation(
        lambda data: fc.federated_map(lambda x: fc.sequence_reduce(x, np.int64(1), take_in), data),
        fc.FederatedType(fc.SequenceType(element), fc.CLIENTS),
    )


@pytest.fixture
def digests():
    return digests_of(VECTOR)


def read(dataset):
    digest = 1
    for batch in dataset.as_numpy_iterator():
        digest = (31 * digest + batch @ np.arange(1, 1 + len(batch))) % 10**9
    return digest


def numbers(count=7):
    return tf.data.Dataset.from_tensor_slices(np.arange(count, dtype=np.int64) + 3)


@pytest.fixture
def layout(fused, fusion_log):
    """The name of the way in which a dataset is handed to the graph."""

    def layout_of(dataset):
        assert fused(digests_of(VECTOR), [dataset]) == [read(dataset)]
        return fusion_log()[-1].split("'")[1]

    return layout_of


def test_slices_in_batches_give_what_tf_data_gives(fused, fusion_log, digests):
    random = np.random.default_rng(0)

    def picked(dataset):
        for _ in range(random.integers(4)):
            dataset = [
                dataset.take(random.integers(-1, 9)),
                dataset.skip(random.integers(4)),
                dataset.repeat(random.integers(4)),
                dataset.repeat().skip(2).take(random.integers(20)),
                dataset.prefetch(1).cache(),
            ][random.integers(5)]
        return dataset

    datasets = [
        picked(picked(numbers(random.integers(12))).batch(random.integers(1, 5), at % 3 == 0))
        for at in range(80)
    ]
    assert fused(digests, datasets) == list(map(read, datasets))
    assert {line.split("'")[1] for line in fusion_log()} <= {"Batched", "PaddedRows"}


def test_batches_of_a_fixed_size(fused):
    dataset = numbers().batch(2, drop_remainder=True)
    assert fused(digests_of(fc.TensorType(np.int64, [2])), [dataset]) == [read(dataset)]


@pytest.mark.parametrize(
    "pipeline",
    [
        lambda: numbers().map(lambda x: 2 * x).filter(lambda x: x != 8).batch(3),
        lambda: tf.data.Dataset.range(5).repeat().batch(2).take(4),
        lambda: numbers().map(lambda x: tf.cast(x, tf.int32)).batch(2),
    ],
)
def test_what_a_deterministic_pipeline_yields_is_kept(layout, pipeline):
    assert layout(pipeline()) == "Elementwise"


def test_nothing_is_kept_beyond_the_budget(layout, monkeypatch):
    gc.collect()
    monkeypatch.setattr(dataset_cache, "BUDGET_BYTES", dataset_cache._budget._used + 10_000)
    first, second, third = (tf.data.Dataset.range(1000).batch(1000) for _ in range(3))
    assert [layout(first), layout(second)] == ["Elementwise", "Variants"]
    del first
    gc.collect()
    assert layout(third) == "Elementwise"


@pytest.mark.parametrize(
    "pipeline",
    [
        lambda: numbers(50).shuffle(50, seed=1).batch(5),
        lambda: numbers(50).batch(2).shuffle(25).map(lambda x: x + 1),
        lambda: numbers().map(lambda x: tf.random.uniform([], 0, 10**6, tf.int64)).batch(2),
    ],
)
def test_a_random_pipeline_differs_in_each_round(fused, digests, pipeline):
    dataset = pipeline()
    assert len({fused(digests, [dataset])[0] for _ in range(3)}) == 3


def test_variables_files_and_python_are_read_anew(fused, digests, tmp_path):
    variable, path, box = tf.Variable(0, dtype=tf.int64), tmp_path / "number", [0]
    sources = [
        numbers().map(lambda x: x + variable),
        numbers().map(lambda x: tf.strings.to_number(tf.io.read_file(str(path)), tf.int64)),
        tf.data.TextLineDataset(str(path)).map(lambda x: tf.strings.to_number(x, tf.int64)),
        tf.data.Dataset.from_generator(lambda: box, output_signature=tf.TensorSpec([], tf.int64)),
    ]
    datasets = [source.batch(2) for source in sources]
    for box[0] in (1, 2):
        variable.assign(box[0])
        path.write_text(str(box[0]))
        assert fused(digests, datasets) == list(map(read, datasets))


def test_only_what_is_read_of_a_pipeline_has_to_work(fused, at_clients):
    first = fc.tf_computation(lambda x: x.take(1).get_single_element(), fc.SequenceType(np.int64))
    failing = numbers().map(lambda x: tf.gather(tf.range(4, dtype=tf.int64), x))
    stalling = tf.data.Dataset.range(2).concatenate(numbers().repeat().filter(lambda x: x < 0))
    assert fused(at_clients(first), [stalling, failing]) == [0, 3]
