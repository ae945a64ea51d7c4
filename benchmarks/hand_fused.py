"""The baseline with no library in the way: `python hand_fused.py WORKLOAD`.

One TensorFlow graph call per core and round trains that core's clients and sums their updates.
It computes no metrics, checks nothing and serves these workloads only.
"""

import concurrent.futures
import os
import sys

import keras
import numpy as np
import tensorflow as tf
from workloads import SMALL, report, time_rounds

workload = SMALL[sys.argv[1]]
clients = workload.clients()
model = workload.keras_model(keras)
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
weights = [tf.constant(weight) for weight in workload.initial_weights()]
integers = tf.TensorSpec([None], tf.int32)
cores = len(os.sched_getaffinity(0))
pool = concurrent.futures.ThreadPoolExecutor(cores)


def step(local, x, y):
    with tf.GradientTape() as tape:
        tape.watch(local)
        value = loss(y, model.stateless_call(local, [], x, training=True)[0])
    return [
        w - workload.learning_rate * g
        for w, g in zip(local, tape.gradient(value, local), strict=True)
    ]


@tf.function(
    input_signature=[
        [tf.TensorSpec(w.shape) for w in weights],
        tf.TensorSpec([None, 28, 28, 1]),
        integers,
        integers,
    ]
)
def weighted_updates(start, x, y, offsets):
    total = [tf.zeros_like(w) for w in start]
    for client in tf.range(tf.size(offsets) - 1):
        tf.autograph.experimental.set_loop_options(parallel_iterations=1)
        local, first, last = start, offsets[client], offsets[client + 1]
        for begin in tf.range(first, last, workload.batch_size):
            tf.autograph.experimental.set_loop_options(parallel_iterations=1)
            end = tf.minimum(begin + workload.batch_size, last)
            local = step(local, x[begin:end], y[begin:end])
        total = [
            t + tf.cast(last - first, tf.float32) * (a - b)
            for t, a, b in zip(total, local, start, strict=True)
        ]
    return total


def run_shard(shard: list[int]):
    xs, ys = zip(*(clients[client] for client in shard), strict=True)
    offsets = np.cumsum([0, *map(len, ys)], dtype=np.int32)
    return weighted_updates(weights, np.concatenate(xs), np.concatenate(ys), offsets)


def run_round(cohort: list[int]) -> None:
    global weights
    totals = list(
        pool.map(run_shard, [cohort[core::cores] for core in range(min(cores, len(cohort)))])
    )
    examples = sum(len(clients[client][1]) for client in cohort)
    weights = [
        weight + tf.add_n(parts) / examples for weight, *parts in zip(weights, *totals, strict=True)
    ]


seconds = time_rounds(workload, run_round)
report("hand-fused", workload, seconds, workload.test_loss(weights))
