"""What a bare Keras model implies, and mistakes that are named in the user's terms."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from learning_support import BIAS, KERNEL, SPEC, assert_close, assert_identical, linear_keras_model

import fedcontract as fc
from fedcontract.learning.models import ModelWeights, from_keras_model
from fedcontract.learning.models.keras import defaults as keras_defaults

SPARSE = "sparse_categorical_crossentropy"
X = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
CLASSES = np.array([0, 9, 3, 3], np.int64)


def fed_avg(model_fn):
    return fc.learning.algorithms.build_weighted_fed_avg(
        model_fn, fc.learning.optimizers.build_sgdm(0.1)
    )


def stack(*members, shape=(3,)):
    return keras.Sequential([keras.Input(shape), *members])


def classifier():
    return stack(layers.Dense(10, "softmax", kernel_initializer="zeros"))


def loss_on(process, batch):
    data = [tf.data.Dataset.from_tensors(batch)]
    return process.next(process.initialize(), data).metrics["client_work"]["train"]["loss"]


def test_a_softmax_implies_sparse_labels_in_tuples_or_mappings(caplog):
    keras_defaults._announce.cache_clear()  # It is said once in a process, perhaps by another test.
    process = fed_avg(classifier)
    assert SPARSE in caplog.text
    assert "{<x=float32[?,3],y=int32[?]>*}@CLIENTS" in str(process.next.type_signature)
    for batch in (X, CLASSES), {"y": CLASSES, "x": X.astype(np.float64)}:
        assert_close(loss_on(process, batch), np.log(10))
    with pytest.raises(TypeError, match="input_spec"):
        loss_on(process, (X[:, :2], CLASSES))


def test_a_sigmoid_implies_a_binary_loss():
    def model_fn():
        x = keras.Input((3,))
        return keras.Model([x], [keras.ops.sigmoid(layers.Dense(1, kernel_initializer="zeros")(x))])

    assert_close(loss_on(fed_avg(model_fn), (X, np.ones((4, 1), np.float32))), np.log(2))


def stacked_lstm(return_sequences):
    last = layers.LSTM(2, return_sequences=return_sequences)
    members = layers.LSTM(2, return_sequences=True), last, layers.Dense(3, "softmax")
    spec = tf.TensorSpec([None, 5, 1]), tf.TensorSpec([None], tf.int32)
    return from_keras_model(stack(*members, shape=(5, 1)), SPARSE, spec)


def test_a_stacked_lstm_that_ends_in_one_row_of_scores_trains():
    process = fed_avg(lambda: stacked_lstm(False))
    data = [[(np.ones((4, 5, 1), np.float32), np.zeros(4, np.int32))]]
    first = process.next(process.initialize(), data)
    rounds = first, process.next(first.state, data)
    before, after = (x.metrics["client_work"]["train"]["loss"] for x in rounds)
    assert after < before


def test_a_compiled_model_implies_the_labels_of_each_output():
    def model_fn():
        b, a = keras.Input((3,), name="b"), keras.Input((1,), name="a")
        model = keras.Model({"b": b, "a": a}, {"value": a * 2, "kind": classifier()(b)})
        model.compile(loss={"value": "mse", "kind": SPARSE})
        return model

    batch = {"b": X, "a": X[:, :1]}, {"value": 2 * X[:, :1] + 1, "kind": CLASSES}
    assert_close(loss_on(fed_avg(model_fn), batch), 1 + np.log(10))


class OwnStep(keras.Sequential):
    def train_step(self, data):
        return {}


def spectral():
    return from_keras_model(stack(layers.SpectralNormalization(layers.Dense(2))), "mse")


def wrapped(model, x, y):
    return from_keras_model(model, "mse", (tf.TensorSpec(x), tf.TensorSpec(y)))


@pytest.mark.parametrize(
    ("model_fn", "message"),
    [
        (lambda: stacked_lstm(True), r"output has shape \(None, 5, 3\).*label shape \(None,\)"),
        (lambda: wrapped(stack(layers.Dense(2)), [None, 3], [None, 1]), r"need shape \(None, 2\)"),
        (lambda: wrapped(classifier(), [None, 4], [None, 10]), "cannot take the x of input_spec"),
        (lambda: from_keras_model(classifier(), "mse", SPEC["x"]), "input_spec has no labels"),
        (lambda: from_keras_model(classifier(), "mse", {"pixels": SPEC["x"]}), "'pixels'"),
        (lambda: OwnStep([layers.Dense(1)]), "OwnStep overrides train_step"),
        (spectral, "changes its trainable weight .*kernel"),
        (linear_keras_model, "no loss"),
        (lambda: keras.Sequential([layers.Dense(2, "softmax")]), "input_spec cannot be inferred"),
        (lambda: None, "model_fn returned NoneType"),
    ],
)
def test_a_mistake_is_named_in_a_few_lines_before_the_first_round(model_fn, message):
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        fed_avg(model_fn)
    assert len(str(caught.value).splitlines()) <= 4
    assert len(str(caught.value)) < 700


@pytest.mark.parametrize(
    ("label", "message"),
    [(61, "10 classes.* 0 to 9.*61"), (-1, "10 classes.*-1"), (2.5, r"fractional.*2\.5")],
)
def test_a_label_that_is_no_class_is_named_with_its_client(label, message):
    labels = np.array([0, 1, label, 3])
    spec = SPEC["x"], tf.TensorSpec([None], labels.dtype)
    process = fed_avg(lambda: from_keras_model(classifier(), SPARSE, spec))
    data = {"ada": [(X, np.zeros_like(labels))], "bo": [(X, labels)]}
    with pytest.raises(RuntimeError, match=message) as caught:
        process.next(process.initialize(), data)
    assert "'bo'" in str(caught.value) and "'ada'" not in str(caught.value)
    assert len(str(caught.value).splitlines()) <= 5


def test_the_same_model_twice_is_refused():
    model = linear_keras_model()
    with pytest.raises(ValueError, match="same model twice"):
        fed_avg(lambda: from_keras_model(model, "mse", SPEC))
    with pytest.raises(TypeError, match="without calling it"):
        fed_avg(model)


def test_weights_that_do_not_fit_leave_the_model_as_it_was():
    model = linear_keras_model()
    with pytest.raises(ValueError, match=r"trainable weight 1 has shape \(1,\), not \(2,\)"):
        ModelWeights([KERNEL + 1, np.zeros(2)], []).assign_weights_to(model)
    assert_identical(model.get_weights(), [KERNEL, BIAS])


def test_a_weight_knows_the_layers_around_it():
    def model_fn():
        inner = layers.TimeDistributed(layers.Dense(2, name="inner"), name="outer")
        return from_keras_model(stack(inner, shape=(2, 3)), "mse")

    names = fc.learning.models.loading.local_model(model_fn).layers
    assert names.trainable == [{"inner", "Dense", "outer", "TimeDistributed"}] * 2
