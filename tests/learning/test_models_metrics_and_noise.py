"""Keras metrics over many clients, and random layers."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, metrics, ops
from learning_support import assert_close

import fedcontract as fc
from fedcontract.learning.models import from_keras_model

WIDTH = 2000
SCORES = np.random.default_rng(0).uniform(size=(60, 3)).astype(np.float32)
LABELS = (SCORES + np.random.default_rng(1).normal(0, 0.3, (60, 3)) > 0.5).astype(np.float32)


class Positives(keras.Metric):
    def __init__(self):
        super().__init__(name="positives")
        self.total = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.total.assign_add(ops.sum(y_true))

    def result(self):
        return self.total


class Worst(Positives):
    def update_state(self, y_true, y_pred, sample_weight=None):
        self.total.assign(ops.maximum(self.total, ops.max(y_true - y_pred)))


class RoundedIoU(metrics.MeanIoU):
    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(y_true, ops.round(y_pred), sample_weight)


def bias(y_true, y_pred):
    return ops.mean(y_pred - y_true, axis=-1)


def evaluation(make_metrics):
    return fc.learning.algorithms.build_fed_eval(
        lambda: from_keras_model(
            keras.Sequential([keras.Input((3,)), layers.Identity()]), "mse", metrics=make_metrics()
        )
    )


def test_federated_metrics_equal_those_of_the_pooled_data():
    def make_metrics():
        return [
            metrics.AUC(name="auc"),
            metrics.AUC(multi_label=True, name="multi_label_auc"),
            metrics.F1Score(threshold=0.5),
            metrics.R2Score(),
            metrics.Precision(name="precision"),
            metrics.RootMeanSquaredError(),
            RoundedIoU(2, name="iou"),
            Positives(),
        ]

    process = evaluation(lambda: [*make_metrics(), bias])
    parts = slice(0, 7), slice(7, 40), slice(40, 60)
    data = [fc.simulation.batches((SCORES[part], LABELS[part]), 8) for part in parts]
    got = process.next(process.initialize(), data).metrics["client_work"]["eval"]
    for pooled in [*make_metrics(), metrics.MeanMetricWrapper(bias, name="bias")]:
        assert_close(got["current_round_metrics"][pooled.name], pooled(LABELS, SCORES), 1e-6)


def test_a_metric_has_the_same_name_in_every_model():
    metrics.AUC()
    process = evaluation(lambda: [metrics.AUC(), metrics.AUC(), metrics.AUC(name="top_5")])
    got = process.next(process.initialize(), [[(SCORES, LABELS)]]).metrics["client_work"]["eval"]
    assert list(got["current_round_metrics"])[:3] == ["auc", "auc_1", "top_5"]


def test_a_metric_that_cannot_be_added_up_is_refused():
    with pytest.raises(TypeError, match="'positives' keeps a maximum"):
        evaluation(lambda: [Worst()])


class Unseeded(layers.Layer):
    def call(self, x):
        return keras.random.dropout(x, 0.25)


class Shift(layers.Layer):
    def build(self, shape):
        self.shift = self.add_weight(shape=shape[1:], initializer="zeros")

    def call(self, x):
        return x + self.shift


def counting_model(noise):
    """At rate 1, each step adds to each weight 1 if its unit is kept, and otherwise 0."""
    model = keras.Sequential([keras.Input((WIDTH,)), Shift(), noise()])
    return from_keras_model(model, lambda y, output: -0.75 * ops.sum(output))


class Wrapped(fc.learning.Model):
    def __init__(self, noise):
        self.inner = counting_model(noise)
        self.input_spec = self.inner.input_spec
        self.trainable_variables = self.inner.trainable_variables

    def forward_pass(self, batch, training=True):
        output = self.inner.keras_model(batch["x"], training=training)
        return fc.learning.BatchOutput(-0.75 * tf.reduce_sum(output))


@pytest.mark.parametrize(
    "model_fn",
    [
        lambda: counting_model(lambda: layers.Dropout(0.25, seed=1)),
        lambda: counting_model(Unseeded),
        lambda: Wrapped(lambda: layers.Dropout(0.25)),
    ],
    ids=["dropout", "no seed", "inside a hand-written model"],
)
def test_masks_have_their_rate_and_differ_by_client_round_and_batch(model_fn, request):
    process = fc.learning.algorithms.build_weighted_fed_avg(
        model_fn, fc.learning.optimizers.build_sgdm(1.0)
    )
    batch, start = (np.zeros((1, WIDTH), np.float32),) * 2, process.initialize()

    def kept(state, data):
        after = process.next(state, data).state
        old, new = (process.get_model_weights(x).trainable[0] for x in (state, after))
        return after, np.round(new - old, 3)

    def is_disagreement(where):
        return np.mean(where) == pytest.approx(2 * 0.25 * 0.75, abs=0.06)

    state, first = kept(start, [[batch]])
    assert first.mean() == pytest.approx(0.75, abs=0.06)
    assert is_disagreement(kept(state, [[batch]])[1] != first)
    assert is_disagreement(kept(start, [[batch], [batch]])[1] == 0.5)
    assert is_disagreement(kept(start, [[batch, batch]])[1] == 1)
    np.testing.assert_array_equal(kept(start, [[batch]])[1], first)


def test_masks_differ_by_client_in_a_loop_of_the_users_own():
    @fc.tf_computation(tf.TensorSpec([1, WIDTH]))
    def masked(x):
        return counting_model(lambda: layers.Dropout(0.25)).forward_pass((x, x)).predictions

    @fc.federated_computation(fc.FederatedType(masked.type_signature.parameter, fc.CLIENTS))
    def on_clients(x):
        return fc.federated_map(masked, x)

    one, other = on_clients([np.ones((1, WIDTH), np.float32)] * 2)
    assert np.mean(one != other) == pytest.approx(2 * 0.25 * 0.75, abs=0.06)


def test_a_computation_leaves_the_global_seed_of_keras_usable():
    keras.utils.clear_session(free_memory=False)

    @fc.tf_computation(tf.TensorSpec([1, WIDTH]))
    def masked(x):
        return counting_model(Unseeded).forward_pass((x, x)).predictions

    assert np.mean(masked(np.ones((1, WIDTH), np.float32)) == 0) == pytest.approx(0.25, abs=0.06)
    assert keras.random.uniform(()) != keras.random.uniform(())


def test_recurrent_and_attention_dropout_repeat_for_a_state_and_change_with_the_round():
    def model_fn():
        steps = keras.Input((3, 1))
        x = layers.GaussianNoise(0.1)(steps)
        x = layers.MultiHeadAttention(1, 2, dropout=0.3)(x, x)
        x = layers.GRU(3, dropout=0.3, recurrent_dropout=0.3)(x)
        return from_keras_model(keras.Model(steps, x), "mse")

    process = fc.learning.algorithms.build_weighted_fed_avg(
        model_fn, fc.learning.optimizers.build_sgdm(0.0)
    )
    start, data = process.initialize(), [[(SCORES[..., None], LABELS)]]
    first, again = process.next(start, data), process.next(start, data)
    rounds = first, again, process.next(first.state, data)
    losses = [x.metrics["client_work"]["train"]["loss"] for x in rounds]
    assert losses[0] == losses[1] != losses[2]
