"""How a run's time and memory depend on the population, the cohort and the number of rounds.

The data is random, since only its size matters here. Times that are compared take turns, because a
machine's speed drifts.
"""

import logging
import statistics

import keras
import numpy as np
import psutil

import fedcontract as fc

FEATURES, BATCH = 32, 10
models_built, graphs_built = [], []


class GraphCounter(logging.Handler):
    def emit(self, record):
        if record.getMessage().startswith(("parse:", "fuse: built")):
            graphs_built.append(record)


def model_fn():
    layers = [keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")]
    models_built.append(keras.Sequential([keras.Input((FEATURES,)), *layers]))
    return fc.learning.from_keras_model(models_built[-1], "sparse_categorical_crossentropy")


def population(clients, examples):
    random = np.random.default_rng(0)
    x = random.random((examples, FEATURES), np.float32)
    y = random.integers(10, size=examples, dtype=np.int32)
    return fc.simulation.datasets.partition((x, y), clients, "iid")


def train(data, **options):
    return fc.simulation.train(process, data, batch_size=BATCH, progress=False, **options)


def round_seconds(populations, turns, **options):
    """The median time of a round on each population, sampling and opening its clients included."""
    seconds = {clients: [] for clients in populations}
    for seed in range(turns):
        for clients, data in populations.items():
            seconds[clients] += train(data, seed=seed, **options).series("seconds").values()
    return {clients: statistics.median(times) for clients, times in seconds.items()}


def built():
    return len(models_built) + len(graphs_built)


logger = logging.getLogger("fedcontract")
logger.addHandler(GraphCounter())
logger.setLevel(logging.DEBUG)
logger.propagate = False
optimizer = fc.learning.optimizers.build_sgdm(0.1)
process = fc.learning.algorithms.build_weighted_fed_avg(model_fn, optimizer)
train(population(100, 1000), rounds=1)
at_start = built()

memory = []
train(
    population(1000, 30_000),
    rounds=200,
    clients_per_round=lambda number: 80 + 17 * number % 41,
    callbacks=[lambda _: memory.append(psutil.Process().memory_info().rss / 2**20)],
)
print(
    f"200 rounds of 80 to 120 clients: {memory[19]:.0f} MiB after round 20, {memory[-1]:.0f} MiB "
    f"at the end, ratio {memory[-1] / memory[19]:.3f}"
)

seconds = round_seconds({n: population(n, 30_000) for n in (10, 100, 1000)}, turns=4, rounds=3)
shown = ", ".join(f"{time * 1e3:.0f} ms with {clients}" for clients, time in seconds.items())
overhead = (seconds[1000] - seconds[10]) / 990 * 1e6
print(f"A round over the same 30,000 examples: {shown} clients; {overhead:.0f} µs a client")

populations = {n: population(n, 3 * n) for n in (1000, 1_000_000)}
seconds = round_seconds(populations, turns=10, rounds=20, clients_per_round=100)
small, large = seconds.values()
print(
    f"A round of 100 clients: {small * 1e3:.1f} ms out of 1,000, {large * 1e3:.1f} ms out of "
    f"1,000,000, ratio {large / small:.2f}"
)
print(f"Models built and graphs traced after the first round: {built() - at_start}")
