"""The time of a FedAvg round with privacy, or with a local last layer, against a plain one.

All variants run in one process and take turns, round by round, because a machine's speed drifts.
"""

import argparse
import statistics
import time

import keras
import numpy as np
from workloads import SMALL

import fedcontract as fc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("workload", nargs="?", default="mlp", choices=SMALL)
parser.add_argument("--rounds", type=int, default=30, help="timed rounds of each (%(default)s)")
options = parser.parse_args()
if options.rounds < 2:
    parser.error("--rounds must be at least 2")

workload = SMALL[options.workload]
datasets = [fc.simulation.batches(examples, workload.batch_size) for examples in workload.clients()]
Private, clients = fc.aggregators.DifferentiallyPrivateFactory, workload.clients_per_round
aggregators = {
    "plain": None,
    "gaussian_fixed": Private.gaussian_fixed(0.5, clients, clip=0.1),
    "gaussian_adaptive": Private.gaussian_adaptive(0.5, clients),
}


def model_fn():
    model = workload.keras_model(keras)
    model.layers[-1].name = "last"
    return fc.learning.models.from_keras_model(
        model,
        input_spec=(fc.TensorType(np.float32, [None, 28, 28, 1]), fc.TensorType(np.int32, [None])),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=[keras.metrics.SparseCategoricalAccuracy()],
    )


processes = {
    name: fc.learning.algorithms.build_unweighted_fed_avg(
        model_fn,
        fc.learning.optimizers.build_sgdm(workload.learning_rate),
        model_aggregator=aggregator,
    )
    for name, aggregator in aggregators.items()
}
processes["local_last_layer"] = fc.learning.algorithms.build_personalized_fed_avg(
    model_fn,
    fc.learning.optimizers.build_sgdm(workload.learning_rate),
    local_layers="last",
    client_weighting=fc.learning.ClientWeighting.UNIFORM,
)
client_states = fc.learning.ClientStates(processes["local_last_layer"])
states = {name: process.initialize() for name, process in processes.items()}
seconds = {name: [] for name in processes}
for round_number in range(1 + options.rounds):
    cohort = {client: datasets[client] for client in workload.cohort(round_number)}
    for name in np.roll(list(processes), round_number):
        start = time.perf_counter()
        if processes[name].initialize_client is None:
            states[name] = processes[name].next(states[name], cohort).state
        else:
            output = processes[name].next(states[name], cohort, client_states.of(cohort))
            states[name] = output.state
            client_states.update(output.client_states)
        if round_number:  # The first round holds tracing and compilation.
            seconds[name].append(time.perf_counter() - start)

for name, times in seconds.items():
    low, ratio, high = statistics.quantiles(np.divide(times, seconds["plain"]), n=4)
    loss = workload.test_loss(list(processes[name].get_model_weights(states[name]).trainable))
    print(
        f"{name}: median round {statistics.median(times):.4f} s, "
        f"ratio {ratio:.2f} (quartiles {low:.2f} and {high:.2f}), test loss {loss:.3f}"
    )
