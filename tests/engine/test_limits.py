"""A type past a limit gets the limit's message before any of it is built, by every way in."""

import dataclasses
import functools
import itertools

import numpy as np
import pytest
from engine.helpers import I32, clients

import fedcontract as fc


def nested(leaf, depth, wrap=lambda x: [x]):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), leaf)


def holding_itself(leaf):
    members = [leaf]
    members.append(members)
    return members


DEEP, LARGE = "nested too deeply: the limit is 64", "too large: the limit is 1,000,000"
SHAPES = {
    "lists": (lambda leaf: nested(leaf, 3000), DEEP),
    "dicts": (lambda leaf: nested(leaf, 300, lambda x: {"a": x}), DEEP),
    "a cycle": (holding_itself, DEEP),
    "a grid": (lambda leaf: [[leaf] * 1000] * 1100, LARGE),
    "doubling": (lambda leaf: nested(leaf, 60, lambda x: [x, x]), LARGE),
}
# Each is given a function that puts a leaf in containers.
WAYS = {
    "to_type": lambda shape: fc.to_type(shape(I32)),
    "struct": lambda shape: fc.StructType(shape(I32)),
    "sequence": lambda shape: fc.SequenceType(shape(I32)),
    "function": lambda shape: fc.FunctionType(None, shape(I32)),
    "parameter": lambda shape: fc.federated_computation(lambda x: x, shape(I32)),
    "declared result": lambda shape: fc.python_computation(result=shape(I32)),
    "argument": lambda shape: fc.federated_computation(lambda x: x)(shape(1)),
    "result": lambda shape: fc.federated_computation(shape, I32),
    "tensorflow's result": lambda shape: fc.tf_computation(shape, I32),
    "jax's result": lambda shape: fc.jax.computation(shape, I32),
    "operand": lambda shape: fc.federated_computation(
        lambda x: fc.federated_zip(shape(x)), clients(I32)
    ),
    "arithmetic": lambda shape: fc.federated_computation(lambda x: x + shape(x), I32),
}


@pytest.mark.parametrize("way", WAYS)
def test_containers_past_a_limit(way):
    for shape, message in SHAPES.values():
        with pytest.raises(ValueError, match=message):
            WAYS[way](shape)


@pytest.mark.parametrize("make", [fc.to_type, fc.StructType, fc.federated_computation(lambda x: x)])
def test_members_are_counted_before_one_is_read(make):
    with pytest.raises(ValueError, match=LARGE):
        make([object()] * 1_100_000)


def test_fields_without_end():
    with pytest.raises(ValueError, match=LARGE):
        fc.StructType(itertools.repeat(I32))


@dataclasses.dataclass
class Chain:
    rest: "Chain"


@pytest.mark.parametrize(
    "make",
    [
        lambda: fc.to_type(Chain),
        lambda: fc.to_type(nested(I32, 300, lambda x: ("name", x))),
        lambda: nested(I32, 300, lambda x: fc.FunctionType(x, I32)),
    ],
    ids=["a record", "named fields", "functions"],
)
def test_other_deep_types(make):
    with pytest.raises(ValueError, match=DEEP):
        make()


def test_the_limits_are_exact():
    row, tensor = [I32] * 998, (I32, [2, 3])
    assert len(fc.to_type([row] * 1001)) == 1001
    assert str(fc.to_type(nested(tensor, 63, lambda x: [("a", x)]))).count("<") == 63
    with pytest.raises(ValueError, match=LARGE):
        fc.to_type([row] * 1001 + [I32])
    with pytest.raises(ValueError, match=DEEP):
        fc.to_type(nested(tensor, 64))


def test_a_deep_type_within_the_limit_runs_and_is_stored(executor):
    total = fc.federated_computation(fc.federated_sum, clients(nested(I32, 61)))
    loaded = fc.framework.deserialize_computation(fc.framework.serialize_computation(total))
    assert loaded([nested(1, 61), nested(2, 61)]) == nested(3, 61)


def test_a_long_list_is_still_one_tensor_where_that_is_declared():
    ones = fc.python_computation(lambda: [1] * 1_100_000, result=fc.TensorType(I32, [None]))
    assert np.sum(ones()) == 1_100_000
