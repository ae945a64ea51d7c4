"""Many small tensors of one shape are computed as a stack, which changes no result."""

import random
import re

import keras
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import fedcontract as fc

COUNT = 16
VECTOR = fc.TensorType(np.float32, [2])
BATCH = (fc.TensorType(np.float32, [None, 2]),) * 2
trees = fc.learning.trees


@pytest.fixture
def steps(caplog, fusion_log):
    """Gives the last stacked stage's number of steps, and the number that it had before."""
    return lambda: tuple(map(int, re.findall(r"(\d+) steps in place of (\d+)", caplog.text)[-1]))


def by_reference(computation, *args):
    context = fc.framework.ExecutionContext(fc.framework.ReferenceExecutor(), seed=0)
    with fc.framework.use_context(context):
        return computation(*args)


def assert_close(found, expected, tolerance=1e-4):
    for one, other in zip(tf.nest.flatten(found), tf.nest.flatten(expected), strict=True):
        assert (np.shape(one), np.asarray(one).dtype) == (np.shape(other), np.asarray(other).dtype)
        np.testing.assert_allclose(np.float64(one), np.float64(other), tolerance, tolerance)


def random_step(draw, known, element):
    """A list of vectors, made from two of the known lists in one of many ways."""
    xs, ys = draw.choice(known), draw.choice(known)
    pairs, turn = list(zip(xs, ys, strict=True)), draw.randrange(1, COUNT)
    ways = [
        lambda: [x / 2 - y / 2 for x, y in pairs],
        lambda: [fc.arrays.where(x < 0, y, 0.25) for x, y in pairs],
        lambda: [x / (1 + fc.arrays.sum(y * y)) for x, y in pairs],
        lambda: trees.zero_unless(trees.is_finite(ys), xs),
        lambda: [x + element for x in xs],
        lambda: [x + at / COUNT for at, x in enumerate(xs)],
        lambda: [x * ys[turn] for x in xs],
        lambda: [sum(xs[:at], xs[0]) / COUNT for at in range(COUNT)],
        lambda: [*xs[turn:], *ys[:turn]],
        lambda: [xs[turn]] * COUNT,
        lambda: [fc.arrays.full_like(x, 0.5) for x in xs],
        lambda: list(mixed(xs)),
    ]
    return draw.choice(ways)()


mixed = fc.tf_computation(lambda xs: [tf.tanh(x[::-1]) for x in xs], [VECTOR] * COUNT)


def random_loop(draw, known, data, depth):
    def turn(carried, element):
        inner = [*known, *map(list, carried)]
        for _ in range(4):
            inner.append(random_step(draw, inner[-4:] + known[:1], element))
        if depth:
            inner += random_loop(draw, inner, data, depth - 1)
        return inner[-1], draw.choice(inner)

    return list(map(list, fc.sequence_reduce(data, (known[-1], draw.choice(known)), turn)))


@pytest.mark.parametrize("seed", range(6))
def test_random_arithmetic_on_lists_of_tensors_agrees_with_the_reference(seed, fused, steps):
    draw, tree = random.Random(seed), [VECTOR] * COUNT

    def client_step(shared, own, data):
        known = [list(shared), list(mixed(own))]
        known += random_loop(draw, known, data, seed % 2)
        for _ in range(3):
            known.append(random_step(draw, known, own[0]))
        return [x - y for x, y in zip(known[0], known[2], strict=True)], known[-1], known[-2]

    @fc.federated_computation(
        fc.FederatedType(tree, fc.SERVER),
        fc.FederatedType(tree, fc.CLIENTS),
        fc.FederatedType(fc.SequenceType(VECTOR), fc.CLIENTS),
    )
    def run(shared, own, data):
        made = fc.federated_map(client_step, (fc.federated_broadcast(shared), own, data))
        return fc.federated_sum((made[0], made[1])), fc.federated_max(made[1]), made[2]

    shared, *own = map(list, np.float32(np.random.default_rng(seed).uniform(-1, 1, (4, COUNT, 2))))
    data = [shared[:length] for length in (2, 0, 3)]
    assert_close(fused(run, shared, own, data), by_reference(run, shared, own, data))
    assert steps()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64, np.int32])
