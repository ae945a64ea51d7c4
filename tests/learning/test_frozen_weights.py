"""Every algorithm passes frozen weights through: they go down once, and never come up."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from jax_leaves.conftest import _compile_quickly  # noqa: F401
from learning_support import SPEC, federation

import fedcontract as fc
from fedcontract.learning import algorithms

BODY = np.random.default_rng(0).normal(size=(3, 500)).astype(np.float32) / 30
SGD = fc.learning.optimizers.build_sgdm(0.01)
BODY_TYPE = "float32[3,500]"


def keras_model():
    body = keras.layers.Dense(500, use_bias=False, trainable=False)
    head = [
        keras.layers.Dense(2),
        keras.layers.BatchNormalization(),
        keras.layers.Dense(1, name="head"),
    ]
    return fc.learning.from_keras_model(
        keras.Sequential([keras.Input((3,)), body, *head]), "mse", SPEC
    )


def jax_model():
    def loss(params, batch, state):
        error = batch["x"] @ state["body"] @ params["head"] - batch["y"]
        return error**2, {}, state | {"seen": state["seen"] + 1}

    state = {"body": BODY, "seen": np.float32(0)}
    return fc.learning.models.JaxModel(
        loss, {"head": np.zeros((500, 1), np.float32)}, SPEC, state=state
    )


class ByHand:
    input_spec = SPEC

    def __init__(self):
        self.non_trainable_variables = [tf.Variable(x, trainable=False) for x in (BODY, 0.0)]
        self.trainable_variables = [tf.Variable(tf.zeros((500, 1)))]

    def forward_pass(self, batch, training=True):
        body, seen = self.non_trainable_variables
        seen.assign_add(1.0)
        predictions = batch["x"] @ body @ self.trainable_variables[0]
        loss = tf.reduce_mean((predictions - batch["y"]) ** 2)
        return fc.learning.models.BatchOutput(loss, predictions, tf.shape(predictions)[0])


def check_sent_once(process):
    report = fc.audit.report(process.next)
    frozen = [value.type for stage in report.stages for value in stage.frozen]
    others = [value.type for stage in report.stages for value in (*stage.down, *stage.up)]
    assert frozen == [BODY_TYPE]
    assert not any(name.endswith("[3,500]") for name in others)
    return report


@pytest.fixture(scope="module")
def model():
    return fc.learning.blocks.local_model(keras_model)


@pytest.mark.parametrize(
    ("builder", "options"),
    [
        ("weighted_fed_prox", {"proximal_strength": 0.1, "client_optimizer_fn": SGD}),
        ("fed_sgd", {}),
        ("weighted_mime_lite", {"base_optimizer": SGD}),
        ("scaffold", {"client_optimizer_fn": SGD, "num_clients": 3}),
        ("fed_dyn", {"client_optimizer_fn": SGD, "alpha": 0.1, "num_clients": 3}),
        ("fed_nova", {"client_optimizer_fn": SGD}),
        ("personalized_fed_avg", {"client_optimizer_fn": SGD, "local_layers": "head"}),
        ("ditto", {"client_optimizer_fn": SGD, "proximal_strength": 0.1}),
    ],
)
def test_every_algorithm_sends_them_once(model, builder, options):
    check_sent_once(getattr(algorithms, f"build_{builder}")(model, **options))


@pytest.mark.parametrize(
    "factory",
    [
        fc.aggregators.MedianFactory(),
        fc.learning.robust_aggregator(weighted=False),
        fc.learning.secure_aggregator(weighted=False),
        fc.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(1.0, 3, clip=0.5),
    ],
)
def test_so_does_every_kind_of_guarded_round(model, factory):
    check_sent_once(algorithms.build_unweighted_fed_avg(model, SGD, model_aggregator=factory))


@pytest.mark.parametrize("model_fn", [keras_model, jax_model(), ByHand])
def test_in_every_framework_they_stay_while_statistics_move(model_fn):
    process, data = algorithms.build_weighted_fed_avg(model_fn, SGD), federation()
    assert "frozen values sent down once (6,000 B)" in str(check_sent_once(process))
    history = fc.simulation.train(process, data, rounds=2, progress=False)
    first, later = history.series("bytes_down").values()
    assert first - later == len(data) * BODY.nbytes
    before = process.get_model_weights(process.initialize()).non_trainable
    body, *statistics = map(np.array_equal, before, history.weights.non_trainable)
    assert body and not any(statistics)
    skipped = process.next(history.state, {"empty": []}).state
    fc.testing.assert_values_equal(skipped, history.state)


def test_personal_models_share_one_copy_of_them(model):
    process = algorithms.build_ditto(model, SGD, proximal_strength=0.1)
    history = fc.simulation.train(process, federation(), rounds=2, progress=False)
    bodies = [weights.non_trainable[0] for weights in history.client_states.values()]
    assert len(bodies) == 3 and all(x is history.weights.non_trainable[0] for x in bodies)
