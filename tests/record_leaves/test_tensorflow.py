"""A TensorFlow leaf gives each of many records what it gives that record alone."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from record_leaves.support import (
    COUNT,
    LABELS,
    TYPES,
    W,
    X,
    assert_as_alone,
    gradient_and_weights,
    loaded,
    mapped,
    noisy_sum,
)

import fedcontract as fc
from fedcontract.ir.failures import LeafError
from fedcontract.ir.shares import Outer
from fedcontract.tensorflow.records.rules import RULES

layers, raw = keras.layers, tf.raw_ops
RANDOM = np.random.default_rng(1)
IMAGES = RANDOM.normal(size=(COUNT, 6, 6, 1)).astype(np.float32)
WORDS = RANDOM.integers(0, 9, (COUNT, 4)).astype(np.int32)


def classifier(x, *body):
    inputs = keras.Input(x.shape[1:], dtype=x.dtype.name)
    model = keras.Sequential([inputs, *body, layers.Flatten(), layers.Dense(3, "softmax")])
    model.compile(loss="sparse_categorical_crossentropy")
    return model


def mlp():
    return classifier(IMAGES, layers.Flatten(), layers.Dense(5, "relu"), layers.Dropout(0.5))


@pytest.mark.parametrize(
    ("model_fn", "x", "way", "products"),
    [
        (mlp, IMAGES, "in lanes", 2),
        (
            lambda: classifier(IMAGES, layers.Conv2D(2, 3), layers.MaxPool2D()),
            IMAGES,
            "in a loop",
            1,
        ),
        (lambda: classifier(WORDS, layers.Embedding(9, 2)), WORDS, "in a loop", 1),
        (lambda: classifier(X, layers.SimpleRNN(2)), X, "in lanes", 1),
    ],
    ids=["dropout", "convolution", "embedding", "recurrent"],
)
def test_a_loaded_model_gives_each_example_its_gradient(model_fn, x, way, products, ways):
    gradient, weights = gradient_and_weights(model_fn)
    found = assert_as_alone(loaded(gradient), weights.trainable, [x, LABELS])
    assert ways() == [way]
    assert sum(isinstance(shares, Outer) for shares in found) == products


def test_a_noisy_sum_leaves_out_only_the_bad_examples(ways):
    gradient, weights = gradient_and_weights(mlp)
    good = list(zip(IMAGES, LABELS, strict=True))
    bad = [(IMAGES[0], np.int32(3)), (IMAGES[1] * np.nan, np.int32(0))]
    found = noisy_sum(gradient, weights, good + bad, fc.framework.LocalExecutor())
    expected = noisy_sum(gradient, weights, good, fc.framework.ReferenceExecutor())
    assert ways() == ["in lanes"]
    np.testing.assert_allclose(found, expected, atol=1e-5)


UNARY = """
    Abs Ceil Cos Elu Erf Erfc Exp Expm1 Floor IsFinite IsInf IsNan L2Loss LeakyRelu Log Log1p
    LogSoftmax Neg OnesLike PreventGradient Reciprocal Relu Relu6 Round Rsqrt Selu Sigmoid Sign Sin
    Softmax Softplus Softsign Sqrt Square Tanh ZerosLike
"""
BINARY = """
    Add AddV2 DivNoNan Equal FloorDiv FloorMod Greater GreaterEqual Less LessEqual Maximum Minimum
    Mul MulNoNan NotEqual Pow RealDiv SquaredDifference Sub
