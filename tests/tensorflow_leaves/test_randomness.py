"""Stateful random ops never repeat by accident, and repeat exactly under a context's seed."""

import numpy as np
import pytest
import tensorflow as tf

import fedcontract as fc


def uniform():
    return tf.random.uniform([8])


def shuffled(**options):
    return tf.data.Dataset.range(32).shuffle(32, **options).batch(32).get_single_element()


def in_a_loop():
    return tf.while_loop(lambda n, _: n < 2, lambda n, _: (n + 1, uniform()), (0, tf.zeros(8)))[1]


def after_a_global_seed():
    tf.random.set_seed(1)
    return uniform()


def in_a_reduction():
    return tf.data.Dataset.range(2).reduce(tf.zeros(8), lambda total, _: total + uniform())


def in_a_map():
    return tf.data.Dataset.range(2).map(lambda _: uniform()).batch(2).get_single_element()


DRAWS = {
    "uniform": uniform,
    "normal": lambda: tf.random.normal([8], dtype=tf.float64),
    "truncated normal": lambda: tf.random.truncated_normal([8]),
    "integers": lambda: tf.random.uniform([8], 0, 1000, tf.int32),
    "categorical": lambda: tf.random.categorical(tf.zeros([1, 100]), 8),
    "shuffle": lambda: tf.random.shuffle(tf.range(32)),
    "gamma": lambda: tf.random.gamma([4], [1.0, 2.0]),
    "poisson": lambda: tf.random.poisson([4], [1e4, 2e4]),
    "dropout": lambda: tf.nn.dropout(tf.ones(64), 0.5),
    "an op's own seed": lambda: tf.random.uniform([8], seed=3),
    "a global seed": after_a_global_seed,
    "loop": in_a_loop,
    "branch": lambda: tf.cond(uniform()[0] < 2, uniform, lambda: tf.zeros(8)),
    "case": lambda: tf.switch_case(tf.random.uniform([], 0, 2, tf.int32), [uniform, uniform]),
    "function": lambda: tf.function(uniform)(),
    "nested computation": lambda: fc.tf_computation(uniform)(),
    "dataset shuffle": shuffled,
    "dataset reduce": in_a_reduction,
    "dataset map": in_a_map,
    "random dataset": lambda: tf.data.Dataset.random().take(2).batch(2).get_single_element(),
}


@pytest.fixture(autouse=True)
def global_seed():
    tf.random.set_seed(0)
    yield
    tf.random.set_seed(None)


def two_seeded_calls(executor, computation, *args):
    context = fc.framework.ExecutionContext(executor, default_num_clients=16, seed=7)
    with fc.framework.use_context(context):
        results = np.array([computation(*args), computation(*args)])
    executor.close()
    return results


def assert_distinct_and_reproducible(computation, *args, leading_axes):
    expected = two_seeded_calls(fc.framework.ReferenceExecutor(), computation, *args)
    rows = expected.reshape(np.prod(expected.shape[:leading_axes]), -1)
    assert len(np.unique(rows, axis=0)) == len(rows)
    for workers in (1, 4):
        results = two_seeded_calls(fc.framework.LocalExecutor(workers=workers), computation, *args)
        np.testing.assert_array_equal(results, expected)


@pytest.mark.parametrize("name", DRAWS)
def test_draws_differ_by_call_node_client_and_op_and_follow_the_seed(name, fusion_log):
    draw = fc.tf_computation(lambda: tf.stack([DRAWS[name](), DRAWS[name]()]))
    twice = fc.federated_computation(
        lambda: [fc.federated_eval(draw, fc.CLIENTS), fc.federated_eval(draw, fc.CLIENTS)]
    )
    assert_distinct_and_reproducible(twice, leading_axes=4)
    assert [line[:11] for line in fusion_log()] == ["fuse: built"] * len(fusion_log()) != []


def of_rows(transform):
    return lambda: transform(tf.data.Dataset.range(4)).batch(4).get_single_element()


def one_row(_):
    return tf.data.Dataset.from_tensors(uniform())


@pytest.mark.parametrize(
    "draw",
    [
        lambda: tf.map_fn(lambda _: uniform(), tf.zeros(4)),
        of_rows(lambda data: data.map(lambda _: uniform())),
        of_rows(lambda data: data.map(lambda _: uniform(), num_parallel_calls=2)),
        of_rows(lambda data: data.take(2).map(lambda _: uniform()).repeat(2)),
        of_rows(lambda data: data.flat_map(one_row)),
        of_rows(lambda data: data.scan(0, lambda state, _: (state, uniform()))),
        lambda: (
            tf.data.Dataset.range(32).shuffle(32).repeat(4).batch(32).batch(4).get_single_element()
        ),
    ],
    ids=["loop", "map", "parallel map", "repeated map", "flat map", "scan", "epochs"],
)
def test_each_turn_draws_its_own_numbers(draw):
    assert_distinct_and_reproducible(fc.tf_computation(draw), leading_axes=2)


def test_each_element_of_a_sequence_draws_its_own_numbers():
    noise = fc.tf_computation(lambda _: uniform(), np.int32)
    noisy = fc.federated_computation(
        lambda data: fc.sequence_map(noise, data),
        fc.FederatedType(fc.SequenceType(np.int32), fc.CLIENTS),
    )
    assert_distinct_and_reproducible(noisy, [[0, 0, 0]] * 16, leading_axes=3)


def test_a_value_that_is_used_twice_is_drawn_once(executor):
    @fc.federated_computation(fc.FederatedType(np.int32, fc.CLIENTS))
    def used_twice(clients):
        drawn = fc.federated_map(fc.tf_computation(lambda _: uniform(), np.int32), clients)
        return drawn, fc.federated_max(drawn)

    drawn, largest = used_twice([0] * 16)
    np.testing.assert_array_equal(np.max(drawn, 0), largest)


def test_a_captured_dataset_is_shuffled_anew_on_each_call():
    tf.random.set_seed(None)
    numbers = tf.data.Dataset.range(32).shuffle(32).batch(32)
    draw = fc.tf_computation(lambda: numbers.get_single_element())
    assert_distinct_and_reproducible(draw, leading_axes=1)


def test_a_shuffle_with_its_own_seed_is_the_same_on_each_call(executor):
    draw = fc.tf_computation(lambda: shuffled(seed=1))
    assert list(draw()) == list(draw()) != list(range(32))


def test_reseeded_ops_keep_their_distributions():
    @fc.tf_computation
    def samples():
        shape = [20_000]
        return [
            tf.random.uniform(shape, 2.0, 4.0),
            tf.random.normal(shape, 1.0, 2.0),
            tf.random.uniform(shape, 1, 4, tf.int64),
            tf.random.gamma(shape, [2.0, 5.0])[:, 1],
            tf.random.poisson(shape, [3.0], tf.int32),
            tf.random.categorical(tf.math.log([[0.2, 0.8]]), *shape, tf.int32),
        ]

    drawn = two_seeded_calls(
        fc.framework.ReferenceExecutor(), lambda: [(x.mean(), x.var()) for x in samples()]
    )
    moments = [(3, 1 / 3), (1, 4), (2, 2 / 3), (5, 5), (3, 3), (0.8, 0.16)]
    np.testing.assert_allclose(drawn[0], moments, rtol=0.05)
