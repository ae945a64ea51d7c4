"""A slip is refused where it is made, with the user's line and the way out."""

import concurrent.futures

import numpy as np
import pytest
import tensorflow as tf
from engine.helpers import F32, I32, clients, server

import fedcontract as fc

TENSORFLOW_OPS = [
    lambda v: tf.add(v, 1.0),
    lambda v: tf.add(1.0, v),
    lambda v: tf.add(x=v, y=v),
    lambda v: tf.add_n([v, v]),
    lambda v: tf.argmax(v),
    lambda v: tf.cast(v, tf.int32),
    lambda v: tf.clip_by_global_norm([v], 1.0),
    lambda v: tf.concat([v, v], 0),
    lambda v: tf.cond(v, lambda: 1.0, lambda: 2.0),
    lambda v: tf.constant(v),
    lambda v: tf.constant(1.0) + v,
    lambda v: tf.constant(1.0) < v,
    lambda v: v * tf.constant(1.0),
    lambda v: tf.convert_to_tensor(v),
    lambda v: tf.data.Dataset.from_tensors(v),
    lambda v: tf.divide(v, tf.constant(2.0)),
    lambda v: tf.function(tf.square)(v),
    lambda v: tf.gather(v, 0),
    lambda v: tf.identity(v),
    lambda v: tf.keras.ops.mean(v),
    lambda v: tf.matmul(v, v),
    lambda v: tf.nest.map_structure(tf.square, {"a": v}),
    lambda v: tf.nn.softmax(v),
    lambda v: tf.norm(v),
    lambda v: tf.one_hot(v, 3),
    lambda v: tf.random.normal([], mean=v),
    lambda v: tf.reduce_mean(v),
    lambda v: tf.reduce_sum(v, axis=0),
    lambda v: tf.reshape(v, [-1]),
    lambda v: tf.shape(v),
    lambda v: tf.sqrt(v),
    lambda v: tf.stack([v, v]),
    lambda v: tf.strings.as_string(v),
    lambda v: tf.Variable(v),
    lambda v: tf.where(True, v, 0.0),
    lambda v: tf.zeros_like(v),
    lambda v: np.mean(v),
    lambda v: np.asarray(v),
    lambda v: float(v),
]


def refusal(function, *types):
    """The message of the TypeError that defining a one-line function raises, on that line."""
    with pytest.raises(TypeError) as caught:
        fc.federated_computation(function, *types)
    assert f"{__file__}:{function.__code__.co_firstlineno} " in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("op", TENSORFLOW_OPS, ids=lambda op: op.__code__.co_firstlineno)
def test_a_tensorflow_op_on_a_value_names_the_way_out(op):
    for placed in (clients(F32), server((F32, [2])), clients({"a": F32})):
        message = refusal(op, placed)
        assert message.startswith("Cannot convert a federated value to a tensor")
        assert "federated_map" in message
    message = refusal(op, F32)
    assert message.startswith("Cannot convert a traced value to a tensor")
    assert "wrap the op in tf_computation" in message


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tf.constant(1.0),
        lambda x: tf.Variable(1.0),
        lambda x: {"sum": fc.federated_sum(x), "rate": tf.ones([2])},
    ],
)
def test_a_returned_tensor_has_no_placement(function):
    message = refusal(function, clients(F32))
    assert message.startswith("Cannot infer the placement of")
    assert "federated_value" in message


def test_a_mismatch_gives_the_path_to_the_field():
    local = fc.tf_computation(lambda x: x, {"model": {"bias": F32, "step": I32}})
    given = clients({"model": {"bias": F32, "step": F32}})
    message = refusal(lambda x: fc.federated_map(local, x), given)
    assert message.startswith("Expected type <model=<bias=float32,step=int32>> but got <model=")
    assert "At model.step: expected int32 but got float32" in message


