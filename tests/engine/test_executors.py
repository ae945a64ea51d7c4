"""Clients, failures, isolation and repeatability."""

import random

import numpy as np
import pytest
import tensorflow as tf
from engine.helpers import F32, I32, assert_same, clients, run_on, server
from ml_dtypes import bfloat16

import fedcontract as fc
from fedcontract.framework import ClientError, ComputationError, LocalExecutor
from fedcontract.tracing.context import current_context

VECTOR = fc.TensorType(F32, [3])


@fc.tf_computation(F32)
def checked_root(x):
    return tf.debugging.check_numerics(tf.sqrt(x), "no root")


@fc.federated_computation(clients(F32), clients(F32))
def differences(a, b):
    return fc.federated_map(lambda a, b: a - b, (a, b))


def test_clients_in_mappings_are_matched_and_returned_by_id(executor):
    assert differences({"x": 5, 7: 1}, {7: 1, "x": 2}) == {"x": 3, 7: 0}
    assert differences({b"\xff": 1}, [1]) == {b"\xff": 0}
    assert differences({}, {}) == {}


@pytest.mark.parametrize(
    ("a", "b", "error", "message"),
    [
        ([1, 2], [1], ValueError, "2 clients, but .?b has 1"),
        ({"x": 1}, {"y": 1}, ValueError, "Client 'x' is in one argument"),
        ({1: 1, "1": 1}, [1, 1], ValueError, "same id"),
        ({"x": 1}, {"x": "one"}, TypeError, r"at b\[client 'x'\]"),
        (1.0, [1], TypeError, "a value for each client"),
        ({1.0}, [1], TypeError, "a value for each client"),
    ],
)
def test_cohorts_that_do_not_fit_are_refused(a, b, error, message):
    with pytest.raises(error, match=message):
        differences(a, b)


def test_a_dict_of_columns_is_not_taken_for_a_mapping_of_clients():
    total = fc.federated_computation(fc.federated_sum, clients({"x": F32, "y": F32}))
    with pytest.raises(TypeError, match="one client's fields"):
        total({"x": [1, 2], "y": [3, 4]})


def test_masked_entries_are_not_read_as_data():
    with pytest.raises(TypeError, match="masked entries"):
        differences(np.ma.array([1.0, 2.0], mask=[False, True]), [0, 0])


def test_a_failing_client_is_named_with_the_step_and_the_line(executor):
    total = fc.federated_computation(
        lambda x: fc.federated_sum(fc.federated_map(checked_root, x)), clients(F32)
    )
    cohort = {f"site{n}": -1.0 if n in (11, 30) else 4.0 for n in range(40)}
    with pytest.raises(ClientError) as caught:
        total(cohort)
    message = str(caught.value)
    assert list(caught.value.failures) == ["site11", "site30"]
    assert message.startswith("Client 'site11' failed. In lambda > federated_map > checked_root")
    assert 'check_numerics(tf.sqrt(x), "no root")' in message
    assert "fc.federated_map(checked_root, x)" in message
    assert total([4.0, 9.0]) == 5


def test_failing_arithmetic_names_the_client_and_the_line(executor):
    share = fc.federated_computation(lambda x: fc.federated_map(lambda n: 6 // n, x), clients(I32))
    with pytest.raises(ClientError, match=r"(?s)Client '1'.*ZeroDivisionError.*6 // n"):
        share([1, 0])


def test_a_failure_at_the_server_blames_no_client(executor):
    root = fc.federated_computation(lambda x: fc.federated_map(checked_root, x), server(F32))
    with pytest.raises(ComputationError, match="no root") as caught:
        root(-1.0)
    assert not isinstance(caught.value, ClientError)


@pytest.mark.parametrize(("dtype", "bits", "count"), [(I32, 31, 2), (np.int64, 62, 5)])
def test_a_secure_sum_never_wraps_around(executor, dtype, bits, count):
    total = fc.federated_computation(
        lambda x: fc.federated_secure_sum_bitwidth(x, bits), clients(dtype)
    )
    for cohort in (count, 8 * count + 1):
        with pytest.raises(ComputationError, match="does not fit"):
            total([2**bits - 1] * cohort)


@pytest.mark.parametrize("dtype", [bfloat16, np.float16, F32, np.float64, np.complex64])
def test_a_mean_keeps_its_dtype_and_does_not_overflow_on_the_way(executor, dtype):
    @fc.federated_computation(clients(dtype), clients(I32))
    def means(values, weights):
        return fc.federated_mean(values), fc.federated_mean(values, weights)

    assert_same(means([1000, 2000] * 50, [1, 3] * 50), (dtype(1500), dtype(1750)))


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.uint64, bfloat16, np.float16, np.float64])
def test_aggregates_after_a_leaf_work_in_any_real_dtype(executor, dtype):
    @fc.federated_computation(clients(dtype))
    def summary(values):
        values = fc.federated_map(fc.tf_computation(tf.identity, dtype), values)
        return fc.federated_min(values), fc.federated_max(values), fc.federated_sum(values)

    assert_same(summary(range(1, 16)), (dtype(1), dtype(15), dtype(120)))