"""


def applied(name, *inputs):
    return getattr(raw, name).__wrapped__(*inputs)


def every_rule(w, x, label):
    row, flags, seed = x[0], x > 0, tf.stack([label, 1])
    key, counter = raw.StatelessRandomGetKeyCounter(seed=seed)
    draw = {"shape": [2], "key": key, "counter": counter, "alg": 1}
    on_bits = "BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift"
    with tf.GradientTape() as tape:
        tape.watch(row)
        loss = tf.nn.bias_add(x, row)[:, 1:]
    return [
        *(applied(name, x) for name in UNARY.split()),
        *(applied(name, row, w) for name in BINARY.split()),
        *(
            applied(name, x, x * 2)
            for name in RULES
            if name.endswith("Grad") and name[:2] not in "Bi St"
        ),
        *(applied(name, label, [1, 2]) for name in on_bits.split()),
        *(applied(name, x, -2) for name in ("ArgMax", "ArgMin", "Cumsum", "Max", "Mean", "Min")),
        *(applied(name, x, [1]) for name in ("Prod", "ReverseV2", "Sum")),
        *(tf.reduce_all(flags, 0), tf.reduce_any(flags), ~flags & (label > 0) | flags[0]),
        *(tf.where(flags, row, 0.0), raw.Select(condition=flags, x=x, y=w[:2])),
        *(raw.Select(condition=label > 0, x=x, y=w[:2]), tf.add_n([x, w[:2]]) * 2),
        *(tf.cast(label, tf.float64), tf.bitcast(x, tf.int32), tf.squeeze(tf.expand_dims(x, 1))),
        *(tf.reshape(x, [-1]), tf.broadcast_to(row, [2, 2, 3]), tf.transpose(x[None], [2, 0, 1])),
        *(tf.concat([x, w], 0), tf.stack([row, w[0]], -1), *tf.unstack(x, axis=-1)),
        *(*tf.split(x, 3, 1), *tf.split(x, [1, 2], 1), tf.one_hot(seed, 3, axis=0)),
        *(
            tf.gather(w, label),
            tf.gather(w, seed, axis=1),
            tf.gather(row, label),
            tf.gather(x, [1]),
        ),
        *raw.SparseSoftmaxCrossEntropyWithLogits(features=x, labels=seed),
        *raw.SoftmaxCrossEntropyWithLogits(features=x, labels=w[:2]),
        *(x @ w, tf.matmul(w, x, transpose_b=True), tf.matmul(x, x, transpose_a=True) + 1),
        *(tf.matmul(x, w[:2], transpose_a=True), x @ tf.stack([w, w]), tf.einsum("ab,cb->c", x, w)),
        *(tf.pad(x, [[1, 0], [0, 2]]), tf.slice(x, [1, 0], [1, 2]), tf.tile(x, [2, 1])),
        *(tf.fill([2], label), loss, tape.gradient(loss, row), w * 2),
        *(raw.StatelessRandomNormalV2(**draw), raw.StatelessTruncatedNormalV2(**draw)),
        *(raw.StatelessRandomUniformV2(**draw), raw.StatelessRandomUniformFullIntV2(**draw)),
        *(raw.StatelessRandomUniformIntV2(**draw, minval=0, maxval=9), tf.random.normal([2])),
    ]


def test_each_rule_keeps_records_apart_even_beside_a_nan(ways):
    leaf, x = fc.tensorflow.computation(every_rule, *TYPES), X.copy()
    x[3] = np.nan
    assert RULES.keys() - leaf.body.op_names == {"Assert"}
    assert_as_alone(leaf, [W], [x, LABELS])
    assert ways() == ["in lanes"]


def asserting(w, x, label):
    with tf.control_dependencies([raw.Assert(condition=label < 3, data=["Too high:", label])]):
        return x + 1


FAILING = {
    "assertion": (asserting, "in lanes", r"Too high:.*3"),
    "shared rows": (lambda w, x, label: tf.gather(w, label), "in lanes", r"3 is not in \[0, 3\)"),
    "own rows": (lambda w, x, label: tf.gather(x[0], label), "in lanes", r"3 is not in \[0, 3\)"),
    "label": (
        lambda w, x, label: tf.nn.sparse_softmax_cross_entropy_with_logits(label, x[0]),
        "in lanes",
        "label value of 3",
    ),
    "segment": (
        lambda w, x, label: tf.math.unsorted_segment_sum(x, [label, 0], 3),
        "in a loop",
        "out of range",
    ),
    "divisor": (lambda w, x, label: 6 // (3 - label), "in a loop", "division by zero"),
    "branch": (
        lambda w, x, label: tf.cond(label > 0, lambda: asserting(w, x, label), lambda: x),
        "in a loop",
        "Too high",
    ),
}


@pytest.mark.parametrize(("function", "way", "message"), FAILING.values(), ids=FAILING)
def test_a_bad_record_fails_as_it_does_alone_and_padding_never_does(function, way, message, ways):
    leaf, labels = fc.tensorflow.computation(function, *TYPES), LABELS.copy()
    (expected,) = assert_as_alone(leaf, [W], [X, labels])
    labels[2] = 3
    with pytest.raises(LeafError, match=message):
        mapped(leaf, [W], [X, labels])
    np.testing.assert_array_equal(mapped(leaf, [W], [X, labels], [3, 1])[0], expected[[3, 1]])
    assert ways() == [way]


def counting(w, x, label):
    seen = tf.Variable(0)
    table = tf.lookup.experimental.MutableHashTable(tf.int32, tf.int32, 0)
    table.insert([label], [1])
    return seen.assign_add(label + 1), table.size()


def doubling(w, x, label):
    return tf.while_loop(lambda at, _: at < label, lambda at, x: (at + 1, 2 * x), (0, x))


@pytest.mark.parametrize("function", [counting, doubling])
def test_nothing_is_carried_from_one_record_to_the_next(function, ways):
    assert_as_alone(fc.tensorflow.computation(function, *TYPES), [W], [X, LABELS])
    assert ways() == ["in a loop"]


def test_an_axis_that_a_record_lacks_is_not_that_of_the_records():
    leaf = fc.tensorflow.computation(lambda w, x, label: tf.cumsum(x, -3), *TYPES)
    with pytest.raises(LeafError, match="axis"):
        mapped(leaf, [W], [X, LABELS])


def test_a_misstated_shape_is_not_spread_over_the_records(ways):
    def function(w, x, label):
        ramp = tf.range(COUNT + tf.cast(w[0, 0] * 0, tf.int32))
        return tf.reduce_sum(label + raw.PlaceholderWithDefault(input=ramp, shape=[1]))

    assert_as_alone(fc.tensorflow.computation(function, *TYPES), [W], [X, LABELS])
    assert ways() == ["in a loop"]


def test_hidden_axes_of_a_shared_tensor_do_not_move_the_lanes(ways):
    def function(w, x, label):
        # The cast wraps 2**32 to 0 when the graph runs, but not when shapes are inferred.
        sizes = tf.stack([tf.constant(2**32, tf.int64), tf.cast(w[0, 0], tf.int64)])
        empty = raw.Fill(dims=tf.cast(sizes[:1], tf.int32), value=w[0, 0])[:1]
        scalar = tf.squeeze(empty[:, None] + empty)
        matrix = tf.stack([tf.stack([scalar] * 2)] * 2, -1)
        zero = tf.reduce_sum(matrix, [0, 1, -2, -1], keepdims=True)  # It really has four axes.
        return tf.reshape(tf.cumsum(x[:1] + zero), [3])

    leaf = loaded(fc.tensorflow.computation(function, *TYPES))
    np.testing.assert_array_equal(mapped(leaf, [W], [X, LABELS])[0], X[:, 0])
    assert ways() == ["in a loop"]


def test_a_leaf_that_prints_runs_by_itself():
    def function(x):
        tf.print(x)
        return x

    assert fc.tensorflow.computation(function, np.int32).body.for_records((True,), COUNT) is None
