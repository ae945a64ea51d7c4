"""A generator with its state in a variable draws anew for each client, batch and call."""

import random

import keras
import numpy as np
import pytest
import tensorflow as tf

import fedcontract as fc

Generator, SeedGenerator = tf.random.Generator, keras.random.SeedGenerator


def of(generator):
    return lambda: generator.normal([8])


def of_keras(seeds):
    return lambda: keras.random.normal([8], seed=seeds)


def in_a_loop(draw):
    return lambda: tf.while_loop(
        lambda n, _: n < 2, lambda n, _: (n + 1, draw()), (0, tf.zeros(8))
    )[1]


def in_a_map(draw):
    return lambda: tf.data.Dataset.range(1).map(lambda _: draw()).get_single_element()


def called(layer):
    return lambda: layer(tf.zeros(8), training=True)


# Each makes what the function closes over, and returns the function.
DRAWS = {
    "keras, no seed": lambda: of_keras(None),
    "keras, no seed, in a function": lambda: tf.function(of_keras(None)),
    "keras, captured": lambda: of_keras(SeedGenerator(1)),
    "keras, made inside": lambda: lambda: of_keras(SeedGenerator())(),
    "a captured layer": lambda: called(keras.layers.GaussianNoise(1.0, seed=1)),
    "a layer made inside": lambda: lambda: called(keras.layers.GaussianNoise(1.0, seed=1))(),
    "captured": lambda: of(Generator.from_seed(1)),
    "threefry": lambda: tf.function(of(Generator.from_seed(1, "threefry")), jit_compile=True),
    "over a variable": lambda: of(Generator(state=tf.Variable(np.ones(3, int)), alg="philox")),
    "in a loop": lambda: in_a_loop(of(Generator.from_seed(1))),
    "in a map": lambda: in_a_map(of(Generator.from_seed(1))),
    "global": lambda: lambda: tf.random.get_global_generator().normal([8]),
    "made inside": lambda: lambda: Generator.from_non_deterministic_state().normal([8]),
    "a nested computation": lambda: fc.tf_computation(of(Generator.from_seed(1))),
}


@pytest.fixture(autouse=True)
def no_global_generators_yet():
    keras.utils.clear_session(free_memory=False)
    tf.random.set_global_generator(None)


def on(executor):
    context = fc.framework.ExecutionContext(executor, default_num_clients=3, seed=7)
    return fc.framework.use_context(context)


def two_calls(leaf, executor):
    on_clients = fc.federated_computation(lambda: fc.federated_eval(leaf, fc.CLIENTS))
    with on(executor):
        return np.reshape([on_clients(), on_clients()], (-1, 8))


def assert_distinct(rows):
    assert len(np.unique(rows, axis=0)) == len(rows)


@pytest.mark.parametrize("name", DRAWS)
def test_draws_differ_by_client_and_call_and_follow_the_seed(name):
    draw = DRAWS[name]()
    leaf = fc.tf_computation(lambda: tf.stack([draw(), draw()]))
    expected = two_calls(leaf, fc.framework.ReferenceExecutor())
    assert_distinct(expected)
    np.testing.assert_array_equal(two_calls(leaf, fc.framework.LocalExecutor()), expected)
    assert_distinct(two_calls(leaf, fc.framework.ReferenceExecutor(eager=True)))


def test_global_generators_that_a_trace_made_can_be_used_after_it():
    def draws():
        return [tf.Variable(1.0) * of_keras(None)(), of(tf.random.get_global_generator())()]

    assert_distinct([*fc.tf_computation(draws)(), *draws(), *draws()])


def test_a_seed_that_the_function_gives_is_kept():
    outside = Generator.from_seed(1)

    def draws():
        outside.reset_from_seed(3)
        return [of(outside)(), of(Generator.from_seed(4))(), of_keras(SeedGenerator(5))()]

    rows = two_calls(fc.tf_computation(draws), fc.framework.ReferenceExecutor())
    np.testing.assert_allclose(rows, np.tile(draws(), (6, 1)), rtol=1e-6)


def test_other_captured_integers_and_the_generator_itself_are_left_alone():
    counts, generator = tf.Variable(np.array([1, 2, 3])), Generator.from_seed(1)
    leaf = fc.tf_computation(lambda: (counts + 0, generator.normal([])))
    assert leaf()[0].tolist() == [1, 2, 3]
    assert generator.normal([]) == Generator.from_seed(1).normal([])


