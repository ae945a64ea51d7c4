"""A model that trains with `model.fit` trains federated, and gives the same numbers."""

import collections

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops, regularizers
from learning_support import assert_close, assert_identical, run

import fedcontract as fc
from fedcontract.learning.models import ModelWeights, from_keras_model

RATE, BATCH, SPARSE = 0.1, 4, "sparse_categorical_crossentropy"
RANDOM = np.random.default_rng(0)
X, OTHER = RANDOM.normal(size=(2, 10, 3)).astype(np.float32)
Y, WEIGHTS = X[:, :1] - OTHER[:, :1], RANDOM.uniform(0.5, 2, 10).astype(np.float32)
CLASSES = RANDOM.integers(0, 3, 10)
TOKENS = RANDOM.integers(1, 6, (10, 4)) * (np.arange(4) <= CLASSES[:, None])
TEXT = np.array(["a cat", "the dog ran", "a dog", "cat", "the cat ran"] * 2, object)


def compiled(model, loss="mse", **options):
    model.compile(keras.optimizers.SGD(RATE), loss, **options)
    return model


def stack(*members, shape=(3,), dtype=None):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *members])


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.norm = layers.Dense(4, "tanh"), layers.BatchNormalization()
        self.head = layers.Dense(1)

    def call(self, inputs, training=False):
        return self.head(self.norm(self.hidden(inputs["b"] - 2 * inputs["a"])))


class Modeless(Subclassed):
    def call(self, inputs):
        return super().call(inputs)


class Penalized(layers.Layer):
    def call(self, x):
        self.add_loss(0.1 * ops.mean(x**2))
        return x


class OwnLoss(keras.Sequential):
    def compute_loss(self, x, y, y_pred, sample_weight=None):
        return ops.mean((y_pred - x) ** 2)


class Counter(layers.Layer):
    def build(self, shape):
        self.seen = self.add_weight(shape=(), initializer="zeros", dtype="int32", trainable=False)

    def call(self, x, training=False):
        if training:
            self.seen.assign_add(ops.shape(x)[0])
        return x


def two_heads(pack_inputs, pack_outputs):
    b, a = keras.Input((3,), name="b"), keras.Input((3,), name="a")
    shared = layers.Dense(4, "tanh")
    hidden = shared(b) - 2 * shared(a)
    value, kind = layers.Dense(1, name="value")(hidden), layers.Dense(3, "softmax", name="kind")
    return keras.Model(pack_inputs(b=b, a=a), pack_outputs(value=value, kind=kind(hidden)))


def listed(**members):
    return list(members.values())


def tupled(**members):
    return tuple(members.values())


def by_name(inputs, outputs):
    return compiled(
        two_heads(inputs, outputs),
        {"value": "mse", "kind": SPARSE},
        loss_weights={"value": 0.3, "kind": 2.0},
        metrics={"value": ["mae"], "kind": ["accuracy"]},
    )


def by_position():
    options = {"loss_weights": [0.3, 2.0], "weighted_metrics": [["mae"], ["accuracy"]]}
    return compiled(two_heads(listed, tupled), ["mse", SPARSE], **options)


def recurrent():
    rnn = layers.Bidirectional(layers.LSTM(2, return_sequences=True))
    members = layers.Embedding(6, 3, mask_zero=True), rnn, layers.Dense(3, "softmax")
    return compiled(stack(*members, shape=(None,), dtype="int32"), SPARSE, metrics=["accuracy"])


def attention():
    tokens = keras.Input((4,), dtype="int32")
    x = layers.Embedding(6, 4, mask_zero=True)(tokens)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 2)(x, x))
    model = keras.Model(tokens, layers.Dense(3)(layers.GlobalAveragePooling1D()(x)))
    return compiled(model, keras.losses.SparseCategoricalCrossentropy(from_logits=True))


def convolutional():
    members = layers.Conv2D(2, 2), layers.BatchNormalization(), layers.MaxPool2D(), layers.Flatten()
    return compiled(stack(*members, layers.Dense(3, "softmax"), shape=(3, 3, 1)), SPARSE)


def adapted(layer, data):
    layer.adapt(data)
    return layer


def normalized():
    return compiled(stack(adapted(layers.Normalization(), 3 * X + 1), Counter(), layers.Dense(1)))


