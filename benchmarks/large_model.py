"""How far FedAvg on a model of 200 MB raises the peak memory, with 4 clients and 2 workers.

The rise counts from before the model is built to the end of the last round, so it includes the
framework's own copy of the model. Each case runs in a process of its own.
"""

import argparse
import gc
import itertools
import json
import math
import time

import numpy as np
import psutil
from processes import measure
from workloads import peak_mib

import fedcontract as fc

CLIENTS, WORKERS, BATCHES, BATCH_SIZE, ROUNDS = 4, 2, 3, 2, 3


def keras_model(width: int, layers: int, spec: tuple) -> object:
    import keras

    def model_fn() -> object:
        dense = [keras.layers.Dense(width, use_bias=False) for _ in range(layers)]
        model = keras.Sequential([keras.Input([width]), *dense])
        return fc.learning.models.from_keras_model(model, "mse", spec)

    return model_fn


def torch_model(width: int, layers: int, spec: tuple) -> object:
    import torch

    def model_fn() -> object:
        linear = [torch.nn.Linear(width, width, bias=False) for _ in range(layers)]
        module, loss = torch.nn.Sequential(*linear), torch.nn.MSELoss()
        return fc.learning.models.from_torch_model(module, loss=loss, input_spec=spec)

    return model_fn


def jax_model(width: int, layers: int, spec: tuple) -> object:
    import jax

    def loss_fn(params: list, batch: tuple) -> object:
        x, y = batch
        for kernel in params:
            x = x @ kernel
        return ((x - y) ** 2).mean()

    def model_fn() -> object:
        first = jax.nn.initializers.glorot_uniform()
        params = [first(key, (width, width)) for key in jax.random.split(jax.random.key(0), layers)]
        return fc.learning.models.JaxModel(loss_fn, params, spec)

    return model_fn


MODELS = {"keras": keras_model, "torch": torch_model, "jax": jax_model}


def train(framework: str, width: int, layers: int, loop: str) -> None:
    spec = (fc.TensorType(np.float32, [None, width]),) * 2
    x = np.random.default_rng(0).standard_normal((BATCHES * BATCH_SIZE, width), np.float32)
    data = {str(client): fc.simulation.batches((x, x), BATCH_SIZE) for client in range(CLIENTS)}
    process = fc.learning.algorithms.build_weighted_fed_avg(
        MODELS[framework](width, layers, spec), fc.learning.optimizers.build_sgdm(0.001)
    )
    if loop == "train":
        fc.simulation.train(process, data, rounds=ROUNDS, progress=False)
        return
    state = process.initialize()
    for _ in range(ROUNDS):
        state = process.next(state, data).state


def run(framework: str, layers: int, loop: str, megabytes: int) -> dict[str, object]:
    fc.framework.set_default_executor(fc.framework.LocalExecutor(workers=WORKERS))
    train(framework, 8, 1, loop)  # The framework's code and threads are no part of the rise.
    width = math.isqrt(megabytes * 10**6 // (4 * layers))
    gc.collect()
    before, start = psutil.Process().memory_info().rss // 2**20, time.process_time()
    train(framework, width, layers, loop)
    rise = peak_mib() - before
    return {
        "framework": framework,
        "tensors": layers,
        "loop": loop,
        "rise_mib": rise,
        "times_the_model": round(rise * 2**20 / (4 * layers * width**2), 2),
        "cpu_seconds": round(time.process_time() - start, 1),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", nargs="?", choices=MODELS, help="run one case in this process")
    parser.add_argument("--tensors", type=int, default=1)
    parser.add_argument("--loop", choices=["next", "train"], default="next")
    parser.add_argument("--megabytes", type=int, default=200)
    given = parser.parse_args()
    if given.framework:
        print(json.dumps(run(given.framework, given.tensors, given.loop, given.megabytes)))
    else:
        for name, tensors, loop in itertools.product(MODELS, ("1", "50"), ("next", "train")):
            size = f"--megabytes={given.megabytes}"
            measure("large_model.py", name, "--tensors", tensors, "--loop", loop, size)