def test_a_file_does_not_depend_on_the_state_of_a_generator():
    one, other = (fc.tf_computation(of(Generator.from_seed(seed))) for seed in (1, 2))
    assert fc.framework.serialize_computation(one) == fc.framework.serialize_computation(other)


SPEC = tf.TensorSpec([None, 8]), tf.TensorSpec([None])


def by_hand(make_draw):
    class Noisy(fc.learning.models.VariableModel):
        input_spec = SPEC

        def __init__(self):
            self.trainable_variables, self.draw = [tf.Variable(tf.zeros(8))], make_draw()

        def forward_pass(self, batch, training=True):
            loss = tf.reduce_sum(self.draw() * self.trainable_variables[0])
            return fc.learning.models.BatchOutput(loss)

    return Noisy


def functional(draw):
    return fc.learning.models.FunctionalModel(
        initial_weights=([np.zeros(8, np.float32)], []),
        predict_on_batch_fn=lambda weights, x, training: weights[0][0] * draw(),
        loss_fn=lambda output, label, sample_weight: tf.reduce_sum(output),
        input_spec=SPEC,
    )


def in_a_layer(draw):
    class Noisy(keras.Layer):
        def build(self, shape):
            self.scale = self.add_weight(shape=[8], initializer="zeros")

        def call(self, x):
            return x + self.scale * draw()

    def model_fn():
        model = keras.Sequential([keras.Input((8,)), Noisy()])
        return fc.learning.models.from_keras_model(model, lambda y, x: keras.ops.sum(x), SPEC)

    return model_fn


MODELS = {
    "by hand, keras.random": lambda: by_hand(lambda: of_keras(None)),
    "by hand, its own generator": lambda: by_hand(lambda: of(Generator.from_seed(1))),
    "functional": lambda: functional(of_keras(None)),
    "a layer": lambda: in_a_layer(of(Generator.from_seed(1))),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_draws_anew_for_each_client_batch_and_round(name):
    process = fc.learning.algorithms.build_weighted_fed_avg(
        MODELS[name](), fc.learning.optimizers.build_sgdm(1.0), report_client_updates=True
    )
    batch = np.zeros((1, 8), np.float32), np.zeros(1, np.float32)

    def updates(batches):
        state, found = process.initialize(), []
        for _ in range(2):
            output = process.next(state, dict.fromkeys("abc", (batch,) * batches))
            state = output.state
            found += [report["update"][0] for report in output.client_reports.values()]
        return np.array(found)

    runs = []
    for batches in (1, 1, 2):
        with on(fc.framework.LocalExecutor()):
            runs.append(updates(batches))
    first, again, both = runs
    np.testing.assert_array_equal(again, first)
    assert_distinct(np.round([*first, *(both - first)], 2))


def from_numpy():
    return np.random.normal(size=8).astype(np.float32)


@pytest.mark.parametrize(
    "define",
    [
        lambda: fc.tf_computation(lambda x: x + from_numpy(), np.float32),
        lambda: fc.jax.computation(lambda x: x + from_numpy())(1.0),
        lambda: fc.learning.algorithms.build_fed_sgd(functional(from_numpy)),
        lambda: fc.learning.algorithms.build_fed_sgd(by_hand(lambda: from_numpy)),
    ],
    ids=["tensorflow", "jax", "a functional model", "a model by hand"],
)
def test_numpy_draws_that_would_be_frozen_are_refused(define):
    with pytest.raises(TypeError, match=r"draws from np\.random"):
        define()


@pytest.mark.parametrize(
    "draw", [random.random, lambda: keras.initializers.RandomNormal()([1])], ids=["own", "Keras'"]
)
def test_python_draws_that_would_be_frozen_are_refused(draw):
    with pytest.raises(TypeError, match="draws from Python's random"):
        fc.tf_computation(lambda x: x + draw(), np.float32)


def test_numpy_may_draw_first_weights_and_what_the_function_seeds():
    def seeded(x):
        np.random.seed(0)
        return x + from_numpy()

    def assigned(x):
        return tf.Variable(from_numpy).assign(tf.fill([8], x))

    assert fc.tf_computation(from_numpy)().shape == (8,)
    assert fc.tf_computation(assigned)(2.0).tolist() == [2.0] * 8
    np.testing.assert_array_equal(fc.tf_computation(seeded)(0.0), seeded(0.0))
