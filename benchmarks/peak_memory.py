"""Peak memory of FedAvg on the `mlp` model, with 1,000 and with 10,000 clients a round.

Each size runs in a process of its own. The clients share a small pool of random images, so their
data takes the same memory in both, and loading it leaves no earlier peak to hide behind.
"""

import argparse
import json

import numpy as np
from processes import measure
from workloads import WORKLOADS, peak_mib

import fedcontract as fc

SIZES = (1_000, 10_000)
POOL, ROUNDS = 100, 3


def train(clients_per_round: int) -> dict:
    import keras

    workload, rng = WORKLOADS["mlp"], np.random.default_rng(0)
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
    state, before = process.initialize(), peak_mib()
    for _ in range(ROUNDS):
        state = process.next(state, cohort).state
    return {"clients": clients_per_round, "before_rounds_mib": before, "peak_mib": peak_mib()}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--clients", type=int, help="measure only this size, in this process")
options = parser.parse_args()
if options.clients is None:
    small, large = (measure("peak_memory.py", f"--clients={size}") for size in SIZES)
    print(f"ratio {large['peak_mib'] / small['peak_mib']:.2f}")
else:
    print(json.dumps(train(options.clients)))
