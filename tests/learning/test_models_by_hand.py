"""Models that are written by hand, and Keras models in loops that are."""

import collections

import keras
import numpy as np
import pytest
import tensorflow as tf
from learning_support import (
    BIAS,
    KERNEL,
    SPEC,
    assert_close,
    federation,
    linear_keras_model,
    local_sgd,
    run,
    size_of,
    weighted_mean,
)

import fedcontract as fc
from fedcontract.learning.models import BatchOutput, FunctionalModel, from_keras_model

DATA, RATE = federation(), 0.1
LABELS = np.concatenate([batch["y"] for batches in DATA.values() for batch in batches])


class Plain:
    """It has no base class, and does not declare its totals."""

    def __init__(self):
        self.input_spec = SPEC
        self.trainable_variables = [tf.Variable(KERNEL), tf.Variable(BIAS)]
        self.total, self.count = (tf.Variable(0.0, trainable=False) for _ in range(2))

    def forward_pass(self, batch, training=True):
        kernel, bias = self.trainable_variables
        predictions = batch["x"] @ kernel + bias
        self.total.assign_add(tf.reduce_sum(batch["y"]))
        self.count.assign_add(tf.cast(tf.size(batch["y"]), tf.float32))
        return BatchOutput(tf.reduce_mean((predictions - batch["y"]) ** 2), predictions)

    def report_local_outputs(self):
        return {"label": self.total / len(LABELS)}


class Older(Plain, fc.learning.Model):
    @property
    def local_variables(self):
        return [self.total, self.count]

    @tf.function
    def report_local_outputs(self):
        return collections.OrderedDict(label=self.total / self.count, count=self.count)

    @property
    def federated_output_computation(self):
        @fc.federated_computation
        def aggregate(reports):
            return collections.OrderedDict(label=fc.federated_mean(reports.label, reports.count))

        return aggregate


class Newer(Plain, fc.learning.models.VariableModel):
    forward_pass = tf.function(Plain.forward_pass)

    def report_local_unfinalized_metrics(self):
        return collections.OrderedDict(label=[self.total, self.count])

    def metric_finalizers(self):
        return collections.OrderedDict(label=tf.function(lambda x: x[0] / x[1]))


def label(y_true, y_pred):
    return y_true


class Delegating(fc.learning.Model):
    def __init__(self):
        self.inner = from_keras_model(linear_keras_model(), "mse", SPEC, metrics=[label])
        self.input_spec, self.local_variables = SPEC, self.inner.local_variables
        self.trainable_variables = self.inner.keras_model.trainable_weights
        self.report_local_outputs = self.inner.report_local_unfinalized_metrics
        self.metric_finalizers = self.inner.metric_finalizers

    def forward_pass(self, batch, training=True):
        return self.inner.forward_pass(batch, training)


FUNCTIONAL = FunctionalModel(
    initial_weights=((KERNEL, BIAS), ()),
    predict_on_batch_fn=lambda weights, x, training: x @ weights[0][0] + weights[0][1],
    loss_fn=lambda output, label, sample_weight: tf.reduce_mean((output - label) ** 2),
    metrics_fns=(
        lambda: (0.0, 0),
        lambda totals, labels, output, sample_weight: (
            totals[0] + tf.reduce_sum(labels),
            totals[1] + output.num_examples,
        ),
        lambda totals: {"label": totals[0] / tf.cast(totals[1], tf.float32)},
    ),
    input_spec=SPEC,
)


@pytest.mark.parametrize("model_fn", [Plain, Older, Newer, Delegating, FUNCTIONAL])
def test_a_hand_written_model_trains_and_reports(model_fn):
    process = fc.learning.algorithms.build_weighted_fed_avg(
        model_fn, fc.learning.optimizers.build_sgdm(RATE)
    )
    state, (metrics,) = run(process, DATA, 1)
    trained = [local_sgd([KERNEL, BIAS], batches, RATE) for batches in DATA.values()]
    wanted = weighted_mean(trained, list(map(size_of, DATA.values())))
    assert_close(process.get_model_weights(state).trainable, wanted)
    assert_close(metrics["client_work"]["train"]["label"], LABELS.mean())
    assert metrics["client_work"]["train"]["num_examples"] == len(LABELS)


@pytest.mark.parametrize(
    "build", [linear_keras_model, lambda: keras.Sequential([keras.layers.Dense(1)])]
)
def test_a_keras_model_trains_in_a_loop_of_the_users_own(build):
    def model_fn():
        return from_keras_model(build(), "mse", SPEC, metrics=[label, keras.metrics.R2Score()])

    @fc.tf_computation
    def server_init():
        return model_fn().trainable_variables

    @tf.function
    def client_update(model, dataset, server_weights):
        weights = model.trainable_variables
        tf.nest.map_structure(lambda x, y: x.assign(y), weights, server_weights)
        for batch in dataset:
            with tf.GradientTape() as tape:
                outputs = model.forward_pass(batch)
            for weight, gradient in zip(weights, tape.gradient(outputs.loss, weights), strict=True):
                weight.assign_sub(RATE * gradient)
        return weights, model.report_local_unfinalized_metrics()

    @fc.tf_computation(fc.SequenceType(model_fn().input_spec), server_init.type_signature.result)
    def client_update_fn(dataset, server_weights):
        return client_update(model_fn(), dataset, server_weights)

    assert [x.shape for x in server_init()] == [(3, 1), (1,)]
    finalizers = model_fn().metric_finalizers()
    for batches in DATA.values():
        weights, totals = client_update_fn(batches, [KERNEL, BIAS])
        assert_close(weights, local_sgd([KERNEL, BIAS], batches, RATE))
        labels = np.concatenate([batch["y"] for batch in batches])
        assert_close(finalizers["label"](totals["label"]), labels.mean())
        assert finalizers["num_examples"](totals["num_examples"]) == len(labels)


def test_metrics_of_eager_passes_can_be_reset():
    model = from_keras_model(linear_keras_model(), "mse", SPEC)
    model.forward_pass(next(iter(DATA["client0"])))
    assert_close(model.report_local_unfinalized_metrics()["num_examples"], [3])
    model.reset_metrics()
    assert_close(model.report_local_unfinalized_metrics()["num_examples"], [0])
