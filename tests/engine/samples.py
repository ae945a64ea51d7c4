"""The computations in `saved/`, with arguments and the results that they must give.

A new format version gets a new folder, filled by `save`. Files that are there never change.
"""

import numpy as np
import tensorflow as tf
from engine.helpers import F32, I32, clients, saved, server

import fedcontract as fc

WORDS = fc.SequenceType(tf.string)


@fc.tf_computation(WORDS, F32)
def score(words, scale):
    entries = tf.lookup.KeyValueTensorInitializer(["a", "b"], [1.0, 10.0])
    table, total = tf.lookup.StaticHashTable(entries, -1.0), tf.Variable(0.0)
    total.assign_add(words.reduce(0.0, lambda so_far, word: so_far + table.lookup(word)))
    return tf.cond(total > 0, lambda: total * scale, lambda: 0.0)


@fc.federated_computation(clients(WORDS), server(F32))
def tensorflow_leaves(words, scale):
    return fc.federated_map(score, (words, fc.federated_broadcast(scale)))


@fc.federated_computation(clients(F32))
def custom_aggregate(values):
    return fc.federated_aggregate(
        values,
        {"product": 1.0, "count": 0},
        lambda so_far, x: {"product": so_far.product * x, "count": so_far.count + 1},
        lambda a, b: {"product": a.product * b.product, "count": a.count + b.count},
        lambda total: total.product ** (1 / total.count),
    )


@fc.federated_computation(clients(fc.SequenceType((F32, [2]))), F32)
def arithmetic(data, bound):
    def clipped_mean(rows):
        clipped = fc.sequence_map(lambda row: fc.arrays.clip(row, -bound, bound), rows)
        return fc.sequence_sum(clipped) / fc.sequence_length(rows)

    return fc.federated_mean(fc.federated_map(clipped_mean, data), fc.sequence_length(data))


@fc.federated_computation(clients((I32, [2])))
def secure_sum(counts):
    return [fc.federated_secure_sum(counts, 9), fc.federated_secure_sum_bitwidth(counts, 4)]


SAMPLES = {
    "tensorflow_leaves": (tensorflow_leaves, [[["a", "b"], ["c"]], 2.0], [F32(22), F32(0)]),
    "custom_aggregate": (custom_aggregate, [[1.0, 2.0, 32.0]], F32(4)),
    "arithmetic": (arithmetic, [[[[1, -9], [2, 0]], [[9, 0]]], 3.0], F32([2, -1])),
    "secure_sum": (secure_sum, [[[1, 9], [2, 9]]], [np.array([3, 18], I32)] * 2),
}


def save(folder):
    for name, (computation, _, _) in SAMPLES.items():
        (folder / f"{name}.pb").write_bytes(saved(computation))
