"""Time and peak memory of FedAvg on the `mlp` model, from 1,000 to 100,000 clients a round.

Each size runs in a process of its own. The clients share a small pool of random images, so their
data takes the same memory at all sizes, and loading it leaves no earlier peak to hide behind.
"""

import argparse
import json
import statistics
import time

import numpy as np
from processes import measure
from workloads import SMALL, peak_mib

import fedcontract as fc

# How many rounds are timed at each size.
ROUNDS = {1_000: 5, 10_000: 2, 100_000: 1}
POOL = 100


def train(clients_per_round: int) -> dict:
    import keras

    workload, rng = SMALL["mlp"], np.random.default_rng(0)
    pool = [
        {"x": rng.random((size, 28, 28, 1), np.float32), "y": rng.integers(0, 10, size, np.int32)}
        for size in rng.integers(*workload.examples_per_client, size=POOL)
    ]
    cohort = [
        fc.simulation.batches(pool[client % POOL], workload.batch_size)
        for client in range(clients_per_round)
    ]
    process = fc.learning.algorithms.build_weighted_fed_avg(
        lambda: fc.learning.models.from_keras_model(
            workload.keras_model(keras),
            input_spec={
                "x": fc.TensorType(np.float32, [None, 28, 28, 1]),
                "y": fc.TensorType(np.int32, [None]),
            },
            loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            metrics=[keras.metrics.SparseCategoricalAccuracy()],
        ),
        client_optimizer_fn=fc.learning.optimizers.build_sgdm(workload.learning_rate),
    )
    state, seconds = process.next(process.initialize(), cohort[:1000]).state, []
    for _ in range(ROUNDS[clients_per_round]):
        start = time.perf_counter()
        state = process.next(state, cohort).state
        seconds.append(time.perf_counter() - start)
    median = statistics.median(seconds)
    return {"clients": clients_per_round, "round_s": round(median, 3), "peak_mib": peak_mib()}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--clients", type=int, choices=ROUNDS, help="measure only this size, here")
options = parser.parse_args()
if options.clients is None:
    first, *rest = (measure("cohort_size.py", f"--clients={size}") for size in ROUNDS)
    for result in rest:
        clients, seconds, memory = (
            result[key] / first[key] for key in ("clients", "round_s", "peak_mib")
        )
        print(f"clients x{clients:.0f}: time x{seconds:.1f}, memory x{memory:.2f}")
else:
    print(json.dumps(train(options.clients)))
