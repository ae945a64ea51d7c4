"""A fused graph may use other kernels for a convolution's gradients, with the same results."""

import numpy as np
import pytest
import tensorflow as tf
from engine.helpers import run_on
from tensorflow.python.framework.test_util import IsMklEnabled

import fedcontract as fc
from fedcontract.tensorflow.stored import onednn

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


def on_full_batches(function, kernel, shapes):
    """Runs `function(kernel, *batch)` on the last of each client's two batches, fused and not."""
    batch_type = tuple(fc.TensorType(np.float32, [None, *shape]) for shape in shapes)
    kernel_type, random = fc.TensorType(np.float32, kernel.shape), np.random.default_rng(4)
    blank = function(kernel, *(np.zeros((4, *shape), np.float32) for shape in shapes))

    @fc.tf_computation(
        (kernel_type, [fc.TensorType(np.float32, x.shape) for x in blank]), batch_type
    )
    def step(state, batch):
        results = function(state[0], *batch)
        return state[0], [tf.reshape(x, like.shape) for x, like in zip(results, blank, strict=True)]

    @fc.federated_computation(
        fc.FederatedType(kernel_type, fc.SERVER),
        fc.FederatedType(fc.SequenceType(batch_type), fc.CLIENTS),
    )
    def last(kernel, data):
        def own(kernel, batches):
            return fc.sequence_reduce(batches, (kernel, [x.numpy() for x in blank]), step)[1]

        return fc.federated_map(own, (fc.federated_broadcast(kernel), data))

    def run(kernel=kernel, spoil=lambda *arrays: None):
        arrays = tuple(random.normal(size=(8, *shape)).astype(np.float32) for shape in shapes)
        spoil(*arrays)
        data = [fc.simulation.batches(arrays, 4)] * 8
        fused = run_on(fc.framework.LocalExecutor(), last, kernel, data)
        return fused[0], run_on(fc.framework.LocalExecutor(fuse=False), last, kernel, data[:1])[0]

    return run


def forward_and_back(padding, stride=1):
    def function(kernel, images, upstream):
        kernel, images = tf.convert_to_tensor(kernel), tf.convert_to_tensor(images)
        with tf.GradientTape() as tape:
            tape.watch([kernel, images])
            outputs = tf.nn.conv2d(images, kernel, stride, padding)
            loss = tf.reduce_sum(outputs * upstream)
        return [outputs, *tape.gradient(loss, [kernel, images])]

    return function


def kernel_of(*shape):
    return np.random.default_rng(5).normal(size=shape).astype(np.float32)


def assert_near(found, plain):
    for ours, theirs in zip(found, plain, strict=True):
        largest = np.abs(theirs[np.isfinite(theirs)]).max()
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5 * largest)


needs_onednn = pytest.mark.skipif(not onednn.are_available(), reason="It takes oneDNN's kernels.")


@needs_onednn
@pytest.mark.parametrize(
    ("kernel", "images", "outputs", "padding", "stride"),
    [
        ((3, 3, 64, 128), (34, 33, 64), (32, 31, 128), "VALID", 1),
        ((4, 3, 64, 128), (16, 15, 64), (16, 15, 128), "SAME", 1),
        ((5, 5, 128, 128), (12, 12, 128), (12, 12, 128), "SAME", 1),
        ((8, 7, 3, 128), (27, 26, 3), (14, 13, 128), "SAME", 2),
    ],
)
def test_full_batches_agree_with_the_plain_kernels(
    fusion_log, kernel, images, outputs, padding, stride
):
    function = forward_and_back(padding, stride)
    assert_near(*on_full_batches(function, kernel_of(*kernel), [images, outputs])())
    assert any("for batches of 4" in line for line in fusion_log())


@needs_onednn
def test_an_infinity_reaches_no_further_on_a_full_batch(fusion_log):
    def spoil(images, upstream):
        upstream[-1, 5, 5, 0] = np.inf

    shapes = [(16, 16, 64), (16, 16, 128)]
    run = on_full_batches(forward_and_back("SAME"), kernel_of(3, 3, 64, 128), shapes)
    found, plain = run(spoil=spoil)
    assert any("for batches of 4" in line for line in fusion_log())
    assert np.isinf(found[2]).sum() == 3 * 3 * 64
    assert_near(found, plain)


def test_a_transposed_convolution_keeps_its_exact_zeros():
    def function(kernel, images):
        with tf.GradientTape() as tape:
            tape.watch(kernel := tf.convert_to_tensor(kernel))
            outputs = tf.nn.conv2d_transpose(images, kernel, [4, 16, 16, 64], 1, "SAME")
            loss = tf.nn.l2_loss(outputs)
        return [outputs, tape.gradient(loss, kernel)]

    def blacken(images):
        images[:, :6] = 0

    found, plain = on_full_batches(function, kernel_of(3, 3, 64, 128), [(16, 16, 128)])(
        spoil=blacken
    )
    assert not found[0][:, :5].any()
    assert_near(found, plain)


def few_outputs(images, upstream):
    upstream[np.random.default_rng(6).random(upstream.shape[:3]) < 0.9] = 0


def rare_channels(images, upstream):
    images[..., :3] *= np.random.default_rng(7).random(images[..., :3].shape) < 0.03
    upstream[..., :3] *= np.random.default_rng(8).random(upstream[..., :3].shape) < 0.03


def ignored_huge_pixels(images, upstream):
    images[:, :5], upstream[:, :7] = -1e9, 0


def faint_outputs(images, upstream):
    upstream[:, 6:] *= 1e-9


@needs_onednn
@pytest.mark.parametrize(
    ("window", "padding", "size"), [((4, 3), "SAME", (16, 16)), ((3, 3), "VALID", (18, 18))]
)
def test_zeros_and_faint_gradients_survive_their_neighbours(fusion_log, window, padding, size):
    """Adam, or a sign, would make a whole step out of the rounding in such a gradient."""
    kernel = kernel_of(*window, 64, 128)
    masked = kernel * (np.arange(window[0]) < 2)[:, None, None, None]
    spoilers = few_outputs, rare_channels, ignored_huge_pixels, faint_outputs
    run = on_full_batches(forward_and_back(padding), kernel, [(*size, 64), (16, 16, 128)])
    for weights, spoil in [*((kernel, x) for x in spoilers), (masked, few_outputs)]:
        found, plain = run(weights, spoil)
        for ours, theirs, axis in zip(found[1:], plain[1:], [(0, 1), 3], strict=True):
            np.testing.assert_array_equal(ours == 0, theirs == 0)
            assert (abs(ours - theirs) <= 1e-3 * abs(theirs).max(axis, keepdims=True)).all()
    assert any("for batches of 4" in line for line in fusion_log())
