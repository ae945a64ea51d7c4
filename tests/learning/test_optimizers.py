"""Optimizers equal their formulas, or Keras: alone, on clients and on the server."""

import collections
import logging
import math
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from learning_support import (
    BIAS,
    KERNEL,
    assert_close,
    assert_identical,
    federation,
    gradient,
    local_sgd,
    run,
    size_of,
    traced_linear_model,
    weighted_mean,
)

import fedcontract as fc
from fedcontract.learning import algorithms, optimizers
from fedcontract.learning.optimizers import base

WEIGHTS = [KERNEL, BIAS]
TYPES = fc.to_type([fc.TensorType(np.float32, x.shape) for x in WEIGHTS])
SPECS = [tf.TensorSpec(x.shape) for x in WEIGHTS]
RANDOM = np.random.default_rng(0)
# The sizes fall and rise, so that clipping and running maxima act in some steps only.
GRADIENTS = [
    [(size * RANDOM.normal(size=x.shape)).astype(np.float32) for x in WEIGHTS]
    for size in (2, 0.05, 0.1, 1, 0.3)
]


class Paper:
    """The optimizers in NumPy, at the rate 0.1 and with their default settings."""

    def __init__(self, name):
        self.name, self.t = name, 0
        self.m, self.v = [0, 0], [{"adagrad": 0.1, "yogi": 1e-6}.get(name, 0)] * 2

    def __call__(self, weights, gradients):
        self.t += 1
        return [w - 0.1 * self.direction(i, w, gradients[i]) for i, w in enumerate(weights)]

    def direction(self, i, w, g):
        m, v = self.m, self.v
        if self.name == "sgdm":
            m[i] = 0.9 * m[i] + g
            return m[i]
        if self.name == "adagrad":
            v[i] = v[i] + g**2
            return g / np.sqrt(v[i] + 1e-7)
        if self.name == "rmsprop":
            v[i] = 0.9 * v[i] + 0.1 * g**2
            return g / (np.sqrt(v[i]) + 1e-7)
        m[i] = 0.9 * m[i] + 0.1 * g
        corrected = m[i] * np.sqrt(1 - 0.999**self.t) / (1 - 0.9**self.t)
        if self.name == "yogi":
            v[i] = v[i] - 0.001 * np.sign(v[i] - g**2) * g**2
            return corrected / (np.sqrt(v[i]) + 1e-3)
        v[i] = 0.999 * v[i] + 0.001 * g**2
        return corrected / (np.sqrt(v[i]) + 1e-7) + (0.004 * w if self.name == "adamw" else 0)


class WithKeras:
    def __init__(self, optimizer):
        self.optimizer, self.variables = optimizer, [keras.Variable(x) for x in WEIGHTS]

    def __call__(self, weights, gradients):
        for variable, weight in zip(self.variables, weights, strict=True):
            variable.assign(weight)
        self.optimizer.apply([tf.constant(g, tf.float32) for g in gradients], self.variables)
        return [variable.numpy() for variable in self.variables]


class TanhDescent(optimizers.Optimizer[dict, list, dict]):
    def initialize(self, specs):
        total = tf.nest.map_structure(lambda spec: tf.zeros(spec.shape, spec.dtype), specs)
        return collections.OrderedDict(learning_rate=0.1, total=total)

    def next(self, state, weights, gradients):
        rate, total = (
            state["learning_rate"],
            tf.nest.map_structure(tf.add, state["total"], gradients),
        )
        weights = tf.nest.map_structure(lambda w, t: w - rate * tf.tanh(t), weights, total)
        return collections.OrderedDict(learning_rate=rate, total=total), weights


def tanh_descent(rate=lambda step: 0.1):
    seen = []

    def step(weights, gradients):
        seen.append(gradients)
        totals = map(sum, zip(*seen, strict=True))
        return [w - rate(len(seen) - 1) * np.tanh(t) for w, t in zip(weights, totals, strict=True)]

    return step


def built(name):
    return getattr(optimizers, f"build_{name}")(
        0.1, **({"momentum": 0.9} if name == "sgdm" else {})
    )


def five_steps(step):
    weights = WEIGHTS
    for gradients in GRADIENTS:
        weights = step(weights, gradients)
    return weights


def stepped(optimizer, specs, weights, all_gradients):
    state = optimizer.initialize(specs)
    for gradients in all_gradients:
        state, weights = optimizer.next(state, weights, gradients)
    return weights


def on_the_server(optimizer):
    """The weights after each of five rounds, in which the updates are GRADIENTS."""
    weights = fc.learning.ModelWeights(WEIGHTS, [])
    weights_type = fc.StructType([("trainable", TYPES), ("non_trainable", [])], type(weights))
    finalizer = fc.learning.templates.build_apply_optimizer_finalizer(optimizer, weights_type)
    state, history = finalizer.initialize(), []
    for gradients in GRADIENTS:
        output = finalizer.next(state, weights, gradients)
        state, weights = output.state, output.result
        history.append(weights.trainable)
    return history


