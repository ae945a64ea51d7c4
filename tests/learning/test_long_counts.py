"""The algorithms' own running totals neither wrap nor stall."""

import collections

import numpy as np
import pytest
import tensorflow as tf

import fedcontract as fc
from fedcontract.learning import algorithms, models


def test_an_evaluations_total_over_rounds_is_exact_or_fails():
    model = models.FunctionalModel(
        initial_weights=([np.float32(1)], []),
        predict_on_batch_fn=lambda weights, x, training: weights[0][0] * x,
        loss_fn=lambda output, label, sample_weight: tf.reduce_mean(output),
        metrics_fns=(
            lambda: collections.OrderedDict(seen=np.int32(0)),
            lambda state, *_, **__: collections.OrderedDict(seen=state["seen"] + 1_500_000_000),
            lambda state: state,
        ),
        input_spec=(tf.TensorSpec([None]), tf.TensorSpec([None])),
    )
    process, data = algorithms.build_fed_eval(model), [[(np.float32([1]), np.float32([1]))]]
    state, metrics = process.next(process.initialize(), data)
    assert metrics["client_work"]["eval"]["total_rounds_metrics"]["seen"] == 1_500_000_000
    with pytest.raises(fc.framework.ComputationError, match="overflows"):
        process.next(state, data)


def test_k_means_loses_no_small_point_beside_a_large_one():
    process = algorithms.build_fed_kmeans(1, (), random_seed=0)
    start = process.initialize()
    state = process.next(start, [[2.0**25, *[1.0] * 100, -(2.0**25)]]).state
    wanted = (process.get_model_weights(start) + 100) / 103
    np.testing.assert_allclose(process.get_model_weights(state), wanted, rtol=1e-5)


def test_fed_sgd_adds_float16_gradients_of_many_batches():
    spec = tf.TensorSpec([None], tf.float16)
    model = models.FunctionalModel(
        initial_weights=([np.float16(0)], []),
        predict_on_batch_fn=lambda weights, x, training: weights[0][0] * x,
        loss_fn=lambda output, label, sample_weight: tf.reduce_mean(output),
        input_spec=(spec, spec),
    )
    process = algorithms.build_fed_sgd(model, fc.learning.optimizers.build_sgdm(1.0))
    ones = np.ones(5000, np.float16)
    state = process.next(process.initialize(), [fc.simulation.batches((ones, ones), 1)]).state
    assert process.get_model_weights(state).trainable == [-1]
