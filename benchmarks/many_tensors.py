"""What building a process costs: the time for a model of many tensors, and the memory it leaves.

Usage: many_tensors.py time|memory keras|torch|jax [--optimizer adam] [--clients 64]

Times are processor times, taken after a small model has loaded all code. XLA compiles a round of
64 Keras clients, and not one of 4.
"""

import argparse
import gc
import itertools
import time

import numpy as np
import psutil

import fedcontract as fc

FEATURES = 8
BATCH = (fc.TensorType(np.float32, [None, FEATURES]),) * 2
OPTIMIZERS = {"sgd": fc.learning.optimizers.build_sgdm, "adam": fc.learning.optimizers.build_adam}


def keras_model(widths):
    import keras

    def model_fn():
        layers = [keras.layers.Dense(width, "tanh") for width in widths[1:]]
        model = keras.Sequential([keras.Input(widths[:1]), *layers])
        return fc.learning.models.from_keras_model(model, "mse", BATCH)

    return model_fn


def torch_model(widths):
    from torch import nn

    layers = [x for sizes in itertools.pairwise(widths) for x in (nn.Linear(*sizes), nn.Tanh())]
    module = nn.Sequential(*layers)
    return fc.learning.models.from_torch_model(module, loss=nn.MSELoss(), input_spec=BATCH)


def jax_model(widths):
    import jax.numpy as jnp

    def loss(params, batch):
        x, y = batch
        for kernel, bias in params:
            x = jnp.tanh(x @ kernel + bias)
        return ((x - y) ** 2).mean(-1)

    params = [
        (np.eye(*sizes, dtype=np.float32), np.zeros(sizes[1], np.float32))
        for sizes in itertools.pairwise(widths)
    ]
    return fc.learning.models.JaxModel(loss, params, BATCH)


def first_round(widths, rate=0.01):
    """The seconds to build FedAvg for dense layers of these widths, and to run its first round."""
    start = time.process_time()
    model = MODELS[options.framework](widths)
    optimizer = OPTIMIZERS[options.optimizer](rate)
    process = fc.learning.algorithms.build_weighted_fed_avg(model, optimizer)
    built = time.process_time()
    process.next(process.initialize(), clients)
    return built - start, time.process_time() - built


def measure_time():
    first_round([FEATURES] * 3)
    totals = []
    for tensors in 100, 1000:
        gc.collect()
        build, run = first_round([FEATURES] * (tensors // 2 + 1))
        totals.append(build + run)
        print(f"{tensors} tensors: {build:.1f} s to build, {run:.1f} s for the first round")
    print(f"Ten times the tensors take {totals[1] / totals[0]:.1f} times as long")


def measure_memory():
    memory = []
    for number in range(60):
        first_round([FEATURES, FEATURES + number, FEATURES], rate=0.01 + number / 1000)
        gc.collect()
        memory.append(psutil.Process().memory_info().rss / 2**20)
    # The allocator holds back tens of MiB after some processes and not after others.
    first, last = min(memory[:10]), min(memory[50:])
    print(f"50 discarded processes later: from {first:.0f} to {last:.0f} MiB")


MODELS = {"keras": keras_model, "torch": torch_model, "jax": jax_model}
MEASURES = {"time": measure_time, "memory": measure_memory}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("measure", choices=MEASURES)
parser.add_argument("framework", choices=MODELS)
parser.add_argument("--optimizer", choices=OPTIMIZERS, default="sgd")
parser.add_argument("--clients", type=int, default=4)
options = parser.parse_args()
examples = np.random.default_rng(0).normal(size=(options.clients, 2, 16, FEATURES))
clients = [fc.simulation.batches(tuple(np.float32(own)), 8) for own in examples]
MEASURES[options.measure]()