def text():
    words = adapted(layers.TextVectorization(output_sequence_length=3), TEXT)
    lookup = adapted(layers.StringLookup(output_mode="one_hot"), TEXT)
    line = keras.Input((), dtype="string")
    embedded = layers.Flatten()(layers.Embedding(8, 2)(words(line)))
    features = layers.Concatenate()([embedded, ops.cast(lookup(line), "float32")])
    return compiled(keras.Model(line, layers.Dense(1)(features)))


def frozen_base():
    base = stack(layers.Dense(4), layers.BatchNormalization())
    base.trainable = False
    return compiled(stack(base, layers.Dense(1)))


def constrained():
    dense = layers.Dense(2, kernel_constraint=keras.constraints.MaxNorm(0.3))
    return compiled(stack(dense, layers.Dense(1, bias_constraint="non_neg")))


def regularized():
    options = {"kernel_regularizer": regularizers.L2(0.1), "activity_regularizer": "l1"}
    return compiled(
        stack(layers.Dense(2, **options), Penalized(), layers.Dense(1)), metrics=["mse"]
    )


def binary():
    return compiled(stack(layers.Dense(1, "sigmoid")), "binary_crossentropy", metrics=["accuracy"])


def mixed_precision():
    return compiled(stack(layers.Dense(2, dtype="mixed_float16"), layers.Dense(1)))


def ignoring():
    loss = keras.losses.SparseCategoricalCrossentropy(ignore_class=-1)
    return compiled(stack(layers.Dense(2, "softmax")), loss)


NAMED = {"b": X, "a": OTHER}, {"value": Y, "kind": CLASSES}
# In the loss of each output, Keras gives a short last batch a weight that depends on its tracing.
FULL = tf.nest.map_structure(lambda x: x[:8], NAMED)
POSITIONAL = tupled(**FULL[0]), tupled(**FULL[1]), WEIGHTS[:8]
KINDS = {
    "unbuilt": (lambda: compiled(keras.Sequential([layers.Dense(1)])), (X, Y[:, 0])),
    "subclassed": (lambda: compiled(Subclassed()), (NAMED[0], Y)),
    "call without a mode": (lambda: compiled(Modeless()), (NAMED[0], Y)),
    "dicts": (lambda: by_name(dict, dict), FULL),
    "lists fed by name": (lambda: by_name(listed, listed), FULL),
    "lists with sample weights": (by_position, POSITIONAL),
    "masked bidirectional": (recurrent, (TOKENS, TOKENS % 3)),
    "attention": (attention, (TOKENS, CLASSES[:, None])),
    "convolution": (convolutional, ((X[:, None] * OTHER[..., None])[..., None], CLASSES)),
    "normalization and a counter": (normalized, (X, Y)),
    "text": (text, (TEXT, Y)),
    "frozen base": (frozen_base, (X, Y)),
    "constraints": (constrained, (X, Y)),
    "integer binary labels": (binary, (X, CLASSES % 2)),
    "ignored class": (ignoring, (X, CLASSES - 1)),
    "own loss": (lambda: compiled(OwnLoss([layers.Dense(3, kernel_regularizer="l2")]), None), X),
    "add_loss alone": (lambda: compiled(stack(layers.Dense(2), Penalized()), None), X),
    "mixed precision": (mixed_precision, (X, Y)),
}


def dataset(data):
    return tf.data.Dataset.from_tensor_slices(data).batch(BATCH)


def fed_avg(build, data):
    spec = dataset(data).element_spec
    return fc.learning.algorithms.build_weighted_fed_avg(
        lambda: from_keras_model(build(), input_spec=spec), fc.learning.optimizers.build_sgdm(RATE)
    )


def federated_and_plain(build, data):
    """The metrics of one round and of one epoch, once the weights are seen to be equal."""
    process, plain = fed_avg(build, data), build()
    if not plain.built:
        first = next(iter(dataset(data)))
        plain(first[0] if isinstance(data, tuple) else first)
    state = process.set_model_weights(process.initialize(), ModelWeights.from_model(plain))
    state, metrics = process.next(state, [dataset(data)])
    plain.run_eagerly = True  # For three batches, tracing would take far longer.
    history = plain.fit(dataset(data), shuffle=False, verbose=0).history
    wanted = [[x.numpy() for x in kind] for kind in ModelWeights.from_model(plain)]
    assert_close(process.get_model_weights(state), wanted)
    return metrics["client_work"]["train"], {name: value for name, (value,) in history.items()}


