"""Shuffled datasets are read ahead, and give the elements that `tf.data` gives by itself."""

import gc
import itertools
import weakref

import numpy as np
import pytest
import tensorflow as tf

import fedcontract as fc
from fedcontract.tensorflow.data import read_ahead, rebuilding

VECTOR = fc.TensorType(np.int64, [None])
MATRIX = fc.TensorType(np.float32, [None, 3])
Clients = fc.simulation.datasets.TestClientData


def digest(so_far, batch):
    """It depends on the numbers, their order and where each batch ends."""
    return (31 * so_far + tf.reduce_sum(batch * tf.range(1, 1 + tf.size(batch, tf.int64)))) % 10**9


take_in = fc.tf_computation(digest, np.int64, VECTOR)


def at_each(function, element=VECTOR):
    return fc.federated_computation(
        lambda data: fc.federated_map(function, data),
        fc.FederatedType(fc.SequenceType(element), fc.CLIENTS),
    )


digests = at_each(lambda data: fc.sequence_reduce(data, np.int64(1), take_in))


def read(dataset, so_far=1):
    options = tf.data.Options()
    options.experimental_optimization.apply_default_optimizations = False
    options.autotune.enabled = False
    for batch in dataset.with_options(options).as_numpy_iterator():
        so_far = (31 * so_far + batch @ np.arange(1, 1 + len(batch))) % 10**9
    return so_far


def numbers(count=20):
    return tf.data.Dataset.from_tensor_slices(np.arange(count, dtype=np.int64) + 3)


def tutorial(dataset):
    return dataset.repeat(2).shuffle(7, seed=1).batch(3).map(lambda x: x + 1).prefetch(10)


def adding(captured):
    return lambda batch: batch + captured


def run(computation, *args, **options):
    """The result, and how many chunks were read ahead. One worker reads the clients in order."""
    executor = fc.framework.LocalExecutor(workers=1, **options)
    context = fc.framework.ExecutionContext(executor)
    with fc.framework.use_context(context), fc.framework.Profile() as profile:
        result = computation(*args)
    executor.close()
    return result, sum(n for path, n in profile.counts.items() if path[-1] == "read datasets")


def drawn(seed):
    """A function that adds steps to a dataset, of which one batches and at least one shuffles."""
    random = np.random.default_rng(seed)
    n, buffer = map(int, random.integers(1, [4, 30]))
    steps = [
        lambda x: x.repeat(n),
        lambda x: x.repeat().take(5 * n),
        lambda x: x.take(4 * n),
        lambda x: x.skip(n - 1),
        lambda x: x.shard(2, 0),
        lambda x: x.map(lambda row: row * n),
        lambda x: x.concatenate(x),
        lambda x: x.shuffle(buffer, seed=n, reshuffle_each_iteration=False),
        lambda x: x.shuffle(-2, seed=n),
    ]
    chosen = [steps[at] for at in random.integers(len(steps), size=3)]
    chosen += [lambda x: x.shuffle(buffer, seed=seed), lambda x: x.batch(n + 1, seed > 102)]
    # An earlier step that reads ahead on a thread could start one more pass of a shuffle, or not.
    chosen = [*random.permutation(chosen), lambda x: x.prefetch(2) if seed % 2 else x]

    def pipeline(dataset):
        for step in chosen:
            dataset = step(dataset)
        return dataset

    return pipeline


def test_seeded_orders_go_on_from_pass_to_pass_whoever_reads():
    ours, theirs = ([drawn(at)(numbers(at % 23)) for at in range(48)] for _ in range(2))
    assert run(digests, ours) == (list(map(read, theirs)), 8)
    assert list(map(read, ours)) == list(map(read, theirs))
    assert run(digests, ours) == (list(map(read, theirs)), 8)
    assert run(digests, ours, fuse=False) == (list(map(read, theirs)), 0)


@pytest.mark.parametrize("pipeline", [tutorial, *map(drawn, range(100, 105))])
def test_through_preprocess(pipeline):
    data = Clients({"a": np.arange(17), "b": np.arange(30)}).preprocess(pipeline)
    ours, theirs = (list(data.datasets(seed=0)) for _ in range(2))
    for _ in range(2):
        assert run(digests, ours) == (list(map(read, theirs)), 2)


def test_steps_after_preprocess():
    data = Clients({"a": np.arange(17)}).preprocess(lambda x: x.map(lambda row: 2 * row))
    for build in (
        lambda: data.batches_for_client("a", 4, epochs=2, shuffle_seed=1),
        lambda: data.preprocess(tutorial).create_tf_dataset_for_client("a"),
    ):
        assert run(digests, [build()]) == ([read(build())], 1)


