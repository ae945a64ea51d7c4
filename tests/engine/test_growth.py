"""A program grows in step with a model's tensors, and is freed with its process."""

import collections
import gc
import re

import jax
import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

import fedcontract as fc

BATCH = (fc.TensorType(np.float32, [None, 2]),) * 2
SGD = fc.learning.optimizers.build_sgdm(0.1)


def clients(count):
    return [fc.simulation.batches((np.ones((2, 2), np.float32),) * 2, 2)] * count


def keras_fn():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    return fc.learning.models.from_keras_model(model, "mse", BATCH)


def live_sessions():
    gc.collect()
    return sum(type(x) is tf.compat.v1.Session for x in gc.get_objects())


def test_the_session_that_holds_an_xla_program_ends_with_the_process():
    before = live_sessions()
    process = fc.learning.algorithms.build_weighted_fed_avg(keras_fn, SGD)
    process.next(process.initialize(), clients(64))
    assert live_sessions() == before + 1
    del process
    gc.collect()  # The cache lets go of the program in one collection, and the next frees it.
    assert live_sessions() == before


def test_one_call_without_clients_prepares_a_graph_for_all_workers(monkeypatch):
    process = fc.learning.algorithms.build_weighted_fed_avg(keras_fn, SGD)
    state, counts, call = process.initialize(), [], context.Context.call_function

    def counting(self, name, tensors, outputs):
        results = call(self, name, tensors, outputs)
        counts.append(int(tensors[0]))
        return results

    monkeypatch.setattr(context.Context, "call_function", counting)
    process.next(state, clients(3))  # More chunks may run in a session.
    assert counts[0] == 0 and counts.count(0) == 1 and sum(counts) == 3


def test_models_of_one_function_give_tensorflow_no_new_names():
    models = []
    fc.learning.blocks.local_model(lambda: models.append(keras_fn()) or models[-1])
    first, second = (x.keras_model.weights for x in models)
    assert [x.value.name for x in first] == [x.value.name for x in second]
    assert [x.path for x in first] != [x.path for x in second]


def test_a_variable_outside_a_layer_keeps_its_scope():
    def model_fn():
        with tf.name_scope("head"):
            names.append(tf.Variable(1.0, name="bias").name)
        return keras_fn()

    names = []
    fc.learning.blocks.local_model(model_fn)
    assert names == ["head/bias:0"] * 2


def zeroed_unless_finite(computation, count):
    """Each client makes `count` vectors, and sends them only if all are finite."""
    total = computation(
        lambda total, batch: total + fc.arrays.sum(batch[0]) / 4, (np.float32, [2]), BATCH
    )

    def client_step(data):
        own = fc.sequence_reduce(data, np.zeros(2, np.float32), total)
        tree = [own + at for at in range(count)]
        return fc.learning.trees.zero_unless(fc.learning.trees.is_finite(tree), tree)

    data = fc.FederatedType(fc.SequenceType(BATCH), fc.CLIENTS)
    return fc.federated_computation(
        lambda x: fc.federated_sum(fc.federated_map(client_step, x)), data
    )


@pytest.fixture
def programs(monkeypatch):
    """The text of each program that XLA has optimized, for JAX or for TensorFlow."""
    texts, compile_jax, trace = [], jax.stages.Lowered.compile, tf.function

    def compiling(lowered, *options):
        texts.append((compiled := compile_jax(lowered, *options)).as_text)
        return compiled

    def tracing(function, **options):
        traced = trace(function, **options)
        if options.get("jit_compile"):

            def text():
                (concrete,) = traced._list_all_concrete_functions()
                specs, _ = concrete.structured_input_signature
                zeros = tf.nest.map_structure(lambda x: tf.zeros(x.shape, x.dtype), specs)
                return traced.experimental_get_compiler_ir(*zeros)("optimized_hlo")

            texts.append(text)
        return traced

    monkeypatch.setattr(jax.stages.Lowered, "compile", compiling)
    monkeypatch.setattr(tf, "function", tracing)
    return texts


@pytest.mark.parametrize("framework", ["jax", "tensorflow"])
def test_xla_does_not_copy_a_check_of_all_tensors_for_each_of_them(framework, programs):
    count, computation = 20, fc.jax.computation if framework == "jax" else fc.tf_computation
    broken = fc.simulation.batches((np.full((2, 2), np.inf, np.float32),) * 2, 2)
    sums = zeroed_unless_finite(computation, count)([*clients(63), broken])
    np.testing.assert_array_equal(sums, [[63 * (1 + at)] * 2 for at in range(count)])
    ops = collections.Counter(re.findall(r" ([a-z-]+)\(", programs[-1]()))
    assert count <= ops["is-finite"] <= 2 * count


def test_xla_gets_a_check_of_very_many_tensors_in_pieces(programs):
    """The time to compile one kernel grows with the square of its length."""
    sums = zeroed_unless_finite(fc.jax.computation, 70)(clients(2))
    np.testing.assert_array_equal(sums, [[2 * (1 + at)] * 2 for at in range(70)])
    checks = [kernel.count(" is-finite(") for kernel in programs[-1]().split("\n}\n")]
    assert max(checks) <= 64 and 70 <= sum(checks) <= 140
