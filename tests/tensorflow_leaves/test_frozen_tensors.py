"""A graph reads a frozen array where it is."""

import contextlib
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf

import fedcontract as fc

TABLE = fc.TensorType(np.float32, [2**20])


@fc.tf_computation(TABLE, np.float32)
def shifted_mean(table, shift):
    # Each of these could reuse its input's memory.
    held = tf.Variable(table)
    with tf.control_dependencies([held.assign_add(tf.fill(table.shape, shift))]):
        return tf.reduce_mean(held.read_value()) + tf.reduce_mean(tf.nn.relu(-table))


@fc.federated_computation(
    fc.FederatedType(TABLE, fc.SERVER), fc.FederatedType(np.float32, fc.CLIENTS)
)
def next_round(table, shifts):
    means = fc.federated_map(shifted_mean, (fc.federated_broadcast(table), shifts))
    return table, fc.federated_sum(means)


@pytest.mark.parametrize("fuse", [True, False])
def test_a_frozen_array_is_neither_copied_nor_changed(fuse):
    executor = fc.framework.LocalExecutor(fuse=fuse)
    with (
        contextlib.closing(executor),
        fc.framework.use_context(fc.framework.ExecutionContext(executor)),
    ):
        table, _ = next_round(np.ones(2**20, np.float32), [1, 2])
        tracemalloc.start()
        try:
            again, total = next_round(table, [1, 2])
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert again is table
    assert total == 5
    assert (table == 1).all()
    assert peak < table.nbytes