def fed_avg_in_numpy(new_client_step, server_step):
    data, weights = federation().values(), WEIGHTS
    for round_number in range(5):
        deltas = []
        for batches in data:
            local, step = weights, new_client_step(round_number)
            for batch in batches:
                local = step(local, gradient(local, batch))
            deltas.append([w - x for w, x in zip(weights, local, strict=True)])
        weights = server_step(weights, weighted_mean(deltas, list(map(size_of, data))))
    return weights


def fed_avg(client, server):
    process = algorithms.build_weighted_fed_avg(traced_linear_model(), client, server)
    return process.get_model_weights(run(process, federation(), 5)[0]).trainable


NAMES = ["sgdm", "adagrad", "rmsprop", "adam", "adamw", "yogi"]


@pytest.mark.parametrize("name", NAMES)
def test_five_steps_equal_the_formula_wherever_they_run(name):
    optimizer, wanted = built(name), five_steps(Paper(name))
    tensors = tf.nest.map_structure(tf.constant, GRADIENTS)
    in_a_leaf = fc.tf_computation(lambda w, g: stepped(optimizer, SPECS, w, g))
    for got in (
        stepped(optimizer, TYPES, WEIGHTS, GRADIENTS),
        stepped(optimizer, SPECS, [tf.Variable(x) for x in WEIGHTS], tensors),
        in_a_leaf(WEIGHTS, GRADIENTS),
    ):
        assert_close(got, wanted)
        assert all(np.asarray(x).dtype == np.float32 for x in got)


@pytest.mark.parametrize(
    ("client", "server"),
    [("adam", "sgdm"), ("sgdm", "adam"), ("adagrad", "yogi"), ("yogi", "adagrad")],
)
def test_fed_avg_equals_numpy_and_clients_start_afresh(client, server):
    wanted = fed_avg_in_numpy(lambda _: Paper(client), Paper(server))
    assert_close(fed_avg(built(client), built(server)), wanted, 1e-4)


def test_nested_weights_keep_their_dtypes_and_bind_by_name():
    weights = {"wide": np.ones(2), "more": (np.ones(2, np.float16), np.float32(1))}
    gradients = {"more": (np.ones(2, np.float16), None), "wide": np.array([1.0, -1.0])}
    got = stepped(optimizers.build_adamw(0.5, 0.5, 0.5, 0, 0.5), weights, weights, [gradients])
    assert_close(got, {"wide": np.array([0.25, 1.25]), "more": (np.full(2, 0.25), 1)}, 1e-3)
    assert [x.dtype for x in fc.structure.flatten(got)] == [np.float64, np.float16, np.float32]


def test_sparse_gradients_are_summed_by_row():
    def step(weight):
        slices = tf.IndexedSlices(tf.constant([[1.0], [2.0], [4.0]]), tf.constant([2, 0, 2]))
        return stepped(optimizers.build_sgdm(1.0, 0.5), SPECS[0], weight, [slices])

    for function in (step, fc.tf_computation(step)):
        assert_close(function(KERNEL), KERNEL - [[2], [0], [5]])


@pytest.mark.parametrize("gradients", [[KERNEL], [KERNEL, KERNEL], [BIAS, BIAS], KERNEL])
def test_gradients_that_do_not_fit_are_refused(gradients):
    with pytest.raises(ValueError, match="weights and the gradients do not match"):
        stepped(built("adam"), SPECS, WEIGHTS, [gradients])


def test_integer_weights_are_refused():
    with pytest.raises(TypeError, match="floating-point weights, but one is int32"):
        stepped(optimizers.build_sgdm(), (), np.int32(3), [np.int32(1)])


def test_hyperparameters_are_read_and_set_in_the_state():
    optimizer = optimizers.build_sgdm(0.1, 0.9)
    state = optimizer.initialize(SPECS)
    changed = optimizer.set_hparams(state, {"learning_rate": 2})
    assert optimizer.get_hparams(state) == {"learning_rate": 0.1, "momentum": 0.9}
    assert optimizer.get_hparams(changed) == {"learning_rate": 2.0, "momentum": 0.9}
    assert_close(optimizer.next(changed, WEIGHTS, WEIGHTS)[1], [-KERNEL, -BIAS])
    with pytest.raises(KeyError, match="'accumulator' is not among"):
        optimizer.set_hparams(state, {"accumulator": 0.0})
    scheduled = optimizers.build_sgdm(lambda _: 0.1, 0.9)
    with pytest.raises(KeyError, match="'learning_rate' is not among"):
        scheduled.set_hparams(scheduled.initialize(SPECS), {"learning_rate": 1.0})


