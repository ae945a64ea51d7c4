"""Each way to hold the clients' data runs as one graph, and agrees with the reference executor."""

import gc

import numpy as np
import pytest
import tensorflow as tf

import fedcontract as fc

CLIENTS = range(17)
VECTOR = fc.TensorType(np.int32, [None])
BATCH = {"y": VECTOR, "x": fc.TensorType(np.float32, [None, 2])}


def over_clients(function, *members):
    return fc.federated_computation(function, *(fc.FederatedType(x, fc.CLIENTS) for x in members))


@pytest.fixture
def agrees(fused):
    def check(computation, *args):
        context = fc.framework.ExecutionContext(fc.framework.ReferenceExecutor(), seed=0)
        with fc.framework.use_context(context):
            expected = computation(*args)
        np.testing.assert_equal(fused(computation, *args), expected)

    return check


def arrays_of(client):
    rows = np.arange(client % 6, dtype=np.int32) + client
    return {"x": np.stack([rows, -2 * rows], 1).astype(np.float32), "y": rows}


def as_dataset(arrays):
    return tf.data.Dataset.from_tensor_slices(arrays).batch(2)


def as_list(arrays):
    starts = range(0, len(arrays["y"]), 2)
    return [{key: rows[at : at + 2] for key, rows in arrays.items()} for at in starts]


def as_batches(arrays):
    return fc.simulation.batches(arrays, 2, epochs=2, shuffle_seed=0)


@pytest.fixture(params=[as_list, as_dataset, as_batches])
def sequences(request):
    return [request.param(arrays_of(client)) for client in CLIENTS]


@fc.tf_computation(BATCH)
def score(batch):
    return tf.reduce_sum(batch["y"]) + tf.cast(tf.reduce_sum(batch["x"]), tf.int32)


@fc.tf_computation(np.int32, np.int32)
def in_order(so_far, number):
    return 3 * so_far + number


@pytest.mark.parametrize(
    ("member", "make"),
    [
        (fc.TensorType(np.int32, [2]), lambda n: [n, -n]),
        (VECTOR, lambda n: list(range(n % 4))),
        (np.bool_, lambda n: n % 3 == 0),
        (np.str_, lambda n: "é" * n),
        (fc.TensorType(np.str_, [None]), lambda n: ["a\0"] * (n % 3)),
    ],
    ids=["stacked", "ragged", "bool", "string", "ragged strings"],
)
def test_tensors_go_in_and_come_out_for_each_client(member, make, agrees, at_clients):
    leaf = fc.tf_computation(lambda x: (tf.stack([x, x]), tf.size(x)), member)
    agrees(at_clients(leaf), [make(n) for n in CLIENTS])


def test_sequences_are_mapped_and_reduced(sequences, agrees):
    def run(data):
        scores = fc.sequence_map(lambda x: x + 1, fc.sequence_map(score, data))
        reduced = fc.sequence_reduce(scores, 0, in_order)
        return reduced, fc.federated_sum(fc.sequence_length(data))

    agrees(over_clients(run, fc.SequenceType(BATCH)), sequences)


def test_leaves_take_and_make_datasets(sequences, agrees):
    labels = fc.tf_computation(lambda data: data.flat_map(rows_of_y), fc.SequenceType(BATCH))
    total = fc.tf_computation(lambda data: data.reduce(0, in_order), fc.SequenceType(np.int32))

    def run(data):
        return (
            fc.sequence_reduce(fc.federated_map(labels, data), 0, in_order),
            fc.federated_map(total, fc.sequence_map(score, data)),
        )

    agrees(over_clients(run, fc.SequenceType(BATCH)), sequences)


def rows_of_y(batch):
    return tf.data.Dataset.from_tensor_slices(batch["y"])


def test_a_broadcast_sequence_is_read_by_every_client(sequences, agrees):
    @fc.federated_computation(
        fc.FederatedType(fc.SequenceType(BATCH), fc.SERVER), fc.FederatedType(np.int32, fc.CLIENTS)
    )
    def run(shared, starts):
        return fc.federated_map(
            lambda data, start: fc.sequence_reduce(fc.sequence_map(score, data), start, in_order),
            (fc.federated_broadcast(shared), starts),
        )

    agrees(run, sequences[5], list(CLIENTS))


def test_an_accumulator_may_grow(agrees):
    join = fc.tf_computation(lambda left, right: tf.concat([left, right], 0), VECTOR, VECTOR)
    same = fc.tf_computation(lambda x: x, VECTOR)
    run = over_clients(
        lambda x: fc.federated_aggregate(x, np.zeros(0, np.int32), join, join, same), VECTOR
    )
    agrees(run, [[n] * (n % 3) for n in CLIENTS])


def test_built_in_aggregates_are_folded_in_the_graph(agrees):
    def run(numbers):
        numbers = fc.federated_map(in_order, (numbers, numbers))
        return [
            fc.federated_secure_sum(numbers, 100),
            fc.federated_secure_sum_bitwidth(numbers, 7),
            fc.federated_min(numbers),
            fc.federated_max(numbers),
        ]

    agrees(over_clients(run, np.int32), list(CLIENTS))


def test_selected_slices_are_reduced_at_the_clients(agrees):
    def run(keys):
        slices = fc.federated_select(
            keys,
            fc.federated_value(4, fc.SERVER),
            fc.federated_value(np.arange(10, 15, dtype=np.int32), fc.SERVER),
            fc.tf_computation(lambda table, key: table[key], VECTOR, np.int32),
        )
        return fc.sequence_reduce(slices, 0, in_order)

    agrees(over_clients(run, fc.TensorType(np.int32, [2])), [[n % 5, n % 3] for n in CLIENTS])


def test_clients_may_hold_their_sequences_in_different_ways(agrees):
    ways = [as_list, as_dataset, as_batches]
    run = over_clients(
        lambda data: fc.sequence_sum(fc.sequence_map(score, data)), fc.SequenceType(BATCH)
    )
    agrees(run, [ways[client % 3](arrays_of(client)) for client in CLIENTS])


def test_a_clients_dataset_may_come_from_a_generator(agrees):
    data = tf.data.Dataset.from_generator(
        lambda: [1, 2], output_signature=tf.TensorSpec([], tf.int32)
    )
    run = over_clients(lambda x: fc.sequence_reduce(x, 0, in_order), fc.SequenceType(np.int32))
    agrees(run, [data, data])


def test_a_new_cohort_needs_no_new_graph(sequences, fused, fusion_log):
    run = over_clients(
        lambda data: fc.federated_sum(fc.sequence_sum(fc.sequence_map(score, data))),
        fc.SequenceType(BATCH),
    )
    once = fused(run, sequences)
    assert fused(run, sequences * 3) == 3 * once
    assert fused(run, sequences[:1]) == 0
    assert len(fusion_log()) == 1


def test_graphs_are_freed_with_their_computation(at_clients):
    def graphs_after_running(step):
        leaf = fc.tf_computation(lambda x: tf.cond(x > 0, lambda: x + step, lambda: x), np.int32)
        executor = fc.framework.LocalExecutor()
        with fc.framework.use_context(fc.framework.ExecutionContext(executor)):
            assert at_clients(leaf)([1]) == [1 + step]
        executor.close()  # A thread holds its last chunk for a moment after giving the result.
        del leaf
        while gc.collect():
            pass
        return sum(issubclass(type(x), tf.Graph) for x in gc.get_objects())

    assert graphs_after_running(1) >= graphs_after_running(2)
