"""Assertions on values and types say where the first difference is."""

import collections
import re

import attrs
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from ml_dtypes import bfloat16

import fedcontract as fc

Pair = collections.namedtuple("Pair", "x y")
NAN = float("nan")


@attrs.frozen
class State:
    weights: list
    step: int


def fails(message):
    return pytest.raises(AssertionError, match=re.escape(message))


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (np.float32(0.1), 0.1),
        (np.array([NAN, np.inf]), [NAN, np.inf]),
        (Pair(1, 2), {"y": 2, "x": 1}),
        (Pair(1, 2), (1, 2)),
        (State([np.eye(2)], 3), {"weights": [[[1, 0], [0, 1]]], "step": 3}),
        ({7: b"zo\xc3\xab"}, {7: "zoë"}),
        (tf.constant([1, 2]), [1, 2]),
        (np.array([0.1, NAN], bfloat16), [0.1, NAN]),
        (tf.data.Dataset.range(3).batch(2), [[0, 1], [2]]),
        (fc.simulation.batches(np.arange(3), 2), [[0, 1], [2]]),
        ({"none": None, "empty": ()}, {"none": None, "empty": []}),
    ],
)
def test_equal_values_may_differ_in_container_and_dtype(actual, expected):
    fc.testing.assert_values_equal(actual, expected)


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        (1, 2, "Expected 2 but got 1."),
        (
            State([0, np.eye(2)], 1),
            State([0, np.ones((2, 2))], 2),
            "At weights[1][0, 1]: expected 1.0 but got 0.0. 2 of 4 entries differ.",
        ),
        ({"site 1": Pair(1, 2)}, {"site 1": (1, 3)}, "At ['site 1'].y: expected 3 but got 2."),
        ({"a": 1}, {"b": 1}, "Expected the keys ['b'] but got the keys ['a']."),
        ({"a": 1, "b": 2}, {"a": 1}, "Expected the keys ['a'] but got the keys ['a', 'b']."),
        ([[1, 2]], [[1]], "At [0]: expected 1 member but got 2 members."),
        (np.ones(1), 1, "Expected the shape () but got (1,)."),
        (np.ones(0), np.ones((0, 2)), "Expected the shape (0, 2) but got (0,)."),
        (1, {"a": 1}, "Expected the keys ['a'] but got 1."),
        (NAN, 0.0, "Expected 0.0 but got nan."),
        (None, 0, "Expected 0 but got None."),
        (b"1", 1, "Expected 1 but got b'1'."),
        (b"a", b"a\x00", r"Expected b'a\x00' but got b'a'."),
        (np.int64(2**62), np.uint64(2**62 + 1), f"Expected {2**62 + 1} but got {2**62}."),
        (np.float16(np.inf), 1e6, "but got inf."),
        (np.float32(0.1), np.float64(0.1), "Expected 0.1 as float64 but got 0.1 as float32."),
        (pd.DataFrame({"a": [1]}), pd.DataFrame({"b": [1]}), "Expected the keys ['b'] but got"),
        (pd.DataFrame({"a": [1, 2]}), {"a": [1, 3]}, "At a[1]: expected 3 but got 2."),
        (np.float32(0), 1e-60, "Expected 1e-60 but got 0.0."),
    ],
)
def test_first_difference_is_named(actual, expected, message):
    with fails(message):
        fc.testing.assert_values_equal(actual, expected)


def test_tolerances_apply_to_floats_alone():
    fc.testing.assert_values_close([1.000001, 1e-7], [1, 0])
    fc.testing.assert_values_close(105.0, 100, rtol=0.1)
    with fails("At [1]: expected 1 but got 1.001."):
        fc.testing.assert_values_close([1.0, 1.001], [1, 1])
    with fails("Expected 1000000 but got 1000001."):
        fc.testing.assert_values_close(1_000_001, 1_000_000)
    with pytest.raises(ValueError, match="cannot be negative"):
        fc.testing.assert_values_close(1, 1, atol=-1)


@fc.federated_computation(fc.FederatedType({"n": np.int32}, fc.CLIENTS))
def total(counts):
    return fc.federated_sum(counts)


def test_a_type_is_compared_with_a_type_or_its_notation():
    fc.testing.assert_types_equal(total, "({<n=int32>}@CLIENTS -> <n=int32>@SERVER)")
    wider = fc.FederatedType({"n": np.int64}, fc.SERVER)
    with fails("At result.member.n: expected int64 but got int32."):
        fc.testing.assert_types_equal(total, fc.FunctionType(total.type_signature.parameter, wider))
    with fails("Expected type\n  <n=int64>\nbut got\n  <n=int32>\n        ^"):
        fc.testing.assert_types_equal({"n": np.int32}, "<n=int64>")
    with pytest.raises(TypeError, match="polymorphic, so it has no type yet"):
        fc.testing.assert_types_equal(fc.federated_computation(lambda x: x), "int32")


BATCHES = fc.SequenceType({"x": fc.TensorType(np.float32, [None])})
COHORT = fc.FederatedType(BATCHES, fc.CLIENTS)


def test_values_have_their_types():
    held = fc.simulation.batches({"x": np.ones(3, np.float32)}, 2)
    fc.testing.assert_has_type({"a": held, "b": list(held), "c": []}, COHORT)
    fc.testing.assert_has_type(total([{"n": 1}]), total.type_signature.result)


@pytest.mark.parametrize(
    ("value", "declared", "message"),
    [
        ({"a": [{"x": np.ones(2)}]}, COHORT, "At ['a'][0].x: expected type float32[?] but got"),
        ([[{"y": np.ones(2, np.float32)}]], COHORT, "At [0][0]: expected type <x=float32[?]>"),
        (fc.simulation.batches({"x": np.ones(2)}, 2), BATCHES, f"Expected type {BATCHES} but"),
        (np.float32(1), fc.FederatedType(np.float32, fc.CLIENTS), "but got float32."),
        (np.ones(3, np.int32), (np.int32, [2]), "Expected type int32[2] but got int32[3]."),
        (np.array([b"a", 1], object), (np.str_, [2]), "Expected type str[2] but got"),
    ],
)
def test_the_part_with_another_type_is_named(value, declared, message):
    with fails(message):
        fc.testing.assert_has_type(value, declared)
