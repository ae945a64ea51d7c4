"""Sums neither wrap around nor stall, on each path that a stage can take.

The executor suite has the cases for stages with no leaf.
"""

import contextlib
import random

import numpy as np
import pytest
import tensorflow as tf
from engine.helpers import assert_same, call_on, clients
from ml_dtypes import bfloat16

import fedcontract as fc
from fedcontract import arrays
from fedcontract.framework import ClientError, ComputationError, LocalExecutor

INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
# Enough clients for XLA.
CLIENTS = 67


def terms_near_a_limit(rng, dtype):
    """Random terms whose total is a limit of the dtype, or is one off."""
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    terms = [rng.randint(low, high) // (1 if low else 6) for _ in range(5)]
    rest = rng.choice([low, high] if low else [high]) + rng.randint(-1, 1) - sum(terms)
    while rest:
        terms.append(max(low, min(high, rest)))
        rest -= terms[-1]
    return terms


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_an_integer_sum_is_that_of_python_or_an_error(executor, dtype):
    ways = [
        fc.federated_computation(fc.federated_sum, clients(dtype)),
        fc.federated_computation(fc.sequence_sum, fc.SequenceType(dtype)),
        lambda terms: arrays.sum(np.array(terms)),
        lambda terms: arrays.sum(tf.constant(np.array(terms)[:, None]), 0).numpy()[0],
    ]
    rng, limits, outcomes = random.Random(0), np.iinfo(dtype), set()
    for _ in range(20):
        terms = terms_near_a_limit(rng, dtype)
        outcomes.add(fits := limits.min <= sum(terms) <= limits.max)
        for add in ways:
            refusal = pytest.raises(Exception, match=f"overflows.*fit in {dtype}")
            with contextlib.nullcontext() if fits else refusal:
                total = add(list(map(dtype.type, terms)))
            if fits:
                assert_same(total, dtype.type(sum(terms)))
    assert outcomes == {True, False}


def three_sums(decorator, dtypes):
    """Adds up each batch, then each client's batches, and then the clients, behind a leaf."""
    batch = [fc.TensorType(dtype, [None]) for dtype in dtypes]
    same = decorator(lambda *columns: columns, *batch)

    @fc.federated_computation(clients(fc.SequenceType(batch)))
    def total(data):
        sums = fc.sequence_map(lambda x: arrays.map_structure(arrays.sum, same(*x)), data)
        return fc.federated_sum(fc.sequence_sum(sums))

    return total


@pytest.mark.parametrize(
    ("decorator", "options", "count", "path"),
    [
        (fc.tf_computation, {}, 17, "run graph"),
        (fc.tf_computation, {}, CLIENTS, "run XLA program"),
        (fc.jax.computation, {"vectorize": False}, 17, ""),
        (fc.jax.computation, {"vectorize": True}, 17, ""),
    ],
    ids=["graph", "xla", "jax", "vmap"],
)
def test_a_fused_stage_is_exact_or_names_whose_sum_overflowed(decorator, options, count, path):
    dtypes = [np.int8, np.int64, np.uint64]
    total, highs = three_sums(decorator, dtypes), [int(np.iinfo(x).max) for x in dtypes]

    def batches(client, signs):
        """Signed rows are these multiples of the greatest. One unsigned row is the greatest."""
        signed = [dtypes[at](signs) * dtypes[at](highs[at]) for at in (0, 1)]
        unsigned = np.zeros(len(signs), np.uint64)
        unsigned[0] = highs[2] * (client == 0)
        return fc.simulation.batches((*signed, unsigned), 3)

    def cohort(*first):
        return [batches(*pair) for pair in enumerate([*first, *[[0]] * (count - len(first))])]

    with contextlib.closing(LocalExecutor(**options)) as executor:
        # Partial sums overflow in a batch, over a client's batches, and over the clients.
        with fc.framework.Profile() as profile:
            found = call_on(executor, total, cohort([1, 1, -1, 1, 0, 0, -1], [1], [1], [-1], [-1]))
        assert_same(list(found), [dtype(high) for dtype, high in zip(dtypes, highs, strict=True)])
        assert path in str(profile)
        assert not any(words in str(profile) for words in ("again", "one by one"))
        for rows in ([1, 1], [1, 0, 0, 1]):
            with pytest.raises(ClientError, match="overflows") as caught:
                call_on(executor, total, cohort([0], rows))
            assert list(caught.value.failures) == ["1"]
        with pytest.raises(ComputationError, match="overflows") as caught:
            call_on(executor, total, cohort([1], [1]))
        assert not isinstance(caught.value, ClientError)


@pytest.mark.parametrize(
    ("decorator", "options"),
    [(fc.tf_computation, {}), (fc.jax.computation, {"vectorize": True})],
    ids=["graph", "vmap"],
)
@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_half_floats_do_not_stall_in_a_fused_stage(decorator, options, dtype):
    rows = [[4096, 0, 0, 1, 0, 0, -4096], [4096], *[[1]] * 14, [-4096]]
    data = [fc.simulation.batches((np.array(own, dtype),), 3) for own in rows]
    with (
        contextlib.closing(LocalExecutor(**options)) as executor,
        fc.framework.Profile() as profile,
    ):
        assert_same(call_on(executor, three_sums(decorator, [dtype]), data)[0], dtype(15))
    assert "one by one" not in str(profile)


def test_five_thousand_half_floats_add_up(executor):
    ones = np.ones(5000, np.float16)
    for add, declared in [(fc.federated_sum, clients), (fc.sequence_sum, fc.SequenceType)]:
        total = fc.federated_computation(add, declared(np.float16))
        assert_same(total(list(ones)), np.float16(5000))


@pytest.mark.parametrize(
    ("dtype", "large"), [(bfloat16, 2**8), (np.float16, 2**11), (np.float32, 2**24)]
)
def test_small_terms_after_a_large_one_are_not_lost(executor, dtype, large):
    rows = np.array([[large] * 2, *[[1, 1]] * 8], dtype)
    expected = np.full(2, large + 8, dtype)
    along = fc.federated_computation(fc.sequence_sum, fc.SequenceType((dtype, [2])))
    assert_same(along(list(rows)), expected)
    assert_same(arrays.sum(rows, 0), expected)
    assert_same(arrays.sum(tf.constant(rows), 0).numpy(), expected)


def test_complex_numbers_are_widened_too_and_never_cast_to_real_ones(executor):
    total = fc.federated_computation(fc.sequence_sum, fc.SequenceType(np.complex64))
    assert_same(total([2**24 * 1j, 1j, 1j]), np.complex64((2**24 + 2) * 1j))
    with pytest.raises(TypeError, match="real or bool tensor"):
        arrays.cast(np.complex64(1j), np.float32)


def test_a_jax_computation_refuses_a_sum_whose_overflow_it_could_not_report():
    with pytest.raises(TypeError, match="integers overflow"):
        fc.jax.computation(lambda x: arrays.sum(x), fc.TensorType(np.int32, [2]))


@pytest.mark.parametrize(("bound", "terms"), [(2**63 - 1, [2**62] * 4), (2**64 - 1, [2**63])])
def test_a_secure_sum_of_uint64_says_that_it_has_the_room_of_int64(executor, bound, terms):
    total = fc.federated_computation(
        lambda x: fc.federated_secure_sum(x, np.uint64(bound)), clients(np.uint64)
    )
    with pytest.raises(ComputationError, match=r"overflows.* int64"):
        total(terms)