def test_every_dtype_is_carried_and_added_up(dtype, fused, steps):
    matrix = fc.TensorType(dtype, [1, 2])
    copies = fc.tf_computation(lambda x: [x + tf.constant(n, dtype) for n in range(COUNT)], matrix)

    def client_step(first, data):
        last = fc.sequence_reduce(data, copies(first), lambda xs, y: copies(xs[1] + y))
        return last, [fc.arrays.sum(x) for x in last]

    run = fc.federated_computation(
        lambda *both: fc.federated_sum(fc.federated_map(client_step, both)),
        fc.FederatedType(matrix, fc.CLIENTS),
        fc.FederatedType(fc.SequenceType(matrix), fc.CLIENTS),
    )
    firsts = [np.array([[n, 1]], dtype) for n in range(3)]
    data = [firsts[:n] for n in range(3)]
    assert_close(fused(run, firsts, data), by_reference(run, firsts, data), 0)
    assert steps()


def fed_avg(layers):
    def model_fn():
        dense = [
            keras.layers.Dense(2, "tanh", kernel_initializer="identity") for _ in range(layers)
        ]
        model = keras.Sequential([keras.Input((2,)), *dense])
        return fc.learning.models.from_keras_model(model, "mse", BATCH)

    optimizer = fc.learning.optimizers.build_adam(0.01, epsilon=0.01)
    return fc.learning.algorithms.build_weighted_fed_avg(model_fn, optimizer)


def test_a_deep_model_trains_in_few_steps_and_leaves_out_a_broken_client(fused, steps):
    examples = np.float32(np.random.default_rng(0).normal(size=(3, 2, 5, 2)))
    examples[1, 0, 3] = np.nan
    clients = [fc.simulation.batches(tuple(own), 2) for own in examples]
    process = fed_avg(COUNT)
    state = process.initialize()
    found, expected = (run(process.next, state, clients) for run in (fused, by_reference))
    assert_close(*(process.get_model_weights(x.state) for x in (found, expected)))
    assert np.isfinite(process.get_model_weights(found.state).trainable[0]).all()
    assert steps()[0] < steps()[1] / 4


def test_a_client_that_fails_in_a_stacked_stage_is_named(steps):
    def client_step(own):
        return fc.arrays.require(fc.arrays.sum(own[3]) > 0, mixed([2 * x for x in own])[0], "Low.")

    run = fc.federated_computation(
        lambda own: fc.federated_sum(fc.federated_map(client_step, own)),
        fc.FederatedType([VECTOR] * COUNT, fc.CLIENTS),
    )
    with pytest.raises(fc.framework.ComputationError, match=r"(?s)(?=.*Low)(?=.*lient '?b)"):
        run({name: [np.float32([n, n])] * COUNT for name, n in zip("abc", (1, -1, 1), strict=True)})
    assert steps()


def test_one_tensor_that_is_stacked_many_times_is_the_right_one(fused, steps):
    """Grappler's arithmetic pass would take an op's first output in its place."""
    twice = fc.tf_computation(lambda x: tf.stack([x, x]), VECTOR)
    second_row = fc.tf_computation(lambda x: [tf.unstack(x)[1]] * COUNT, (np.float32, [2, 2]))

    def client_step(own, matrix):
        doubled = [2 * x for x in own]
        return twice(doubled[5]), list(second_row(matrix)), doubled

    run = fc.federated_computation(
        lambda *both: fc.federated_sum(fc.federated_map(client_step, both)),
        fc.FederatedType([VECTOR] * COUNT, fc.CLIENTS),
        fc.FederatedType(fc.TensorType(np.float32, [2, 2]), fc.CLIENTS),
    )
    own = [np.float32([n, -n]) for n in range(COUNT)]
    fifth, rows, _ = fused(run, [own], [np.float32([[1, 2], [3, 4]])])
    np.testing.assert_array_equal(fifth, [[10, -10]] * 2)
    np.testing.assert_array_equal(rows, [[3, 4]] * COUNT)
    assert steps()
