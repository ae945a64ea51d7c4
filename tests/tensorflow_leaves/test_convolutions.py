"""A fused graph may use other kernels for a convolution's gradients, with the same results."""

import numpy as np
import pytest
import tensorflow as tf
from engine.helpers import run_on
from tensorflow.python.framework.test_util import IsMklEnabled

import fedcontract as fc

KERNEL = np.random.default_rng(0).normal(size=(3, 2, 3, 3)).astype(np.float32)


@fc.tf_computation(fc.TensorType(np.float32, [None, 11, 12, 3]))
def gradients(images):
    kernel, results = tf.constant(KERNEL), []
    for stride, padding, window in [(1, "VALID", 2), (2, "SAME", 3), (1, "SAME", (1, 2))]:
        with tf.GradientTape() as tape:
            tape.watch([images, kernel])
            # Whole numbers give windows with several maxima, of which the first counts.
            pooled = tf.nn.max_pool2d(images, window, stride, padding)
            features = tf.nn.relu(tf.nn.conv2d(pooled, kernel, stride, padding))
            loss = tf.reduce_sum(tf.nn.max_pool2d(features, window, 2, padding) ** 2)
        results.append(tape.gradient(loss, [images, kernel]))
    return results


def test_gradients_agree_with_the_reference_and_do_not_depend_on_the_workers(fused, at_clients):
    random, computation = np.random.default_rng(1), at_clients(gradients)
    images = [random.integers(-2, 3, (n, 11, 12, 3)).astype(np.float32) for n in (5, 1, 9)]
    found = fused(computation, images)

    reference = run_on(fc.framework.ReferenceExecutor(), computation, images)
    fc.testing.assert_values_close(found, reference, rtol=1e-4, atol=1e-2)
    alone = run_on(fc.framework.LocalExecutor(workers=1), computation, images)
    fc.testing.assert_values_equal(found, alone)


@pytest.mark.parametrize("units", [0, 1, 7])
def test_a_dense_layer_after_a_convolution_has_the_same_gradients(fused, at_clients, units):
    dense = np.random.default_rng(2).normal(size=(9 * 11 * 3, units)).astype(np.float32)

    @fc.tf_computation(fc.TensorType(np.float32, [None, 11, 12, 3]))
    def through_dense(images):
        weights = [tf.constant(KERNEL), tf.constant(dense)]
        with tf.GradientTape() as tape:
            tape.watch(weights)
            features = tf.reshape(tf.nn.conv2d(images, weights[0], 1, "VALID"), [-1, len(dense)])
            loss = tf.reduce_mean(tf.nn.softplus(features @ weights[1]))
        return tape.gradient(loss, weights)

    random, computation = np.random.default_rng(3), at_clients(through_dense)
    images = [random.normal(size=(n, 11, 12, 3)).astype(np.float32) for n in (4, 1)]
    found = fused(computation, images)

    reference = run_on(fc.framework.ReferenceExecutor(), computation, images)
    fc.testing.assert_values_close(found, reference, rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(IsMklEnabled(), reason="TensorFlow then aborts on this by itself")
def test_an_empty_batch_has_no_gradient(at_clients):
    (results,) = at_clients(gradients)([np.zeros((0, 11, 12, 3), np.float32)])
    assert [(images.size, kernel.any()) for images, kernel in results] == [(0, False)] * 3
