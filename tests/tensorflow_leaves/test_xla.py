"""Large cohorts of small models are compiled by XLA, where that keeps their meaning."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import fedcontract as fc

CLIENTS = 67
BATCH = fc.TensorType(np.float32, [None, 3]), fc.TensorType(np.int32, [None])


def examples(client):
    random = np.random.default_rng(client)
    return random.normal(size=(client % 11, 3)).astype(np.float32), np.arange(client % 11) % 3


def cohort(batch_size=4, changed=None, **options):
    arrays = [(changed or {}).get(client) or examples(client) for client in range(CLIENTS)]
    return [fc.simulation.batches(own, batch_size, **options) for own in arrays]


def summed(function):
    """Adds `function(x, y)` over each client's batches, and then over the clients."""
    add = fc.tf_computation(lambda total, batch: total + function(*batch), np.float32, BATCH)

    @fc.federated_computation(fc.FederatedType(fc.SequenceType(BATCH), fc.CLIENTS))
    def sums(data):
        own = fc.federated_map(lambda batches: fc.sequence_reduce(batches, 0.0, add), data)
        return own, fc.federated_sum(own)

    return sums


def run(computation, *args, **options):
    """The result, and the profile as text."""
    executor = fc.framework.LocalExecutor(**options)
    context = fc.framework.ExecutionContext(executor, seed=0)
    try:
        with fc.framework.use_context(context), fc.framework.Profile() as profile:
            return computation(*args), str(profile)
    finally:
        executor.close()


def agrees(computation, *args):
    found, profile = run(computation, *args)
    expected, _ = run(computation, *args, fuse=False)
    fc.testing.assert_values_close(found, expected, rtol=1e-4, atol=1e-5)
    return profile


def is_compiled(profile):
    return "run XLA program" in profile and "run graph" not in profile


def test_training_agrees_and_has_the_same_bits_with_any_workers_or_datasets():
    def model_fn():
        normal = keras.initializers.RandomNormal(stddev=0.5, seed=0)
        layers = [
            keras.layers.Dense(5, "relu", kernel_initializer=normal),
            keras.layers.BatchNormalization(),
        ]
        # With no bias, a batch of one gives equal scores, and rounding would pick the class.
        last = keras.layers.Dense(3, "softmax", kernel_initializer=normal, bias_initializer=normal)
        model = keras.Sequential([keras.Input((3,)), *layers, last])
        loss = keras.losses.SparseCategoricalCrossentropy()
        metrics = [keras.metrics.SparseCategoricalAccuracy()]
        return fc.learning.models.from_keras_model(model, loss, BATCH, metrics=metrics)

    optimizer = fc.learning.optimizers.build_sgdm(0.01, momentum=0.5)
    process = fc.learning.algorithms.build_weighted_fed_avg(model_fn, optimizer)
    state = process.initialize()
    assert is_compiled(agrees(process.next, state, cohort(epochs=2, shuffle_seed=1)))

    arrays = [(x, y.astype(np.int32)) for x, y in map(examples, range(CLIENTS))]
    datasets = [tf.data.Dataset.from_tensor_slices(own).batch(4) for own in arrays]
    alone, _ = run(process.next, state, cohort(), workers=1)
    together, profile = run(process.next, state, datasets, workers=5)
    assert is_compiled(profile) and "compile and try" not in profile
    fc.testing.assert_values_close(together, alone, rtol=0, atol=0)


def test_large_matrices_train_alike_at_every_size_of_batch_and_with_any_workers():
    def model_fn():
        normal = keras.initializers.RandomNormal(stddev=0.1, seed=0)
        # The large kernels are 512 by 128 and 128 by 512, so one is tall and one is wide.
        layers = [keras.layers.Dense(x, "tanh", False, normal) for x in (512, 128, 512, 3)]
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model = keras.Sequential([keras.Input((3,)), *layers])
        return fc.learning.models.from_keras_model(model, loss, BATCH)

    optimizer = fc.learning.optimizers.build_sgdm(0.01, momentum=0.5)
    process = fc.learning.algorithms.build_weighted_fed_avg(model_fn, optimizer)
    state, clients = process.initialize(), cohort(7, epochs=2, shuffle_seed=1)
    together, profile = run(process.next, state, clients, workers=2)
    assert is_compiled(profile)
    assert re.search(r"compile and try .* 1x", profile)  # The workers share the program.
    alone, _ = run(process.next, state, clients, workers=1)
    fc.testing.assert_values_close(together, alone, rtol=0, atol=0)
    expected, _ = run(process.next, state, clients, fuse=False)
    fc.testing.assert_values_close(together, expected, rtol=1e-4, atol=1e-6)


def test_padding_reaches_no_result():
    def mixed(x, y):
        doubled = tf.concat([x, 2 * x], 0)
        size = tf.cast(tf.size(doubled), tf.float32)
        across = tf.nn.softmax(tf.transpose(x)) @ tf.one_hot(y, 3)
        flat = tf.reshape(x, [-1])
        return size + tf.reduce_mean(doubled) + tf.reduce_max(across) + tf.reduce_min(flat + 9)

    assert is_compiled(agrees(summed(mixed), cohort()))


def test_a_nan_is_not_overlooked_and_stays_with_its_client():
    nan = np.array([[1, np.nan, 2]], np.float32), np.zeros(1, np.int32)
    profile = agrees(summed(lambda x, _: tf.reduce_max(x)), cohort(changed={9: nan}))
    assert "ran again without XLA (1x)" in profile


def asserting(x, y):
    tf.raw_ops.Assert(condition=tf.reduce_all(y < 3), data=["too large"])
    return tf.reduce_sum(x)


@pytest.mark.parametrize(
    "function",
    [
        asserting,
        lambda x, y: tf.reduce_sum(tf.gather([1.0, 2.0, 3.0], y)),
        lambda x, y: tf.reduce_sum(
            tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(features=x, labels=y)[0]
        ),
        lambda x, y: tf.cast(tf.reduce_sum(12 // (y - 3)), tf.float32),
    ],
)
def test_a_client_that_fails_is_still_named(function):
    bad = np.ones((1, 3), np.float32), np.array([3], np.int32)
    executor = fc.framework.LocalExecutor()
    with (
        fc.framework.use_context(fc.framework.ExecutionContext(executor)),
        fc.framework.Profile() as profile,
        pytest.raises(fc.framework.ClientError) as caught,
    ):
        summed(function)(cohort(changed={40: bad}))
    executor.close()
    assert list(caught.value.failures) == ["40"]
    assert "its chunk ran again without it (1x)" in str(profile)
    assert "without XLA" not in str(profile)


def test_a_shape_that_fits_only_a_full_batch_still_fails():
    with pytest.raises(fc.framework.ClientError):
        run(
            summed(lambda x, _: tf.reduce_sum(x * tf.ones([4, 3]) * [[1], [2], [3], [4]])), cohort()
        )


@pytest.mark.parametrize(
    ("function", "batch_size", "reason"),
    [
        (lambda x, _: x[-1, 0], 4, "it slices a batch"),
        (lambda x, _: tf.random.uniform([]), 4, "it draws random numbers"),
        (lambda x, _: tf.reduce_sum(tf.cumsum(x)), 4, "it has the op Cumsum"),
        (lambda x, _: tf.reduce_sum(x), 10**6, "padding its batches would cost more"),
    ],
)
def test_the_profile_says_why_a_stage_was_not_compiled(function, batch_size, reason):
    profile = agrees(summed(function), cohort(batch_size))
    assert f"not compiled by XLA: {reason}" in profile and "run graph" in profile
