"""Small data, models and plain NumPy references that the tests of learning share."""

import collections
import functools

import keras
import numpy as np
import tensorflow as tf

import fedcontract as fc

SPEC = collections.OrderedDict(x=tf.TensorSpec([None, 3]), y=tf.TensorSpec([None, 1]))
KERNEL = np.array([[0.3], [-0.2], [0.1]], np.float32)
BIAS = np.array([0.05], np.float32)
BATCH = 3


def examples(size, seed):
    """A client's regression data. Each seed has its own offset, so clients disagree."""
    x = np.random.default_rng(seed).uniform(-1, 1, (size, 3)).astype(np.float32)
    return collections.OrderedDict(x=x, y=2 * x[:, :1] - x[:, 1:2] + np.float32(0.3 * (seed % 4)))


def federation(sizes=(7, 2, 5)):
    """Each client's batches, by id."""
    return {
        f"client{seed}": fc.simulation.batches(examples(size, seed), BATCH)
        for seed, size in enumerate(sizes)
    }


def linear_keras_model():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, name="dense")])
    model.set_weights([KERNEL, BIAS])
    return model


def linear_model():
    return fc.learning.models.from_keras_model(linear_keras_model(), "mse", SPEC)


@functools.cache
def traced_linear_model():
    """The linear model, traced once for all the tests that are not about tracing it."""
    return fc.learning.blocks.local_model(linear_model)


def gradient(weights, batch):
    """The gradient of the linear model's mean squared error."""
    error = batch["x"] @ weights[0] + weights[1] - batch["y"]
    return [2 * batch["x"].T @ error / len(error), 2 * error.mean(0)]


def size_of(batches):
    return sum(len(batch["y"]) for batch in batches)


def local_sgd(weights, batches, rate, correction=lambda local: [0, 0]):
    """The weights after one step on each batch."""
    for batch in batches:
        terms = zip(weights, gradient(weights, batch), correction(weights), strict=True)
        weights = [weight - rate * (slope + extra) for weight, slope, extra in terms]
    return weights


def weighted_mean(lists, weights):
    return [np.average(np.stack(column), 0, weights) for column in zip(*lists, strict=True)]


def run(process, data, rounds):
    """The state after some rounds, and each round's metrics."""
    state, history = process.initialize(), []
    for _ in range(rounds):
        state, metrics = process.next(state, data)
        history.append(metrics)
    return state, history


def assert_close(got, wanted, tolerance=1e-5):
    got, wanted = fc.structure.flatten(got), fc.structure.flatten(wanted)
    assert len(got) == len(wanted)
    for one, other in zip(got, wanted, strict=True):
        np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance)


def assert_identical(got, wanted):
    for one, other in zip(*map(fc.structure.flatten, (got, wanted)), strict=True):
        np.testing.assert_array_equal(one, other, strict=True)