def test_a_rate_may_be_an_argument_of_a_computation():
    def step(rate):
        return stepped(optimizers.build_sgdm(rate), SPECS, WEIGHTS, [WEIGHTS])

    for decorator in (fc.tf_computation, fc.federated_computation):
        assert_close(decorator(step, np.float32)(2.0), [-KERNEL, -BIAS])


@pytest.mark.parametrize(
    ("name", "setting", "value", "error"),
    [
        ("sgdm", "learning_rate", -0.1, ValueError),
        ("sgdm", "learning_rate", math.nan, ValueError),
        ("sgdm", "learning_rate", "0.1", TypeError),
        ("sgdm", "momentum", 1.5, ValueError),
        ("adam", "beta_1", 1.0, ValueError),
        ("adam", "epsilon", None, TypeError),
        ("adamw", "weight_decay", -1, ValueError),
        ("rmsprop", "decay", 2, ValueError),
        ("yogi", "initial_preconditioner_value", -1, ValueError),
    ],
)
def test_a_bad_setting_is_named(name, setting, value, error):
    with pytest.raises(error, match=setting):
        getattr(optimizers, f"build_{name}")(**{"learning_rate": 0.1, setting: value})


def test_a_subclass_in_tensorflow_serves_clients_and_server():
    def rate(step):
        return 0.5 / (1 + step)

    got = fed_avg(TanhDescent(), optimizers.schedule_learning_rate(TanhDescent(), rate))
    assert_close(got, fed_avg_in_numpy(lambda _: tanh_descent(), tanh_descent(rate)))


def warm_up(round_number):
    if round_number < 2:
        return 0.01
    return 0.1 / round_number


