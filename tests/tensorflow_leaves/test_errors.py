"""A failure inside a leaf gives TensorFlow's reason and the user's line, and nothing else."""

import re

import numpy as np
import pytest
import tensorflow as tf

import fedcontract as fc


def asserts(x):
    tf.debugging.assert_positive(x, "needs a positive number")  # fails
    return x


def gathers(x):
    table = tf.range(3)
    return tf.gather(table, x - 1)  # fails


def divides(x):
    return 6 // x  # fails


def divides_in_a_loop(x):
    return tf.while_loop(lambda n, _: n < 1, lambda n, y: (n + 1, divides(y)), (0, x))[1]


def divides_in_a_python_branch(x):
    if x < 5:
        x = 6 // x  # fails
    return x


def divides_in_a_map(x):
    return tf.data.Dataset.from_tensors(x).map(divides).reduce(0, tf.add)


def divides_in_a_nested_computation(x):
    return fc.tf_computation(divides, np.int32)(x)


def divides_in_a_random_loop(x):
    def turn(n, y):
        return n + 1, divides(y + tf.random.uniform([], 0, 1, tf.int32))

    return tf.while_loop(lambda n, _: n < 1, turn, (0, x))[1]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (asserts, "needs a positive number"),
        (gathers, "-1 is not in [0, 3)"),
        (divides, "Integer division by zero"),
        (divides_in_a_loop, "Integer division by zero"),
        (divides_in_a_python_branch, "Integer division by zero"),
        (divides_in_a_map, "Integer division by zero"),
        (divides_in_a_nested_computation, "Integer division by zero"),
        (divides_in_a_random_loop, "Integer division by zero"),
    ],
)
def test_a_failure_names_the_client_the_reason_and_the_line(function, reason, executor, at_clients):
    with pytest.raises(fc.framework.ClientError) as raised:
        at_clients(fc.tf_computation(function, np.int32))({"good": 1, "bad": 0})
    message = str(raised.value)
    first, line, *others = message.splitlines()
    assert first.startswith("Client 'bad' failed.") and reason in first and len(first) < 300
    assert re.fullmatch(r".*test_errors.py:\d+ .*# fails", line), message
    assert len(others) <= 1
    assert not re.search(r"\b[nf]\d+|__inference|\{\{|\[\[|Op:|Iterator::", first)


def test_a_failure_in_a_returned_dataset_is_as_short(executor):
    inverted = fc.tf_computation(lambda data: data.map(divides), fc.SequenceType(np.int32))
    with pytest.raises(fc.framework.ComputationError) as raised:
        inverted([1, 0])
    assert (
        str(raised.value).splitlines()[0].endswith("InvalidArgumentError: Integer division by zero")
    )


def test_a_dataset_that_cannot_be_read_names_its_client(executor, at_clients):
    total = fc.tf_computation(lambda data: data.reduce(0, tf.add), fc.SequenceType(np.int32))
    broken = tf.data.Dataset.from_tensors(0).map(divides)
    with pytest.raises(fc.framework.ClientError, match=r"Client '15' .*Error: Integer division"):
        at_clients(total)([[1]] * 15 + [broken])


def test_a_loaded_leaf_gives_the_reason_without_a_line():
    saved = fc.framework.serialize_computation(fc.tf_computation(divides, np.int32))
    with pytest.raises(fc.framework.ComputationError, match=r"Error: Integer division by zero$"):
        fc.framework.deserialize_computation(saved)(0)


def test_a_dataset_that_does_not_fit_a_jax_leaf_fails_its_own_client():
    batch = fc.TensorType(np.int32, [None])
    add = fc.jax.computation(lambda total, x: total + x.sum(), np.int32, batch)
    own = fc.federated_computation(lambda x: fc.sequence_reduce(x, 0, add), fc.SequenceType(batch))

    @fc.federated_computation(fc.FederatedType(fc.SequenceType(batch), fc.CLIENTS))
    def total(data):
        return fc.federated_sum(fc.federated_map(own, data))

    data = [tf.data.Dataset.from_tensors(np.array([x], np.int64)) for x in (1, 2**40)]
    with pytest.raises(fc.framework.ClientError, match="outside the range of int32") as failure:
        total(data)
    assert list(failure.value.failures) == ["1"]


def test_a_leaf_of_another_kind_cannot_be_called_inside():
    same = fc.python_computation(lambda x: x, np.int32, result=np.int32, name="same")
    with pytest.raises(TypeError, match=r"^same cannot be called inside a tf_computation"):
        fc.tf_computation(lambda x: same(x), np.int32)
