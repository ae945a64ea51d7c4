"""Keras optimizers that are made inside a computation."""

import gc

import keras
import numpy as np
import pytest
import tensorflow as tf

import fedcontract as fc


def test_slots_start_afresh_on_each_call_though_their_optimizer_was_collected():
    def two_steps(start, rate):
        weight = tf.Variable(start)
        optimizer = keras.optimizers.SGD(lambda: rate, momentum=0.5)
        for _ in range(2):
            optimizer.apply_gradients([(tf.constant(1.0), weight)])
        return weight.read_value()

    @fc.tf_computation(np.float32, np.float32)
    def descend(start, rate):
        result = two_steps(start, rate)
        gc.collect()
        return result

    assert [descend(10.0, 2.0) for _ in range(2)] == [5.0, 5.0]


def test_a_traced_learning_rate_is_told_the_form_that_keras_takes():
    with pytest.raises(ValueError, match=r"SGD\(lambda: learning_rate\)"):
        fc.tf_computation(lambda rate: keras.optimizers.SGD(rate).iterations, np.float32)
