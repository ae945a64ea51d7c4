"""A FedAvg round on Ray against the local executor's, and the bytes that reach Ray's driver.

The two take turns in one process, because a machine's speed drifts.
"""

import argparse
import contextlib
import statistics
import sys
import time
from unittest import mock

import keras
import numpy as np
from ray._private.worker import Worker
from workloads import SMALL

import fedcontract as fc

ROUNDS = 5

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("workload", nargs="?", default="mlp", choices=SMALL)
parser.add_argument("--pairs", type=int, default=15, help="how often to run each (%(default)s)")
options = parser.parse_args()
if options.pairs < 1:
    parser.error("--pairs must be at least 1")

workload = SMALL[options.workload]
batches = [fc.simulation.batches(own, workload.batch_size) for own in workload.clients()]
population = {str(n): batches[n % len(batches)] for n in range(30 * workload.clients_per_round)}


def model_fn():
    model = workload.keras_model(keras)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(loss=loss, metrics=["accuracy"])
    return model


process = fc.learning.algorithms.build_weighted_fed_avg(
    model_fn, fc.learning.optimizers.build_sgdm(workload.learning_rate)
)


def train(cohort=workload.clients_per_round, rounds=1 + ROUNDS, **arguments):
    return fc.simulation.train(
        process, population, rounds=rounds, clients_per_round=cohort, progress=False, **arguments
    )


def by_train():
    """The data is stored in the cluster once. Returns each round's seconds, and the last state."""
    history = train()
    return [record.metrics["seconds"] for record in history], history.state


def by_next():
    """The cohort's data is an argument, and so is sent in each round."""
    seconds, state = [], process.initialize()
    for round_number in range(1 + ROUNDS):
        data = [batches[client] for client in workload.cohort(round_number)]
        start = time.perf_counter()
        state = process.next(state, data).state
        seconds.append(time.perf_counter() - start)
    return seconds, state


def on(executor):
    return fc.framework.use_context(fc.framework.ExecutionContext(executor))


def compare(run, executors):
    pairs = []
    for _ in range(1 + options.pairs):
        times, states = [], []
        for executor in executors:
            with on(executor):
                seconds, state = run()
            times.append(statistics.median(seconds[1:]))
            states.append(fc.structure.flatten(state))
        if not all(map(np.array_equal, *states)):
            sys.exit("The weights differ, so the two did not do the same work.")
        pairs.append(times)
    del pairs[0]  # Actors were still starting, and building their graphs.
    ratios = [on_ray / local for on_ray, local in pairs]
    on_ray, local = map(statistics.median, zip(*pairs, strict=True))
    print(
        f"{run.__name__}: Ray {on_ray:.4f} s, local {local:.4f} s, "
        f"ratio {statistics.median(ratios):.2f} (from {min(ratios):.2f} to {max(ratios):.2f})"
    )


def driver_load(cohort):
    """The bytes of all objects that the driver gets in a second round, and its processor time."""
    received, by_round, deserialize = [], [], Worker.deserialize_objects

    def counted(worker, objects, *arguments, **keywords):
        received.extend(len(data or b"") for data, *_ in objects)
        return deserialize(worker, objects, *arguments, **keywords)

    def note(_):
        by_round.append((sum(received), time.process_time()))

    with mock.patch.object(Worker, "deserialize_objects", counted):
        train(cohort, rounds=2, callbacks=[note])
    return np.subtract(by_round[1], by_round[0])


with contextlib.closing(fc.backends.ray.RayFederatedExecutor()) as ray_executor:
    for way in (by_train, by_next):
        compare(way, [ray_executor, fc.framework.LocalExecutor()])
    print(f"the model: {sum(x.nbytes for x in workload.initial_weights()):,} bytes")
    with on(ray_executor):
        for size in (workload.clients_per_round * factor for factor in (1, 3, 10, 30)):
            count, seconds = driver_load(size)
            print(f"{size:,} clients: the driver gets {count:,.0f} bytes and works {seconds:.3f} s")