def test_results_and_constants_share_no_memory(executor):
    constant, given = np.ones(3, F32), np.ones(3, F32)

    @fc.federated_computation(server(VECTOR), clients(VECTOR), fc.SequenceType(VECTOR))
    def echo(a, b, c):
        return a, fc.federated_broadcast(a), b, fc.federated_max(b), c, constant, constant

    constant += 1
    for _ in range(2):
        for leaf in fc.structure.flatten(echo(given, [given, given], [given])):
            assert_same(leaf, np.ones(3, F32))
            leaf += 1
    assert_same(given, np.ones(3, F32))


product = fc.tf_computation(lambda a, b: a * b, VECTOR, VECTOR)
jitter = fc.tf_computation(lambda x: x + tf.random.normal([3]), VECTOR)


@fc.federated_computation(clients(VECTOR), clients(VECTOR))
def mean_product(a, b):
    return fc.federated_mean(fc.federated_map(product, (a, b)))


@fc.federated_computation(clients(VECTOR))
def noisy_sum(x):
    noisy = fc.federated_map(jitter, x)
    return fc.federated_sum(noisy), noisy


@pytest.mark.parametrize("count", [1, 99, 100, 101, 1000])
def test_two_client_inputs_match_numpy_at_any_cohort_size(executor, count):
    a, b = np.random.default_rng(count).random((2, count, 3), F32)
    assert_same(mean_product(a, b), (a * b).mean(0), 1e-5)


class Shuffling(fc.framework.CompilingExecutor):
    """Finishes the chunks in a random order."""

    def run_stage(self, work):
        chunks = list(enumerate(work.chunks()))
        random.Random(0).shuffle(chunks)
        results = {index: chunk.run() for index, chunk in chunks}
        return work.merge(results[index] for index in sorted(results))


def test_results_are_bit_identical_whatever_the_workers_and_their_order():
    values = np.random.default_rng(0).lognormal(0, 3, (300, 3))
    first, *others = (
        run_on(executor, noisy_sum, values)
        for executor in (LocalExecutor(workers=1), LocalExecutor(workers=4), Shuffling())
    )
    for other in others:
        assert_same(other, first)
    assert not np.array_equal(run_on(LocalExecutor(), noisy_sum, values, seed=1)[1], first[1])


def test_a_random_value_is_drawn_once_however_often_it_is_used(executor):
    total, each = noisy_sum(np.zeros((20, 3)))
    assert_same(total, np.sum(each, 0), 1e-5)


def test_a_clients_seed_follows_its_id(executor):
    seeds = fc.federated_computation(
        lambda seed, _: fc.federated_client_seeds(seed), server(np.int64), clients(I32)
    )
    both = seeds(1, {"a": 0, "b": 0})
    assert both["a"] != both["b"] == seeds(1, {"b": 0})["b"] != seeds(2, {"b": 0})["b"]


@pytest.mark.parametrize(
    "choose",
    [
        fc.backends.native.set_local_execution_context,
        fc.backends.native.set_sync_local_cpp_execution_context,
        fc.backends.reference.set_reference_context,
    ],
)
def test_a_backend_sets_the_default_number_of_clients(choose):
    count = fc.federated_computation(lambda: fc.federated_sum(fc.federated_value(1, fc.CLIENTS)))
    before = current_context()
    try:
        choose(default_num_clients=3)
        assert count() == 3
    finally:
        fc.framework.set_default_context(before)


def test_the_four_methods_of_an_executor_compose(executor):
    declared = fc.TensorType(I32)
    pair = executor.create_struct([executor.create_value(I32(n), declared) for n in (1, 2)])
    second = executor.create_selection(pair, 1)
    assert (second.compute(), second.type_signature) == (2, declared)


def test_an_executor_in_place_of_a_context_is_refused():
    with (
        pytest.raises(TypeError, match=r"pass ExecutionContext\(executor\)"),
        fc.framework.use_context(fc.framework.ReferenceExecutor()),
    ):
        pass


def test_a_stage_whose_results_are_not_merged_is_refused():
    class Unmerged(fc.framework.CompilingExecutor):
        def run_stage(self, work):
            return [chunk.run() for chunk in work.chunks()]

    total = fc.federated_computation(fc.federated_sum, fc.FederatedType(I32, fc.CLIENTS))
    with (
        fc.framework.use_context(fc.framework.ExecutionContext(Unmerged())),
        pytest.raises(TypeError, match=r"from Unmerged\.run_stage but got list"),
    ):
        total([1, 2])
