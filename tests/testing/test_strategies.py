"""Generated values have their type, and find mistakes."""

import sys

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from ml_dtypes import bfloat16

import fedcontract as fc

seeded = hypothesis.settings(derandomize=True, database=None, deadline=None, max_examples=40)

DTYPES = [np.bool_, np.uint8, np.int32, np.int64, np.float16, np.float32, np.complex64, np.str_]
DTYPES.append(bfloat16)
shapes = st.none() | st.lists(st.none() | st.integers(0, 3), max_size=2)


def structs(members):
    named = st.dictionaries(st.sampled_from("xyz"), members, min_size=1)
    return (named | st.lists(members, min_size=1, max_size=2)).map(fc.StructType)


tensors = st.builds(fc.TensorType, st.sampled_from(DTYPES), shapes)
elements = tensors | structs(tensors)
members = elements | elements.map(fc.SequenceType)
placed = st.builds(fc.FederatedType, members, st.sampled_from([fc.CLIENTS, fc.SERVER]))


@hypothesis.settings(seeded, max_examples=100, suppress_health_check=list(hypothesis.HealthCheck))
@hypothesis.given(members | placed | structs(placed), st.data())
def test_values_of_any_type_have_it_and_pass_through_a_computation(declared, data):
    value = data.draw(fc.testing.values_of(declared))
    fc.testing.assert_has_type(value, declared)
    fc.testing.assert_values_equal(fc.federated_computation(lambda x: x, declared)(value), value)


BATCH = {"x": fc.TensorType(np.float32, [None, 2]), "y": fc.TensorType(np.int32, [None])}
COHORT = fc.FederatedType(fc.SequenceType(BATCH), fc.CLIENTS)


@seeded
@hypothesis.given(
    fc.testing.values_of(
        COHORT, min_clients=1, max_clients=2, min_size=1, entries={np.int32: st.integers(20, 29)}
    )
)
def test_bounds_hold_and_a_batch_has_a_label_for_each_row(cohort):
    assert 1 <= len(cohort) <= 2 and all(1 <= len(batches) <= 4 for batches in cohort)
    for batch in (batch for batches in cohort for batch in batches):
        assert len(batch["x"]) == len(batch["y"]) >= 1
        assert np.all(batch["y"] // 10 == 2) and np.all(abs(batch["x"]) <= 8)


def test_a_mistake_that_positive_numbers_hide_is_found_and_shrunk():
    numbers = fc.FederatedType(np.int32, fc.CLIENTS)
    largest = fc.federated_computation(
        lambda n: fc.federated_aggregate(n, 0, fc.arrays.maximum, fc.arrays.maximum, lambda n: n),
        numbers,
    )
    found = hypothesis.find(
        fc.testing.values_of(numbers),
        lambda values: largest(values) != max(values),
        settings=hypothesis.settings(seeded, max_examples=200),
    )
    assert found == [-1, -1]


def test_what_cannot_be_generated_is_refused():
    with pytest.raises(TypeError, match=r"type_signature\.parameter"):
        fc.testing.values_of(fc.FunctionType(np.int32, np.int32))
    with pytest.raises(ValueError, match="min_clients <= max_clients but got 2 and 1"):
        fc.testing.values_of(COHORT, max_clients=1)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "hypothesis.strategies", None)
    with pytest.raises(ImportError, match=r"fedcontract\[testing\]"):
        fc.testing.values_of(np.int32)