SCHEDULES = {
    "arithmetic": lambda r: 0.1 * 2 ** -(r // 2),
    "constant": lambda r: 1,
    "if": warm_up,
    "bounds": lambda r: max(0.15, min(1, (r + 1) / 4) * 0.4),
    "in": lambda r: 0 if r in (1, 2) else 0.1 if r % 2 else 0.2,
    "arrays": lambda r: 0.1 * fc.arrays.exp(-0.5 * r),
    "if and tensorflow": lambda r: 0.1 if r < 2 else tf.exp(-0.5 * r),
    "tensorflow": lambda r: 0.1 / tf.sqrt(tf.cast(r + 1, tf.float32)),
    "table": lambda r: tf.gather([0.5, 0.1, 0.4, 0.2, 0.3], r),
    "keras": keras.optimizers.schedules.PiecewiseConstantDecay([1, 3], [0.3, 0.2, 0.1]),
}


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_each_rounds_step_matches_the_schedule(schedule):
    optimizer, weights = optimizers.build_sgdm(schedule), WEIGHTS
    for r, got in enumerate(on_the_server(optimizer)):
        weights = [w - float(schedule(r)) * g for w, g in zip(weights, GRADIENTS[r], strict=True)]
        assert_close(got, weights)
    assert_close(stepped(optimizer, SPECS, WEIGHTS, GRADIENTS), weights)


@pytest.mark.parametrize("name", ["if", "keras"])
def test_clients_follow_a_schedule_over_rounds_with_one_graph(name, caplog):
    schedule, data, weights = SCHEDULES[name], federation([7]), WEIGHTS
    process = algorithms.build_weighted_fed_avg(
        traced_linear_model(), optimizers.build_sgdm(schedule)
    )
    state = process.initialize()
    with caplog.at_level(logging.DEBUG, "fedcontract"):
        for round_number in range(5):
            state = process.next(state, data).state
            weights = local_sgd(weights, data["client0"], float(schedule(round_number)))
            assert_close(process.get_model_weights(state).trainable, weights)
    fusing = [line for line in caplog.messages if line.startswith("fuse:")]
    assert len(fusing) == 1 and "built" in fusing[0]


@pytest.mark.parametrize("schedule", [lambda r: math.cos(r), lambda: 0.1, lambda r: tf.ones(2)])
def test_a_schedule_that_cannot_be_traced_is_explained(schedule):
    with pytest.raises(TypeError, match="schedule cannot be traced"):
        on_the_server(optimizers.build_sgdm(schedule))


def test_a_round_looked_up_in_a_dict_is_refused_rather_than_never_found():
    with pytest.raises(TypeError, match="cannot look the round up"):
        on_the_server(optimizers.build_sgdm(lambda r: {1: 0.5}.get(r // 2, 0.1)))


def test_only_plain_sgd_has_a_rate_for_a_round():
    assert base.learning_rate(base.to_optimizer(keras.optimizers.SGD(0.5)), 3) == 0.5
    scheduled = optimizers.build_sgdm(warm_up)
    rate = fc.federated_computation(lambda r: base.learning_rate(scheduled, r), np.int32)
    assert_close([rate(0), rate(4)], [0.01, 0.025])
    for other in (
        built("sgdm"),
        TanhDescent(),
        optimizers.build_adam(warm_up),
        keras.optimizers.SGD(clipnorm=1.0),
        keras.optimizers.SGD(weight_decay=0.1),
        keras.optimizers.SGD(SCHEDULES["keras"]),
    ):
        with pytest.raises(TypeError, match="needs plain SGD"):
            base.learning_rate(base.to_optimizer(other), 0)


def test_optimizers_and_plain_python_schedules_import_no_framework():
    program = """
import sys, numpy as np, fedcontract as fc
from fedcontract.learning.optimizers import base, build_adam
adam = base.to_optimizer(build_adam(lambda r: 1 / (1 + r) if r > 1 else 0))
step = lambda w, r: base.step(adam, base.first_state(adam, w), w, w, r)[1]
assert abs(fc.federated_computation(step, np.float32, np.int32)(1.0, 3) - 0.75) < 1e-4
assert not {"tensorflow", "keras"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


class Halving(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.2 * 0.5 ** tf.cast(step, tf.float32)


MOMENTS = {"beta_1": 0.7, "beta_2": 0.6, "epsilon": 0.01}
KERAS_SETTINGS = {
    "SGD": [{"momentum": 0.8}, {"momentum": 0.8, "nesterov": True}, {"nesterov": True}],
    "Adam": [MOMENTS, MOMENTS | {"amsgrad": True}],
    "AdamW": [MOMENTS | {"amsgrad": True, "weight_decay": 0.3}],
    "Adagrad": [{"initial_accumulator_value": 0.5, "epsilon": 0.1}],
    "RMSprop": [
        {"momentum": 0.5},
        {"centered": True},
        {"rho": 0.7, "momentum": 0.5, "centered": True, "epsilon": 0.1},
    ],
    "Adamax": [MOMENTS],
    "Nadam": [MOMENTS],
    "Adadelta": [{"rho": 0.5, "epsilon": 0.1}],
    "Lion": [{"beta_1": 0.3, "beta_2": 0.6}],
}
COMMON_SETTINGS = [
    {},
    {"clipnorm": 0.5, "weight_decay": 0.2, "learning_rate": Halving()},
    {"global_clipnorm": 0.5},
    {"clipvalue": 0.2},
]


@pytest.mark.parametrize("name", KERAS_SETTINGS)
def test_a_keras_optimizer_equals_keras(name):
    for settings in COMMON_SETTINGS + KERAS_SETTINGS[name]:
        given = getattr(keras.optimizers, name)(**{"learning_rate": 0.1} | settings)
        got = on_the_server(given)[-1]
        assert not given.built
        assert_close(got, five_steps(WithKeras(given)))


def test_keras_schedules_count_a_clients_steps_afresh_and_the_servers_throughout():
    def client():
        return keras.optimizers.SGD(Halving(), momentum=0.5, nesterov=True, global_clipnorm=1.0)

    server = keras.optimizers.Adam(Halving())
    got = fed_avg(client, server)
    assert_close(got, fed_avg_in_numpy(lambda _: WithKeras(client()), WithKeras(server)), 1e-4)


@pytest.mark.parametrize("setting", ["clipnorm", "global_clipnorm"])
def test_clipping_leaves_a_zero_gradient_alone(setting):
    optimizer = base.to_optimizer(keras.optimizers.SGD(**{setting: 1.0}))
    for gradients in ([0 * KERNEL, None], [None, None]):
        assert_identical(stepped(optimizer, SPECS, WEIGHTS, [gradients]), WEIGHTS)


def test_what_is_not_translated_from_keras_is_refused_by_name():
    class Adam(keras.optimizers.Adam):
        pass

    excluding = keras.optimizers.AdamW()
    excluding.exclude_from_weight_decay(var_names=["bias"])
    for given, error, name in [
        (keras.optimizers.Ftrl(), TypeError, "Ftrl"),
        (Adam, TypeError, "test_optimizers.Adam"),
        ("adam", TypeError, "Expected an optimizer but got str"),
        (excluding, ValueError, "exclude_from_weight_decay"),
        (keras.optimizers.SGD(lambda: 0.1), ValueError, "function as learning_rate"),
        (keras.optimizers.SGD(use_ema=True), ValueError, "use_ema"),
        (keras.optimizers.Lion(loss_scale_factor=2.0), ValueError, "loss_scale_factor"),
        (keras.optimizers.Adam(gradient_accumulation_steps=2), ValueError, "accumulation_steps"),
    ]:
        with pytest.raises(error, match=name):
            on_the_server(given)
