"""A Python function gets and returns what it declares, and a file holds only its name."""

import collections
import os

import numpy as np
import pytest
from engine.helpers import F32, I32, assert_same, clients, edited, mapped, reloaded, saved

import fedcontract as fc
from fedcontract.framework import ClientError, ComputationError, FormatError

VECTOR = fc.TensorType(F32, [2])
Point = collections.namedtuple("Point", "x label")


def test_structs_sequences_and_bytes_arrive_in_their_containers(executor):
    @fc.python_computation(
        fc.SequenceType(Point(VECTOR, np.str_)),
        result={"count": I32, "labels": np.str_, "doubled": fc.SequenceType(VECTOR)},
    )
    def describe(points):
        labels = b"".join(point.label for point in points)
        return {"labels": labels, "count": len(points), "doubled": (2 * x for x, _ in points)}

    full, empty = mapped(describe)([[([1, 2], b"\xff\0"), ([3, 4], b"a\0")], []])
    assert_same(full["doubled"], [F32([2, 4]), F32([6, 8])])
    assert (full["count"], full["labels"]) == (2, b"\xff\0a\0")
    assert empty == {"count": 0, "labels": b"", "doubled": []}


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ({"w": [1, 2, 3], "n": 1}, r"Expected type float32\[2\] but got float32\[3\] at result.w"),
        ({"w": [1, 2], "n": 1.5}, "Expected type int32 but got .* at result.n"),
        ({"w": [1, 2], "n": 2**40}, "outside the range of int32"),
        ({"w": [1, 2]}, "Expected type <w=float32.2.,n=int32> but got"),
        (None, "Expected type <w=float32.2.,n=int32> but got None"),
    ],
)
def test_a_wrong_result_names_the_client_the_field_and_the_function(executor, returned, message):
    @fc.python_computation(np.bool_, result={"w": VECTOR, "n": I32})
    def fit(is_wrong):
        return returned if is_wrong else {"w": [0, 0], "n": 0}

    with pytest.raises(ClientError, match=message) as caught:
        mapped(fit)({"north": False, "south": True})
    assert list(caught.value.failures) == ["south"]
    assert "fit: TypeError" in str(caught.value) and __file__ in str(caught.value)


@pytest.mark.parametrize("size", [2, 2**19])
def test_a_client_that_writes_to_a_broadcast_changes_no_other(executor, size):
    vector = fc.TensorType(F32, [size])

    @fc.python_computation(vector, F32, result=vector)
    def shift(weights, step):
        weights += step
        return weights

    @fc.federated_computation(fc.FederatedType(vector, fc.SERVER), clients(F32))
    def total(weights, steps):
        return fc.federated_sum(fc.federated_map(shift, (fc.federated_broadcast(weights), steps)))

    weights = np.zeros(size, F32)
    result = total(weights, [1.0] * 16)
    assert (result == 16).all() and result.flags.writeable and not weights.any()


def test_a_file_holds_the_name_and_runs_the_function_that_has_it_now(executor):
    secret = b"no part of the file"
    first = fc.python_computation(lambda x: x + len(secret), I32, result=I32, name="tests.shift")
    data = saved(mapped(first))
    assert b"tests.shift" in data and secret not in data and len(data) < 400
    loaded = fc.framework.deserialize_computation(data)
    assert loaded([1]) == [20]
    fc.python_computation(lambda x: x, F32, result=F32, name="tests.other")
    with pytest.raises(ComputationError, match=r"needs 'tests.other' to have the type \(int32"):
        renamed(first, "tests.other")([1])


def renamed(leaf, name):
    def rename(module):
        module.functions[0].name = name

    return fc.framework.deserialize_computation(edited(mapped(leaf), rename))


def test_a_name_in_a_file_is_never_imported(executor):
    leaf = fc.python_computation(lambda _: os.getpid(), I32, result=I32)
    with pytest.raises(ComputationError, match=r"no python_computation named 'os\.getpid'"):
        renamed(leaf, "os.getpid")([1])


def test_a_file_with_code_for_a_python_leaf_is_refused():
    def add_code(module):
        module.functions[0].leaf.payload = b"code"

    leaf = fc.python_computation(lambda x: x, I32, result=I32)
    with pytest.raises(FormatError, match="no payload"):
        fc.framework.deserialize_computation(edited(leaf, add_code))


def test_a_file_does_not_guess_between_functions_of_one_name(executor):
    def scaling(factor):
        return mapped(fc.python_computation(lambda x: factor * x, I32, result=I32))

    double, triple = scaling(2), scaling(3)
    assert (double([1]), triple([1])) == ([2], [3])
    with pytest.raises(ComputationError, match="different functions named"):
        reloaded(double)([1])