@pytest.mark.parametrize(
    ("function", "declared", "advice"),
    [
        (lambda s: fc.federated_map(lambda x: x, s), fc.SequenceType(F32), "sequence_map"),
        (lambda s: fc.federated_map(abs, s), fc.SequenceType(F32), "FederatedType(..., CLIENTS)"),
        (lambda x: fc.federated_sum(x), server(F32), "federated_broadcast"),
        (lambda x: fc.federated_broadcast(x), clients(F32), "federated_sum"),
        (lambda x: fc.federated_mean(x), F32, "FederatedType(..., CLIENTS)"),
        (lambda x: fc.federated_mean(x), clients(I32), "cast"),
        (lambda x: fc.federated_sum(x), clients((F32, [None])), "ensure_shape"),
        (lambda x: fc.federated_map(x, abs), clients(F32), "order of the arguments"),
        (lambda x: x + 1, clients(F32), "federated_map"),
        (lambda x: fc.federated_map(lambda y: x + y, x), clients(F32), "among the arguments"),
        (lambda x: x + [1.0, 2.0], (F32, [2]), "np.array"),  # noqa: RUF005
        (lambda x: x[0], (F32, [2]), "tf_computation"),
        (lambda x: sum(x), clients(F32), "federated_sum"),
        (lambda x: fc.sequence_sum(x), F32, "SequenceType"),
    ],
)
def test_a_common_slip_gets_its_way_out(function, declared, advice):
    message = refusal(function, declared)
    assert message.startswith("Expected type")
    assert advice in message


def test_a_tensorflow_computation_cannot_close_over_a_value():
    message = refusal(lambda x: fc.tf_computation(lambda y: tf.add(x, y), F32)(x), F32)
    assert message.startswith("Cannot convert a traced value to a tensor")


def test_a_function_that_mixes_intrinsics_and_tensorflow_is_told_of_the_op():
    data = clients(fc.SequenceType(F32))
    message = refusal(lambda x: fc.federated_map(lambda s: tf.exp(fc.sequence_sum(s)), x), data)
    assert message.startswith("Cannot convert a traced value to a tensor")


def test_a_refusal_that_was_handled_hides_no_later_error():
    def function(x):
        with pytest.raises((TypeError, ValueError)):
            tf.square(x)
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        fc.federated_computation(function, F32)


def test_tensorflow_errors_that_involve_no_value_are_left_alone():
    with pytest.raises(tf.errors.InvalidArgumentError):
        fc.federated_computation(lambda x: tf.reshape([1, 2, 3], [2]), F32)


def test_a_value_cannot_outlive_its_computation():
    kept = []
    fc.federated_computation(lambda x: kept.append(x) or x, F32)
    with pytest.raises(TypeError, match="after that computation's end"):
        fc.federated_computation(lambda y: y + kept[0], F32)


def test_a_name_that_is_not_offered_says_what_to_use():
    with pytest.raises(AttributeError, match=r"use FederatedType\(member, CLIENTS\)"):
        fc.type_at_clients(F32)
    with pytest.raises(AttributeError, match=r"use framework\.LocalExecutor"):
        fc.framework.local_executor_factory()


def test_numpy_on_a_traced_value_points_to_arrays():
    with pytest.raises(TypeError, match=r"Use fedcontract\.arrays"):
        fc.federated_computation(lambda x: np.sqrt(x), F32)


@pytest.mark.parametrize(
    ("arrays", "batch_size", "advice"),
    [
        ((np.zeros((4, 2), F32), np.zeros((4, 1), F32)), None, "single examples"),
        ((np.zeros((4, 2), F32), np.zeros(4, F32)), 2, r'y=\["name"\]'),
    ],
)
def test_data_that_lacks_an_axis_is_told_which(arrays, batch_size, advice):
    count = fc.federated_computation(
        fc.sequence_length, fc.SequenceType([(F32, [None, 2]), (F32, [None, 1])])
    )
    data = tf.data.Dataset.from_tensor_slices(arrays)
    with pytest.raises(TypeError, match=advice):
        count(data.batch(batch_size) if batch_size else data)


def test_a_process_in_place_of_a_computation_is_asked_for_its_next():
    process = fc.templates.IterativeProcess(
        fc.federated_computation(lambda: 0), fc.federated_computation(lambda x: x + 1, I32)
    )
    with pytest.raises(TypeError, match="pass its `next`"):
        fc.audit.report(process)


def test_an_error_in_a_thread_with_no_code_of_the_users_cites_no_line():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        error = pool.submit(fc.to_type, object()).exception()
    assert "Cannot read" in str(error) and "thread.py" not in str(error)
