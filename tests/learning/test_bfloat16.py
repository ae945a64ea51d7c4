"""Models with bfloat16 weights or arithmetic train, count and are saved as any other."""

import io

import keras
import numpy as np
import pytest
import tensorflow as tf
from ml_dtypes import bfloat16

import fedcontract as fc
from fedcontract.learning import algorithms, models, optimizers
from fedcontract.types import npy

X = np.random.default_rng(0).normal(size=(12, 3)).astype(bfloat16)
Y = 2 * X[:, :1]
SPEC = fc.TensorType(bfloat16, [None, 3]), fc.TensorType(bfloat16, [None, 1])
SGD = optimizers.build_sgdm(0.1)


def dense(policy, metrics=None):
    layer = keras.layers.Dense(1, kernel_initializer="zeros", dtype=policy)
    model = keras.Sequential([keras.Input((3,), dtype="bfloat16"), layer])
    model.compile(loss="mse", metrics=metrics)
    return model


def jax_model():
    def loss(params, batch):
        return (batch[0] @ params[0] + params[1] - batch[1]) ** 2

    return models.JaxModel(loss, [np.zeros((3, 1), bfloat16), np.zeros(1, bfloat16)], SPEC)


def descended(steps):
    """The weights after steps on all the examples, in float64."""
    x, weights = np.c_[X.astype(float), np.ones(len(X))], np.zeros((4, 1))
    for _ in range(steps):
        weights -= 0.1 * 2 * x.T @ (x @ weights - Y.astype(float)) / len(x)
    return [weights[:3], weights[3]]


@pytest.mark.parametrize(
    ("model_fn", "dtype"),
    [
        (lambda: dense("bfloat16"), bfloat16),
        (lambda: dense("mixed_bfloat16"), np.float32),
        (jax_model, bfloat16),
    ],
    ids=["keras", "mixed", "jax"],
)
def test_rounds_equal_plain_descent_and_resume_from_a_checkpoint(model_fn, dtype, tmp_path):
    process = algorithms.build_weighted_fed_avg(model_fn, SGD)
    data = {
        "a": fc.simulation.batches((X[:8], Y[:8]), 8),
        "b": fc.simulation.batches((X[8:], Y[8:]), 8),
        "nan": fc.simulation.batches((X[:2], Y[:2] * bfloat16("nan")), 8),
    }
    for rounds in (1, 2):
        history = fc.simulation.train(
            process, data, rounds=rounds, checkpoint_dir=tmp_path, progress=False
        )
    assert history[-1].metrics["non_finite_clients"] == ["nan"]
    assert [x.dtype for x in history.weights.trainable] == [dtype] * 2
    fc.testing.assert_values_close(history.weights.trainable, descended(2), atol=5e-3)


def test_a_keras_metric_counts_past_256():
    def metric():
        return keras.metrics.MeanAbsoluteError(name="mae", dtype="bfloat16")

    labels = np.repeat(np.array([[1], [3]], bfloat16), 300, 0)
    data = tf.data.Dataset.from_tensor_slices((np.zeros((600, 3), bfloat16), labels)).batch(1)
    functional = models.functional_model_from_keras(
        lambda: dense("bfloat16"), "mse", data.element_spec, metric
    )
    for model in (lambda: dense("bfloat16", [metric()]), functional):
        process = algorithms.build_fed_eval(model)
        measured = process.next(process.initialize(), [data]).metrics["client_work"]
        assert measured["eval"]["current_round_metrics"]["mae"] == 2


def test_numpy_reads_the_weights_that_a_server_writes():
    file, weights = io.BytesIO(), [X.T, np.float32(1), np.array([b"a"], object)]
    npy.write_archive(file, weights)
    file.seek(0)
    with np.load(file) as archive:
        fc.testing.assert_values_equal(list(archive.values()), weights)
        assert archive["arr_0"].dtype == bfloat16