@pytest.mark.parametrize("kind", KINDS)
def test_one_round_of_one_client_equals_an_epoch_of_keras(kind):
    metrics, history = federated_and_plain(*KINDS[kind])
    assert set(metrics) == {*history, "num_examples", "num_batches"}
    assert {name: metrics[name] for name in history} == pytest.approx(history, abs=1e-5)
    assert metrics["num_examples"] == len(tf.nest.flatten(KINDS[kind][1])[0])


def test_the_losses_of_outputs_add_up_to_the_loss_with_a_short_last_batch():
    metrics, _ = federated_and_plain(lambda: by_name(dict, dict), NAMED)
    assert_close(0.3 * metrics["value_loss"] + 2 * metrics["kind_loss"], metrics["loss"])


def test_penalties_are_minimised_but_not_reported():
    metrics, history = federated_and_plain(regularized, (X, Y))
    assert metrics["loss"] == pytest.approx(history["mse"], abs=1e-5)
    assert metrics["loss"] < history["loss"] - 0.01


def test_members_of_mappings_are_paired_by_name_whatever_their_order():
    model = compiled(two_heads(collections.OrderedDict, collections.OrderedDict), [None, SPARSE])
    ordered = [collections.OrderedDict(part) for part in NAMED]
    wanted = model.compute_loss(y=ordered[1], y_pred=model(ordered[0]))
    batch = tf.nest.map_structure(tf.constant, tuple(dict(sorted(x.items())) for x in NAMED))
    wrapper = from_keras_model(model, input_spec=dataset(NAMED).element_spec)
    assert_close(wrapper.forward_pass(batch).loss, wanted)


def test_frozen_weights_are_bit_identical_after_five_rounds():
    process = fed_avg(frozen_base, (X, Y))
    before = process.get_model_weights(process.initialize())
    after = process.get_model_weights(run(process, [dataset((X, Y)), dataset((OTHER, Y))], 5)[0])
    assert len(after.non_trainable) == 6
    assert_identical(after.non_trainable, before.non_trainable)
    assert not np.array_equal(after.trainable[0], before.trainable[0])


def test_non_trainable_state_moves_by_the_weighted_mean_change():
    def build():
        return compiled(stack(Counter(), layers.BatchNormalization(momentum=0.5), layers.Dense(1)))

    process, parts = fed_avg(build, (X, Y)), [slice(0, 1), slice(1, 5)]
    state, _ = run(process, [dataset((X[part], Y[part])) for part in parts], 1)
    seen, mean, variance = process.get_model_weights(state).non_trainable
    assert_identical(seen, np.int32(3))  # (1 * 1 + 4 * 4) / 5, rounded
    assert_close(mean, 0.5 * X[:5].mean(0))
    assert_close(variance, 0.5 + 0.5 * 0.8 * X[1:5].var(0))


def test_normalization_follows_the_weights_that_it_is_given():
    def unadapted():
        return compiled(stack(layers.Normalization(), Counter(), layers.Dense(1)))

    trained, blank = normalized(), unadapted()
    process = fc.learning.algorithms.build_fed_eval(unadapted)
    state = process.set_model_weights(process.initialize(), ModelWeights.from_model(trained))
    metrics = process.next(state, [dataset((X, Y))]).metrics["client_work"]["eval"]
    assert_close(metrics["current_round_metrics"]["loss"], np.mean((trained(X) - Y) ** 2))
    process.get_model_weights(state).assign_weights_to(blank)
    assert_close(blank(X), trained(X))


def test_new_metrics_keep_the_loss_weights_and_the_optimizer_of_a_compiled_model():
    model = compiled(stack(layers.Dense(1)), loss_weights=3.0)
    wrapper = from_keras_model(model, metrics=[keras.metrics.MeanAbsoluteError])
    output = wrapper.forward_pass((tf.constant(X), tf.constant(Y)))
    assert_close(output.loss, 3 * np.mean((model(X) - Y) ** 2))
    assert isinstance(model.optimizer, keras.optimizers.SGD)