def test_a_shuffle_without_a_seed_is_fresh_and_keeps_to_its_buffer():
    joined = fc.tf_computation(lambda rows, batch: tf.concat([rows, batch], 0), VECTOR, VECTOR)
    rows = at_each(lambda data: fc.sequence_reduce(data, np.zeros(0, np.int64), joined))
    orders, chunks = run(rows, [numbers(60).shuffle(4).batch(7)] * 3)
    assert chunks == len(set(map(tuple, orders))) == 3
    for order in orders:
        assert sorted(order) == list(range(3, 63))
        assert (order - 3 < np.arange(60) + 4).all()


@pytest.mark.parametrize(
    "last_steps",
    [
        lambda x, at: x.map(lambda batch: batch + at, tf.data.AUTOTUNE),
        lambda x, at: x.map(adding(tf.constant(at, tf.int64))),
        lambda x, at: x.map(lambda batch: tf.cast(batch, tf.int32)),
        lambda x, at: x.map(lambda batch: tf.repeat(batch, 3)),
        lambda x, at: x.map(lambda batch: batch[batch > 15]),
        lambda x, at: x.map(lambda batch: tf.cond(batch[0] > 9, lambda: batch + at, lambda: batch)),
        lambda x, at: x.cache(),
    ],
)
def test_each_client_keeps_its_own_steps(last_steps):
    ours, theirs = (
        [last_steps(numbers().shuffle(9, seed=2).batch(3), at) for at in range(2)] * 16
        for _ in range(2)
    )
    assert run(digests, ours) == (list(map(read, theirs)), 8)


def test_functions_are_not_kept_without_limit(monkeypatch):
    monkeypatch.setattr(rebuilding, "_mappers", {})
    monkeypatch.setattr(rebuilding, "_MOST_FUNCTIONS", 1)
    ours, theirs = (
        [tutorial(numbers()).map(lambda x, at=at: x + at) for at in range(2)] for _ in range(2)
    )
    assert run(digests, ours) == (list(map(read, theirs)), 2)
    assert len(rebuilding._mappers) == 1


@pytest.mark.parametrize(
    "build",
    [
        lambda: [tutorial(numbers())] * 32,
        lambda: list(Clients({"a": np.arange(17)}).preprocess(tutorial).datasets()) * 32,
        lambda: list(map(numbers().shuffle(9, seed=1).batch, range(1, 33))),
    ],
)
def test_clients_that_share_a_seeded_shuffle_read_in_turn_with_many_workers(build):
    executor = fc.framework.LocalExecutor(workers=4)
    with fc.framework.use_context(fc.framework.ExecutionContext(executor)):
        assert digests(build()) == list(map(read, build()))
    executor.close()


def test_two_passes_in_a_stage_have_two_orders():
    def twice(data):
        return fc.sequence_reduce(data, fc.sequence_reduce(data, np.int64(1), take_in), take_in)

    ours, twin = [numbers().shuffle(7, seed=1).batch(3)] * 16, numbers().shuffle(7, seed=1).batch(3)
    assert run(at_each(twice), ours) == ([read(twin, read(twin)) for _ in ours], 0)


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x.map(lambda row: row + tf.random.uniform([], 0, 99, tf.int64, seed=3)),
        lambda x: x.filter(lambda row: row > 5),
        lambda x: x.repeat(100),
    ],
)
def test_what_is_random_or_may_be_large_is_left_to_an_iterator(step, monkeypatch):
    monkeypatch.setattr(read_ahead, "BUDGET_BYTES", 10_000)
    data = Clients({"a": np.arange(20)}).preprocess(lambda x: tutorial(step(x)))
    assert run(digests, list(data.datasets()))[1] == 0


@pytest.mark.parametrize(
    "spoil",
    [
        lambda batch: tf.gather(tf.range(5, dtype=tf.int64), batch),
        lambda batch: tf.cast(batch, tf.float32) / 2,
    ],
)
def test_a_pipeline_that_fails_names_its_client(spoil):
    data = {"good": tutorial(numbers()), "bad": tutorial(numbers()).map(spoil)}
    with pytest.raises(fc.framework.ComputationError, match="bad"):
        run(digests, data)


def below(limit):
    return lambda rows: tf.gather(tf.range(limit, dtype=tf.int64), rows)


