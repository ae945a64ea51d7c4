"""What `fit` does beside a plain step, a round does too, or the model is refused by name."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from learning_support import assert_close, assert_identical

import fedcontract as fc
from fedcontract.learning import algorithms, optimizers
from fedcontract.learning.models import from_keras_model, functional_model_from_keras

RATE, BATCH, SPARSE = 0.1, 4, "sparse_categorical_crossentropy"
RANDOM = np.random.default_rng(0)
SERIES = RANDOM.normal(size=(12, 2, 3)).astype(np.float32)
X, TOKENS = SERIES[:, 0], RANDOM.integers(0, 3, (12, 4))
Y = 2 * X[:, :1]


def sgd():
    return keras.optimizers.SGD(RATE)


def dataset(*arrays):
    return tf.data.Dataset.from_tensor_slices(arrays).batch(BATCH)


def stack(*members, shape=(3,), loss="mse", optimizer=sgd, **options):
    """A compiled model, whose weights are the same each time."""
    model = keras.Sequential([keras.Input(shape, **options), *members])
    random = np.random.default_rng(1)
    for weight in model.trainable_weights:
        weight.assign(random.uniform(-0.5, 0.5, weight.shape))
    model.compile(optimizer(), loss, run_eagerly=True)  # Tracing takes longer than a few steps.
    return model


def trained(process, clients, rounds=1):
    state = process.initialize()
    own = [[process.initialize_client()] * len(clients)] if process.initialize_client else []
    for _ in range(rounds):
        state = process.next(state, clients, *own).state
    return process.get_model_weights(state).trainable


def fitted(model, data, epochs=1):
    model.fit(data, epochs=epochs, shuffle=False, verbose=0)
    return [weight.numpy() for weight in model.trainable_weights]


def evaluated(model_fn, clients):
    process = algorithms.build_fed_eval(model_fn)
    metrics = process.next(process.initialize(), clients).metrics
    return metrics["client_work"]["eval"]["current_round_metrics"]


def stateful(*members):
    return stack(*members, layers.Dense(1), shape=(2, 3), batch_size=BATCH)


def simple_stateful():
    return stateful(layers.SimpleRNN(2, stateful=True, unroll=True))


def test_stateful_layers_carry_their_state_within_a_client_and_no_further():
    options = {"stateful": True, "unroll": True}

    def build():
        both_ways = layers.Bidirectional(layers.SimpleRNN(2, return_sequences=True, **options))
        nested = keras.Sequential([layers.LSTM(2, **options)])
        return stateful(both_ways, nested)

    data = dataset(SERIES, Y)
    process = algorithms.build_weighted_fed_avg(build, sgd, client_epochs=2)
    assert_close(trained(process, [data, data]), fitted(build(), data, epochs=2))


def test_evaluation_carries_the_state_and_reports_none_of_it(executor):
    data = dataset(SERIES, Y)
    wanted = simple_stateful().evaluate(data, verbose=0)
    assert_close(evaluated(simple_stateful, [data, data])["loss"], wanted)
    plain = algorithms.build_fed_eval(lambda: stateful(layers.SimpleRNN(2, unroll=True)))
    assert algorithms.build_fed_eval(simple_stateful).state_type == plain.state_type


def test_a_short_batch_for_a_stateful_model_is_named_rather_than_broadcast():
    process = algorithms.build_weighted_fed_avg(simple_stateful, sgd)
    with pytest.raises(RuntimeError, match=r"stateful RNN needs 4 examples.*has:.*1"):
        trained(process, [fc.simulation.batches((SERIES[:5], Y[:5]), BATCH)])


def test_a_stateful_layer_inside_a_model_written_by_hand_carries_its_state():
    class Wrapping(fc.learning.models.VariableModel):
        input_spec = dataset(SERIES, Y).element_spec

        def __init__(self):
            self.model, self.local_variables = simple_stateful(), [tf.Variable(0)]
            self.trainable_variables = self.model.trainable_weights

        def forward_pass(self, batch_input, training=True):
            x, y = batch_input
            return fc.learning.models.BatchOutput(tf.reduce_mean((self.model(x) - y) ** 2))

    data = dataset(SERIES, Y)
    process = algorithms.build_weighted_fed_avg(Wrapping, sgd)
    assert_close(trained(process, [data]), fitted(simple_stateful(), data))


class Drifting(layers.Layer):
    def __init__(self, stray=None):
        super().__init__()
        count = self.add_weight(shape=(), initializer="zeros", trainable=False)
        self.hidden = lambda: count if stray is None else stray  # Keras tracks no closure.

    def call(self, x):
        self.hidden().assign_add(1.0)
        return x + self.hidden()

    def compute_output_shape(self, shape):
        return shape


def test_a_weight_that_changes_in_evaluation_changes_from_batch_to_batch():
    def build():
        return stack(Drifting(), layers.Dense(1))

    data = dataset(X, Y)
    assert_close(evaluated(build, [data, data])["loss"], build().evaluate(data, verbose=0))


@pytest.mark.parametrize("kind", [tf.Variable, keras.Variable])
def test_state_that_is_no_weight_is_refused(kind):
    def build():
        return stack(Drifting(kind(0.0, trainable=False)), layers.Dense(1))

    with pytest.raises(TypeError, match="does not list it as a weight"):
        algorithms.build_weighted_fed_avg(build, sgd)
    with pytest.raises(TypeError, match="changes when it is called"):
        functional_model_from_keras(build, "mse", dataset(X, Y).element_spec)


@contextlib.contextmanager
def mixed_float16():
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        yield
    finally:
        keras.mixed_precision.set_global_policy("float32")


def faint(dtype=None):
    """A model whose gradients are too small for float16."""
    model = stack(layers.Dense(2, dtype=dtype), layers.Dense(1, dtype=dtype))
    model.compile(keras.optimizers.SGD(1e7), "mse", loss_weights=1e-8)
    return model


def test_every_algorithm_scales_the_loss_of_a_float16_layer():
    def build():
        return faint("mixed_float16")

    data, fast = dataset(X[:BATCH], Y[:BATCH]), optimizers.build_sgdm(1e7)
    functional = functional_model_from_keras(build, "mse", data.element_spec)
    wanted = fitted(faint(), data)
    assert np.abs(wanted[0] - faint().get_weights()[0]).max() > 0.02
    for process in (
        algorithms.build_weighted_fed_prox(build, 0.0, fast),
        algorithms.build_scaffold(build, fast, num_clients=1),
        algorithms.build_fed_sgd(build, fast),
        algorithms.build_weighted_fed_avg(functional, fast),
    ):
        assert_close(trained(process, [data]), wanted, 2e-3)


@pytest.mark.parametrize(
    "optimizer",
    [sgd, lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(RATE, 0.5), 2**13, 1)],
    ids=["implied", "given"],
)
def test_the_first_round_skips_the_steps_that_fit_skips(optimizer):
    def build(optimizer=sgd):
        with mixed_float16():
            return stack(layers.Dense(1), optimizer=optimizer)

    data, plain = dataset(X, Y).repeat(3), build(optimizer)
    process = algorithms.build_weighted_fed_avg(build, optimizer)
    assert_close(trained(process, [data]), fitted(plain, data), 1e-3)
    assert 0 < plain.optimizer.iterations.numpy() < 9


def test_a_client_whose_only_batch_overflows_learns_and_a_broken_one_is_named():
    def build():
        with mixed_float16():
            return stack(layers.Dense(1))

    data, process = (
        dataset(X[:BATCH], 100 * Y[:BATCH]),
        algorithms.build_weighted_fed_avg(build, sgd),
    )
    assert_close(trained(process, [data], rounds=2), fitted(stack(layers.Dense(1)), data), 5e-3)
    broken = {"nan": dataset(X, np.nan * Y), "huge": dataset(X, 1e17 * Y), "fine": dataset(X, Y)}
    metrics = process.next(process.initialize(), broken).metrics["client_work"]
    assert list(metrics["non_finite_clients"]) == [b"nan", b"huge"]


def two_heads(loss, loss_weights):
    x = keras.Input((3,))
    heads = [layers.Dense(1, name=name, kernel_initializer="zeros")(x) for name in "ba"]
    model = keras.Model(x, heads)
    model.compile(loss=loss, loss_weights=loss_weights, weighted_metrics=[["mae"], []])
    return model


@pytest.mark.parametrize("loss", ["mse", ["mse", "mse"], {"b": "mse", "a": "mse"}], ids=str)
@pytest.mark.parametrize(
    "compiled", [(["mae", "mae"], [2.0, 5.0]), ({"b": "mae", "a": "mae"}, {"b": 2.0, "a": 5.0})]
)
def test_a_new_loss_and_new_metrics_keep_what_else_was_compiled(compiled, loss):
    wrapper = from_keras_model(two_heads(*compiled), loss, metrics=[[], ["mse"]])
    batch = tf.constant(X), [tf.fill([12, 1], 1.0), tf.fill([12, 1], 10.0)]
    assert_close(wrapper.forward_pass(batch).loss, 2 * 1 + 5 * 100)
    assert {"b_mae", "a_mse"} <= set(wrapper.report_local_outputs())


def masked():
    members = layers.Embedding(3, 2, mask_zero=True), layers.Dense(3, "softmax")
    return stack(*members, shape=(4,), dtype="int32", loss=SPARSE)


def saturated():
    return stack(layers.Dense(3, "softmax"), loss=SPARSE)


@pytest.mark.parametrize(
    ("build", "arrays"), [(masked, (TOKENS, TOKENS)), (saturated, (100 * X, TOKENS[:, 0]))]
)
def test_a_functional_model_keeps_masks_and_logits(build, arrays):
    data, accuracy = dataset(*arrays), keras.metrics.SparseCategoricalAccuracy
    model = functional_model_from_keras(build, SPARSE, data.element_spec, {"accuracy": accuracy})
    plain = build()
    plain.compile(sgd(), SPARSE, metrics=[accuracy()], run_eagerly=True)
    metrics = evaluated(model, [data])
    assert_close([metrics["loss"], metrics["accuracy"]], plain.evaluate(data, verbose=0))
    process = algorithms.build_weighted_fed_avg(model, sgd)
    assert_close(trained(process, [data]), fitted(plain, data))


class OwnLoss(keras.Sequential):
    def compute_loss(self, x, y, y_pred, sample_weight=None):
        return keras.ops.mean(y_pred)


def test_a_functional_model_refuses_what_it_has_no_place_for():
    with pytest.raises(TypeError, match="stateful RNN"):
        functional_model_from_keras(simple_stateful, "mse", dataset(SERIES, Y).element_spec)
    with pytest.raises(TypeError, match="compute_loss"):
        functional_model_from_keras(OwnLoss([layers.Dense(1)]), "mse", dataset(X, Y).element_spec)


class Unused(layers.Layer):
    def build(self, shape):
        self.spare = self.add_weight(shape=(2,), constraint=keras.constraints.MaxNorm(0.01))

    def call(self, x):
        return x


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_a_weight_with_no_gradient_is_neither_decayed_nor_constrained():
    def adamw():
        return keras.optimizers.AdamW(RATE, weight_decay=0.5)

    def build():
        return stack(Unused(), layers.Dense(1), optimizer=adamw)

    data = dataset(X, Y)
    got = trained(algorithms.build_weighted_fed_avg(build, adamw), [data])
    assert_identical(got[0], build().get_weights()[0])
    assert_close(got, fitted(build(), data))
    on_the_server = trained(algorithms.build_weighted_fed_avg(build, sgd, adamw), [data])
    assert_identical(on_the_server[0], got[0])


def test_float8_is_evaluated_but_not_trained():
    def build():
        model = stack(layers.Dense(1))
        model.layers[0].quantize("float8")
        return model

    data = dataset(X, Y)
    assert_close(evaluated(build, [data])["loss"], build().evaluate(data, verbose=0))
    for attempt in (
        lambda: algorithms.build_weighted_fed_avg(build, sgd),
        lambda: algorithms.build_fed_sgd(build),
        lambda: functional_model_from_keras(build, "mse", data.element_spec),
        lambda: from_keras_model(build()).forward_pass((X, Y)),
    ):
        with pytest.raises(TypeError, match=r"inputs_scale has overwrite_with_gradient.*float8"):
            attempt()


def test_an_overridden_test_step_refuses_only_evaluation():
    class OwnTest(keras.Sequential):
        def test_step(self, data):
            return {"loss": 0.0}

    def model_fn():
        return from_keras_model(OwnTest([keras.Input((3,)), layers.Dense(1)]), "mse")

    algorithms.build_weighted_fed_avg(model_fn, sgd)
    with pytest.raises(TypeError, match="OwnTest overrides test_step"):
        algorithms.build_fed_eval(model_fn)


WARM_UP = keras.optimizers.schedules.CosineDecay(0.0, 10, warmup_target=0.2, warmup_steps=4)
STAIRS = keras.optimizers.schedules.PiecewiseConstantDecay([6], [1e-6, 0.1])


def own_stairs():
    return optimizers.schedule_learning_rate(
        optimizers.build_sgdm(), lambda step: 1e-6 if step <= 6 else 0.1
    )


@pytest.mark.parametrize(
    ("schedule", "optimizer", "size", "epochs"),
    [(WARM_UP, keras.optimizers.SGD(WARM_UP), BATCH, 1), (STAIRS, own_stairs(), 2 * BATCH, 2)],
    ids=["keras", "own"],
)
def test_a_warm_up_goes_on_through_the_rounds_as_through_epochs(schedule, optimizer, size, epochs):
    def build():
        return stack(layers.Dense(1), optimizer=lambda: keras.optimizers.SGD(schedule))

    data = dataset(X[:size], Y[:size])
    process = algorithms.build_weighted_fed_avg(build, optimizer, client_epochs=epochs)
    assert_close(trained(process, [data], rounds=3), fitted(build(), data, 3 * epochs))


def test_a_schedule_that_fits_in_a_round_starts_afresh():
    def optimizer():
        schedule = keras.optimizers.schedules.CosineDecay(0.0, 1, warmup_target=0.1, warmup_steps=1)
        return keras.optimizers.SGD(schedule)

    def build():
        return stack(layers.Dense(1), optimizer=optimizer)

    data, model = dataset(X, Y), build()
    for _ in range(2):
        model.compile(optimizer(), "mse", run_eagerly=True)
        model.fit(data, shuffle=False, verbose=0)
    process = algorithms.build_weighted_fed_avg(build, optimizer)
    assert_close(trained(process, [data], rounds=2), model.get_weights())


def test_an_embedding_with_repeated_tokens_takes_the_step_of_its_summed_gradient():
    def build(first):
        members = first, layers.Flatten(), layers.Dense(1)
        shape = (4,) if isinstance(first, layers.Embedding) else (4, 3)
        return stack(*members, shape=shape, optimizer=lambda: keras.optimizers.Adam(RATE))

    process = algorithms.build_weighted_fed_avg(
        lambda: build(layers.Embedding(3, 2)), keras.optimizers.Adam(RATE)
    )
    one_hot = dataset(np.eye(3, dtype=np.float32)[TOKENS], Y)
    wanted = fitted(build(layers.Dense(2, use_bias=False)), one_hot)
    assert_close(trained(process, [dataset(TOKENS, Y)]), wanted)


@pytest.mark.parametrize(
    "name",
    ["_compile_loss", "_compile_metrics", "_call_has_training_arg", "_functional"],
)
def test_a_private_name_that_keras_drops_fails_loudly(name):
    def model_fn():
        model = stack(layers.Dense(1))
        object.__delattr__(model, name)
        return from_keras_model(model, "mae", metrics=["mse"])

    with pytest.raises(AttributeError, match=name):
        algorithms.build_fed_eval(model_fn)


def test_a_renamed_seed_fails_loudly(monkeypatch):
    def rename(self, *args, make=keras.random.SeedGenerator.__init__, **options):
        make(self, *args, **options)
        self.state._name = "key"

    def build():
        return stack(layers.Dropout(0.5), layers.Dense(1))

    global_state = keras.src.backend.common.global_state.GLOBAL_STATE_TRACKER
    monkeypatch.setattr(global_state, "global_seed_generator", None, raising=False)
    monkeypatch.setattr(keras.random.SeedGenerator, "__init__", rename)
    with pytest.raises(TypeError, match="does not list it as a weight"):
        algorithms.build_weighted_fed_avg(build, sgd)
    with pytest.raises(RuntimeError, match="calls a seed 'key'"):
        fc.tf_computation(lambda: from_keras_model(build()).forward_pass((X, Y)).loss)


@pytest.mark.parametrize(
    ("exclude", "error"),
    [
        (lambda self, *_: setattr(self, "_spared", True), ValueError),
        (lambda *_: None, RuntimeError),
    ],
    ids=["renamed", "kept elsewhere"],
)
def test_exclusions_from_decay_are_not_overlooked_wherever_keras_keeps_them(
    exclude, error, monkeypatch
):
    monkeypatch.setattr(keras.optimizers.Optimizer, "exclude_from_weight_decay", exclude)
    optimizer = keras.optimizers.AdamW()
    optimizer.exclude_from_weight_decay(None, ["bias"])
    with pytest.raises(error, match="exclude_from_weight_decay"):
        optimizers.base.to_optimizer(optimizer)
