"""The default policy is enough for the library's algorithms, aggregators and usual models."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from engine.helpers import saved
from keras import layers
from learning_support import traced_linear_model

import fedcontract as fc
from fedcontract import aggregators as agg
from fedcontract import learning
from fedcontract.audit import Policy, PolicyError, admit
from fedcontract.learning import algorithms, optimizers

SGD, ADAM = optimizers.build_sgdm(0.1, 0.9), optimizers.build_adam(lambda number: 1 / (1 + number))

LINEAR = traced_linear_model()
DP_SGD = {"clip": 1.0, "noise_multiplier": 1.0, "sampling_rate": 0.5}
DP_SGD |= {"steps_per_round": 2, "expected_batch_size": 2}


def two_layers():
    stack = [keras.Input((3,)), layers.Dense(2, name="body"), layers.Dense(1, name="head")]
    return learning.from_keras_model(keras.Sequential(stack), "mse")


ALGORITHMS = {
    "build_weighted_fed_avg": (LINEAR, keras.optimizers.RMSprop, ADAM),
    "build_unweighted_fed_avg": (LINEAR, SGD),
    "build_weighted_fed_prox": (LINEAR, 0.1, SGD),
    "build_unweighted_fed_prox": (LINEAR, 0.1, SGD),
    "build_fed_sgd": (LINEAR,),
    "build_scaffold": (LINEAR, optimizers.build_sgdm(0.1)),
    "build_personalized_fed_avg": (two_layers, SGD),
    "build_fed_nova": (LINEAR, SGD),
    "build_fed_dyn": (LINEAR, SGD),
    "build_ditto": (LINEAR, SGD),
    "build_weighted_mime_lite": (LINEAR, ADAM),
    "build_unweighted_mime_lite": (LINEAR, SGD),
    "build_dp_sgd_fed_avg": (LINEAR, SGD),
    "build_fed_eval": (LINEAR,),
    "build_fed_kmeans": (2, [3]),
}
KEYWORDS = {
    "build_dp_sgd_fed_avg": DP_SGD,
    "build_fed_dyn": {"alpha": 0.1, "num_clients": 3},
    "build_ditto": {"proximal_strength": 0.1},
    "build_scaffold": {"num_clients": 3},
    "build_personalized_fed_avg": {"local_layers": "head"},
}


@pytest.mark.parametrize("name", algorithms.__all__)
def test_the_default_policy_admits_every_algorithm(name):
    process = getattr(algorithms, name)(*ALGORITHMS[name], **KEYWORDS.get(name, {}))
    for computation in filter(None, (process.initialize, process.initialize_client, process.next)):
        assert admit(Policy(), saved(computation)).type_signature == computation.type_signature
    has_state = bool(fc.audit.report(process.next).client_state)
    assert has_state == (process.initialize_client is not None)


def round_of(factory):
    value = fc.to_type([(np.float32, [4, 2]), np.float32])
    is_weighted = isinstance(factory, agg.WeightedAggregationFactory)
    return saved(factory.create(value, *[fc.TensorType(np.float32)] * is_weighted).next)


@pytest.mark.parametrize(
    "factory",
    [
        agg.SumFactory(),
        agg.MeanFactory(),
        agg.UnweightedMeanFactory(),
        agg.EncodedSumFactory(),
        agg.SecureSumFactory(2.0),
        agg.DifferentiallyPrivateFactory.gaussian_fixed(1.0, 10, 1.0),
        learning.compression_aggregator(),
        learning.dp_aggregator(1.0, 100.0),
        learning.robust_aggregator(),
        learning.secure_aggregator(),
        agg.MeanFactory(agg.EncodedSumFactory(quantization_bits=16)),
        agg.clipping_factory(1.0, agg.EncodedSumFactory()),
        agg.zeroing_factory(1.0, agg.SecureSumFactory(2.0)),
    ],
)
def test_the_default_policy_admits_aggregators(factory):
    assert "@SERVER" in str(admit(Policy(), round_of(factory)).type_signature.result)


@pytest.mark.parametrize(
    "factory", [agg.MedianFactory(), agg.TrimmedMeanFactory(), agg.KrumFactory(1)]
)
def test_an_aggregator_that_holds_every_update_needs_only_allow_as_is(factory):
    with pytest.raises(PolicyError, match=r"allow_as_is, at .*federated_collect"):
        admit(Policy(), round_of(factory))
    admit(Policy(allow_as_is=True), round_of(factory))


@pytest.mark.parametrize("name", ["build_weighted_fed_avg", "build_fed_eval"])
def test_reports_for_each_client_need_only_allow_as_is(name):
    process = getattr(algorithms, name)(*ALGORITHMS[name], report_client_metrics=True)
    with pytest.raises(PolicyError, match="allow_as_is"):
        admit(Policy(), saved(process.next))
    admit(Policy(allow_as_is=True), saved(process.next))


def vision():
    return keras.Sequential(
        [
            keras.Input((8, 8, 3)),
            layers.RandomFlip(),
            layers.Conv2D(2, 3, padding="same", activation="gelu"),
            layers.BatchNormalization(),
            layers.MaxPooling2D(),
            layers.SeparableConv2D(2, 1, activation="silu"),
            layers.GroupNormalization(2),
            layers.Conv2DTranspose(2, 2),
            layers.UpSampling2D(),
            layers.AveragePooling2D(2),
            layers.Dropout(0.1),
            layers.Flatten(),
            layers.Dense(3, "softmax"),
        ]
    )


def text():
    tokens = keras.Input((4,), dtype="int32")
    x = layers.Embedding(9, 2)(tokens)
    x = layers.LSTM(2, return_sequences=True)(x)
    x = layers.LayerNormalization()(layers.MultiHeadAttention(1, 2)(x, x))
    return keras.Model(tokens, layers.Dense(3, "softmax")(layers.GlobalMaxPooling1D()(x)))


@pytest.mark.parametrize("network", [vision, text])
def test_the_default_policy_admits_ordinary_keras_models(network):
    def model_fn():
        model = network()
        spec = (
            tf.TensorSpec(model.input_shape, model.inputs[0].dtype),
            tf.TensorSpec([None], "int32"),
        )
        metrics = ["accuracy", keras.metrics.SparseTopKCategoricalAccuracy(2)]
        return learning.from_keras_model(
            model, "sparse_categorical_crossentropy", spec, metrics=metrics
        )

    process = algorithms.build_weighted_fed_avg(model_fn, SGD)
    assert fc.audit.report(process.next).ops == ()
    assert fc.audit.report(process.initialize).ops == ()
