"""Types: their shorthand, notation, order and limits."""

import collections
import copy
import dataclasses
import pickle
from typing import NamedTuple

import attrs
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from engine.helpers import F32, I32, clients, server
from ml_dtypes import bfloat16

import fedcontract as fc


@attrs.define
class Record:
    weight: np.float32
    count: int


@dataclasses.dataclass(frozen=True)
class Frozen:
    weight: np.float32
    count: int


class Named(NamedTuple):
    weight: np.float32
    count: int


TYPES = [
    (tf.float32, "float32"),
    (tf.string, "str"),
    ((tf.int64, [None, 2]), "int64[?,2]"),
    ((F32, tf.TensorShape([3])), "float32[3]"),
    (tf.TensorSpec(None, tf.bool), "bool[...]"),
    (fc.TensorType(tf.int32, 3), "int32[3]"),
    (tf.data.DatasetSpec({"x": tf.TensorSpec([None])}), "<x=float32[?]>*"),
    (fc.SequenceType(tf.float32), "float32*"),
    (clients(tf.TensorSpec([2])), "{float32[2]}@CLIENTS"),
    (fc.FederatedType(I32, fc.CLIENTS, all_equal=True), "int32@CLIENTS"),
    (fc.FunctionType(None, server(tf.int32)), "( -> int32@SERVER)"),
    ((F32, I32), "<float32,int32>"),
    (("a", I32), "<a=int32>"),
    ([("a", I32), F32], "<a=int32,float32>"),
    (collections.OrderedDict(b=[], a=(F32, [1])), "<b=<>,a=float32[1]>"),
    *((record, "<weight=float32,count=int32>") for record in (Record, Frozen, Named)),
    *((record(F32, I32), "<weight=float32,count=int32>") for record in (Record, Frozen, Named)),
]


@pytest.mark.parametrize(("spec", "notation"), TYPES)
def test_shorthand_gives_a_type_that_prints_copies_and_hashes(spec, notation):
    declared = fc.to_type(spec)
    assert str(declared) == notation
    for twin in (copy.deepcopy(declared), pickle.loads(pickle.dumps(declared))):
        assert twin == declared and hash(twin) == hash(declared)
        assert twin.is_equivalent_to(declared)
        assert str(fc.StructType([twin])) == f"<{notation}>"


@pytest.mark.parametrize("record", [Record, Frozen, Named])
def test_a_record_keeps_its_class_through_a_computation(executor, record):
    double = fc.tf_computation(lambda x: record(x.weight * 2, x.count * 2), record)
    total = fc.federated_computation(
        lambda x: fc.federated_sum(fc.federated_map(double, x)), clients(record)
    )
    for twin in (total, copy.deepcopy(total), pickle.loads(pickle.dumps(total))):
        assert twin([record(1.5, 1), {"count": 2, "weight": 0.5}]) == record(4.0, 6)


@pytest.mark.parametrize(
    ("general", "specific"),
    [
        ((F32, None), (F32, [None])),
        ((F32, [None]), (F32, [3])),
        ({"a": F32}, [F32]),
        (clients(F32), fc.FederatedType(F32, fc.CLIENTS, all_equal=True)),
        (fc.SequenceType((F32, [None])), fc.SequenceType((F32, [2]))),
        (fc.FunctionType((F32, [2]), F32), fc.FunctionType((F32, [None]), F32)),
    ],
)
def test_assignability_goes_one_way(general, specific):
    general, specific = fc.to_type(general), fc.to_type(specific)
    assert general.is_assignable_from(specific) and not specific.is_assignable_from(general)


@pytest.mark.parametrize(
    "make",
    [
        lambda: fc.SequenceType(clients(F32)),
        lambda: fc.FederatedType(server(F32), fc.CLIENTS),
        lambda: fc.FederatedType({"f": fc.FunctionType(None, F32)}, fc.CLIENTS),
        lambda: fc.FederatedType(F32, "CLIENTS"),
        lambda: fc.TensorType(F32, [1.5]),
        lambda: fc.to_type({1: F32}),
        lambda: fc.to_type(3),
    ],
)
def test_ill_formed_types_are_refused_on_the_users_line(make):
    with pytest.raises(TypeError, match=f"test_types.py:{make.__code__.co_firstlineno} "):
        make()


def test_a_type_past_the_size_limit_is_refused():
    large = fc.StructType([fc.StructType([F32] * 1000)] * 100)
    with pytest.raises(ValueError, match="too large"):
        fc.StructType([large] * 10)


@pytest.mark.parametrize("spec", [bfloat16, "bfloat16", tf.bfloat16, jnp.bfloat16], ids=repr)
def test_bfloat16_has_each_frameworks_name(spec):
    assert str(fc.TensorType(spec, [2])) == "bfloat16[2]"