@pytest.mark.parametrize(
    "bad",
    [
        lambda: tutorial(numbers().map(below(9))),
        lambda: tutorial(numbers()).concatenate(numbers(1).map(below(1)).batch(1).skip(1)),
        lambda: tutorial(numbers().map(below(1)).repeat().take(9)),
        lambda: tutorial(numbers(1).map(below(1))),
    ],
    ids=["midway", "after the last batch", "without end", "at once"],
)
def test_a_pipeline_that_fails_changes_no_order_of_the_others(bad):
    first, last, twin = (tutorial(numbers()) for _ in range(3))
    with pytest.raises(fc.framework.ComputationError, match="not in"):
        run(digests, [first, bad(), last, *[tutorial(numbers())] * 29])
    read(twin)
    assert read(first) == read(last) == read(twin)


def test_a_pipeline_that_ends_early_changes_no_order_of_the_others():
    nothing = tutorial(numbers().filter(lambda row: row < 0).repeat().take(5))
    ours, twin = tutorial(numbers()), tutorial(numbers())
    found, _ = run(digests, [ours, nothing, *[tutorial(numbers())] * 30])
    assert found[:2] == [read(twin), 1]


@pytest.mark.parametrize(
    ("table_size", "earlier_traces", "stays"), [(30, 0, True), (2**14, 0, False), (30, 256, False)]
)
def test_only_a_few_small_traces_stay_in_memory(table_size, earlier_traces, stays, monkeypatch):
    def watched(specs, keeps_functions):
        kept.append(keeps_functions)
        return reader(specs, keeps_functions)

    def look_up(row):
        return tf.gather(table, row)

    reader, kept, table = read_ahead._reader, [], np.arange(table_size, dtype=np.int64)
    monkeypatch.setattr(read_ahead, "_reader", watched)
    monkeypatch.setattr(rebuilding, "_traces", itertools.count(earlier_traces))
    looked_up = Clients({"a": np.arange(17)}).preprocess(lambda x: x.map(look_up))
    ours, theirs = (looked_up.preprocess(tutorial).create_tf_dataset_for_client("a") for _ in "ab")
    assert run(digests, [ours]) == ([read(theirs)], 1)
    assert kept == [stays]


def test_a_failed_client_changes_no_order_of_the_others():
    @fc.tf_computation(np.int64, VECTOR)
    def picky(so_far, batch):
        tf.debugging.assert_less(batch, np.int64(30))
        return digest(so_far, batch)

    checked = at_each(lambda data: fc.sequence_reduce(data, np.int64(1), picky))
    good, twin = tutorial(numbers()), tutorial(numbers())
    with pytest.raises(fc.framework.ComputationError):
        run(checked, [good, tutorial(numbers(40)), *[tutorial(numbers())] * 14])
    read(twin)
    assert read(good) == read(twin)


def test_a_model_is_compiled_and_trains_as_it_does_client_by_client(fusion_log):
    @fc.tf_computation(np.float32, {"y": fc.TensorType(np.float32, [None]), "x": MATRIX})
    def step(weight, batch):
        return 0.9 * weight + tf.reduce_mean(tf.reduce_sum(batch["x"], 1) * batch["y"])

    def pipeline(dataset):
        return dataset.repeat(2).shuffle(9, seed=1).batch(4).map(lambda x, y: {"x": x / 7, "y": y})

    random = np.random.default_rng(0)
    clients = {str(n): (random.random((n, 3)), random.random(n)) for n in range(1, 65)}
    data = Clients(clients).preprocess(pipeline)
    train = at_each(lambda x: fc.sequence_reduce(x, 0.0, step), step.type_signature.parameter[1])
    fast, chunks = run(train, list(data.datasets(seed=0)))
    assert chunks == 8
    assert all("an XLA program" in line for line in fusion_log()) and fusion_log()
    plain, _ = run(train, list(data.datasets(8, seed=0)), fuse=False)
    np.testing.assert_allclose(fast[:8], plain, rtol=1e-5)


def test_a_dataset_that_is_dropped_is_not_kept(monkeypatch):
    monkeypatch.setattr(rebuilding, "_mappers", {})
    dataset = tutorial(numbers())
    source = weakref.ref(dataset._input_dataset._input_dataset)
    assert run(digests, [dataset])[1] == 1
    del dataset
    gc.collect()
    assert source() is None


def test_another_process_gets_one_pass_in_each_round():
    first = fc.python_computation(
        lambda data: next(iter(data)), fc.SequenceType(VECTOR), result=VECTOR
    )
    ours, theirs = tutorial(numbers()), tutorial(numbers())
    for _ in range(2):
        (batch,) = at_each(first)([ours])
        expected, *_ = theirs.as_numpy_iterator()
        assert list(batch) == list(expected)
