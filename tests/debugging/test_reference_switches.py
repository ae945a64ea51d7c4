"""The reference executor runs functions eagerly, and finds the first NaN."""

import bdb
import sys
import traceback

import keras
import numpy as np
import pytest
import tensorflow as tf
from engine.helpers import F32, I32, assert_same, clients, mapped, reloaded, run_on
from ml_dtypes import bfloat16

import fedcontract as fc
from fedcontract.framework import ClientError, ComputationError, ReferenceExecutor


def eagerly(computation, *args):
    return run_on(ReferenceExecutor(eager=True), computation, *args)


def checked(computation, *args):
    return run_on(ReferenceExecutor(check_nan=True), computation, *args)


def test_a_breakpoint_sees_each_clients_values_also_in_a_nested_leaf(monkeypatch):
    seen = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: seen.append(sys._getframe(1).f_locals["x"]))

    @fc.tf_computation(I32)
    def inner(x):
        breakpoint()
        return x + 1

    program = mapped(fc.tf_computation(lambda x: inner(10 * x), I32))
    seen.clear()
    assert run_on(ReferenceExecutor(), program, [1, 2]) == [11, 21] and not seen
    assert eagerly(reloaded(program), [1, 2]) == [11, 21] and not seen
    assert eagerly(program, [1, 2]) == [11, 21]
    assert [x.numpy() for x in seen] == [10, 20]


def test_quitting_the_debugger_ends_the_call():
    visited = []

    @fc.python_computation(I32, result=I32)
    def leave(x):
        visited.append(x)
        raise bdb.BdbQuit

    with pytest.raises(ComputationError):
        eagerly(mapped(leave), [1, 2])
    assert visited == [1]


def test_an_error_has_the_functions_own_frame_and_values():
    @fc.tf_computation(I32)
    def look_up(index):
        return tf.gather([5, 6], index)

    with pytest.raises(ClientError, match=r"(?s)Client '1'.*return tf.gather") as caught:
        eagerly(mapped(look_up), [0, 7])
    frames = [frame for frame, _ in traceback.walk_tb(caught.value.__cause__.__traceback__)]
    assert [frame.f_locals["index"] for frame in frames if frame.f_code.co_name == "look_up"] == [7]


def test_datasets_control_flow_and_variables_mean_the_same_eagerly():
    outside = tf.Variable(100)

    @fc.tf_computation(fc.SequenceType(I32))
    def tally(numbers):
        for number in numbers:
            if number > 1:
                outside.assign_add(number)
        return outside.read_value(), numbers.map(lambda number: -number)

    data = [[1, 2, 3], tf.data.Dataset.from_tensor_slices([4])]
    assert eagerly(mapped(tally), data) == [(105, [-1, -2, -3]), (104, [-4])]
    assert outside.numpy() == 100


class Spy(keras.layers.Layer):
    def call(self, x):
        if tf.executing_eagerly():
            print("rows", len(x.numpy()))
        return x


def model_fn():
    line = keras.layers.Dense(1, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input([1]), Spy(), line])
    model.compile(loss="mse")
    return model


def rows(*numbers):
    column = F32(numbers)[:, None]
    return fc.simulation.batches({"x": column, "y": column}, 2)


@pytest.fixture(scope="module")
def fed_avg():
    optimizer = fc.learning.optimizers.build_sgdm(0.1)
    return fc.learning.algorithms.build_weighted_fed_avg(model_fn, optimizer)


def test_a_round_of_a_keras_model_runs_its_layers_on_real_batches(fed_avg, capsys):
    state, data = eagerly(fed_avg.initialize), [rows(1, 2, 3), rows(4)]
    expected = fed_avg.get_model_weights(fed_avg.next(state, data).state)
    capsys.readouterr()
    assert_same(fed_avg.get_model_weights(eagerly(fed_avg.next, state, data).state), expected, 1e-6)
    assert capsys.readouterr().out == "rows 2\nrows 1\nrows 1\n"


def test_a_sound_round_passes_the_check_and_a_nan_ends_a_simulation(fed_avg):
    def train(data):
        return fc.simulation.train(fed_avg, data, rounds=1, progress=False)

    assert checked(train, {"a": rows(1, 2), "empty": rows()})[0].clients == ("a", "empty")
    with pytest.raises(ComputationError, match=r"Client 'b' has a NaN.*came in with the argument"):
        checked(train, {"a": rows(1, 2), "b": rows(np.nan)})


@pytest.mark.parametrize("kind", ["tensorflow", "python"])
def test_the_first_nan_is_named_with_its_client_step_and_field(kind):
    def rates(x):
        return {"same": x, "root": x**0.5}

    declare = fc.python_computation(F32, result={"same": F32, "root": F32})
    leaf = declare(rates) if kind == "python" else fc.tf_computation(rates, F32)
    program = fc.federated_computation(
        lambda x: fc.federated_sum(fc.federated_map(leaf, x)), clients(F32)
    )
    message = r"Client 'b' has a NaN.*rates: the first NaN is in the result.root. The step's arg"
    with np.errstate(invalid="ignore"), pytest.raises(ComputationError, match=message):
        checked(program, {"a": 1.0, "b": -1.0, "c": -1.0})
    assert checked(program, [4.0]) == {"same": 4, "root": 2}


@pytest.mark.parametrize(
    ("body", "values", "message"),
    [
        (lambda x: fc.federated_map(lambda x: x / x, x), [1, 0], "^Client '1'.*divide: the first"),
        (fc.federated_sum, [1, np.nan], "^Client '1'.*federated_sum.*came in with the argument"),
        (fc.federated_sum, [np.inf, -np.inf], "^In .*federated_sum.*argument has none"),
        (fc.federated_mean, [], "^In .*federated_mean.*argument has none"),
    ],
)
@pytest.mark.parametrize("dtype", [F32, bfloat16])
def test_a_nan_in_arithmetic_or_an_aggregate_is_named(body, values, message, dtype):
    with pytest.raises(ComputationError, match=message):
        checked(fc.federated_computation(lambda x: body(x), clients(dtype)), values)
