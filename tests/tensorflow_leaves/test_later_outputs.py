"""Grappler's arithmetic pass reads an op's first output in the place of a later one."""

import numpy as np
import pytest
import tensorflow as tf

import fedcontract as fc

MATRIX = fc.TensorType(np.float32, [2, 2])
ROWS = fc.TensorType(np.float32, [None, 2])
VALUE = np.float32([[1, 2], [3, 5]])
EXPECTED = [16, 21, -4]


def later_outputs(matrix, rows):
    return tf.unstack(matrix)[1], tf.split(rows, 2, 1)[1], tf.split(2 * rows, 2, 1)[1]


def uses(row, column, doubled):
    made = tf.stack([row, row]), column * tf.ones([1, 3]), tf.reduce_max(-doubled)
    return tf.stack([tf.reduce_sum(x) for x in made])


@pytest.mark.parametrize(("fuse", "clients"), [(False, 1), (True, 1), (True, 200)])
def test_a_leaf_reads_the_right_output(fuse, clients, at_clients):
    leaf = fc.tf_computation(lambda *both: uses(*later_outputs(*both)), MATRIX, ROWS)
    executor = fc.framework.LocalExecutor(fuse=fuse)
    with fc.framework.use_context(fc.framework.ExecutionContext(executor)):
        found = at_clients(leaf)([(VALUE, VALUE)] * clients)
    executor.close()
    np.testing.assert_array_equal(found, [EXPECTED] * clients)


@pytest.mark.parametrize("clients", [1, 16])
def test_the_steps_in_a_dataset_read_the_right_outputs_of_a_leaf(clients, fused):
    first = fc.tf_computation(later_outputs, MATRIX, ROWS)
    second = fc.tf_computation(uses, first.type_signature.result)
    only = fc.tf_computation(
        lambda data: next(iter(data)),
        fc.SequenceType((second.type_signature.result, np.float32)),
    )

    def steps(both):
        return second(first(both)), 1 + fc.arrays.max(-first(both[0], 3 * both[1])[1])

    run = fc.federated_computation(
        lambda data: fc.federated_map(lambda own: only(fc.sequence_map(steps, own)), data),
        fc.FederatedType(fc.SequenceType((MATRIX, ROWS)), fc.CLIENTS),
    )
    found = fused(run, [[(VALUE, VALUE)]] * clients)
    np.testing.assert_array_equal([[*x, y] for x, y in found], [[*EXPECTED, -5]] * clients)


def test_a_leafs_own_loop_over_a_dataset_reads_the_right_output():
    leaf = fc.tf_computation(
        lambda data: data.reduce(tf.zeros(3), lambda x, both: x + uses(*later_outputs(*both))),
        fc.SequenceType((MATRIX, ROWS)),
    )
    np.testing.assert_array_equal(leaf([(VALUE, VALUE)]), EXPECTED)
