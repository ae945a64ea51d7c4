"""The time of a FedAvg round on shuffled `tf.data` pipelines, against `simulation.batches`.

All forms of the data take turns in one process, round by round, because a machine's speed drifts.
A round's time includes opening its clients' data.
"""

import argparse
import functools
import statistics
import time

import keras
import numpy as np
import tensorflow as tf
from workloads import WORKLOADS

import fedcontract as fc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("workload", nargs="?", default="mlp", choices=WORKLOADS)
parser.add_argument("--rounds", type=int, default=10, help="timed rounds of each (%(default)s)")
parser.add_argument("--clients", type=int, help="in a round (the workload's number)")
parser.add_argument("--epochs", type=int, default=1, help="passes in a round (%(default)s)")
parser.add_argument("--shuffle", type=int, default=100, help="the buffer's size (%(default)s)")
parser.add_argument("--profile", action="store_true", help="show where a round's time goes")
options = parser.parse_args()
if options.rounds < 2:
    parser.error("--rounds must be at least 2")

workload = WORKLOADS[options.workload]
size, epochs = workload.batch_size, options.epochs
examples = workload.clients()[: options.clients or workload.clients_per_round]
clients = {str(at): pair for at, pair in enumerate(examples)}


def shuffled(dataset):
    return dataset.repeat(epochs).shuffle(options.shuffle, seed=1).batch(size)


def formatted(x, y):
    return tf.reshape(x, [-1, 28, 28, 1]), tf.reshape(y, [-1])


def tutorial(dataset):
    return shuffled(dataset).map(formatted).prefetch(10)


def map_first(dataset):
    return shuffled(dataset.map(lambda x, y: (tf.reshape(x, [28, 28, 1]), y))).prefetch(10)


def built(pipeline, client):
    return pipeline(tf.data.Dataset.from_tensor_slices(clients[client]))


def in_arrays(client):
    return fc.simulation.batches(clients[client], size, epochs=epochs, shuffle_seed=1)


kept = functools.cache(built)
data = fc.simulation.datasets.TestClientData(clients)
forms = {
    "simulation.batches": functools.cache(in_arrays),
    "shuffle and batch": functools.partial(kept, shuffled),
    "with map and prefetch": functools.partial(kept, tutorial),
    "with map first": functools.partial(kept, map_first),
    "built in each round": functools.partial(built, tutorial),
    "through preprocess": data.preprocess(tutorial).create_tf_dataset_for_client,
    "through preprocess, map first": data.preprocess(map_first).create_tf_dataset_for_client,
}
process = fc.learning.algorithms.build_weighted_fed_avg(
    lambda: fc.learning.models.from_keras_model(
        workload.keras_model(keras),
        input_spec=(fc.TensorType(np.float32, [None, 28, 28, 1]), fc.TensorType(np.int32, [None])),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=[keras.metrics.SparseCategoricalAccuracy()],
    ),
    fc.learning.optimizers.build_sgdm(workload.learning_rate),
)
states = dict.fromkeys(forms, process.initialize())
seconds = {name: [] for name in forms}


def run_round(name: str) -> None:
    states[name] = process.next(states[name], list(map(forms[name], clients))).state


for round_number in range(1 + options.rounds):
    for name in np.roll(list(forms), round_number):
        start = time.perf_counter()
        run_round(name)
        if round_number:  # The first round holds tracing and compilation.
            seconds[name].append(time.perf_counter() - start)

for name, times in seconds.items():
    low, ratio, high = statistics.quantiles(np.divide(times, seconds["simulation.batches"]), n=4)
    loss = workload.test_loss(list(process.get_model_weights(states[name]).trainable))
    print(
        f"{name}: median round {statistics.median(times):.4f} s, "
        f"ratio {ratio:.2f} (quartiles {low:.2f} and {high:.2f}), test loss {loss:.5f}"
    )
    if options.profile:
        with fc.framework.Profile() as profile:
            run_round(name)
        print(profile)
