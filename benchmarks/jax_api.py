"""FedAvg on a JAX model: `python jax_api.py WORKLOAD [--vectorize] [--no-metrics]`.

On a GPU, clients train at once with `vmap`. `--vectorize` selects that path on a CPU too.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from workloads import SMALL, report, time_rounds

import fedcontract as fc

workload = SMALL[sys.argv[1]]
vectorize = "--vectorize" in sys.argv or None


def loss_fn(weights, batch):
    (x, y), pairs = batch, list(zip(weights[::2], weights[1::2], strict=True))
    if workload.name == "cnn":
        axes = ("NHWC", "HWIO", "NHWC")
        for kernel, bias in pairs[:2]:
            x = jax.lax.conv_general_dilated(x, kernel, (1, 1), "VALID", dimension_numbers=axes)
            x = jax.nn.relu(x + bias)
        x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        pairs = pairs[2:]
    x = x.reshape(x.shape[0], -1)
    for kernel, bias in pairs[:-1]:
        x = jax.nn.relu(x @ kernel + bias)
    scores = jax.nn.log_softmax(x @ pairs[-1][0] + pairs[-1][1])
    metrics = {} if "--no-metrics" in sys.argv else {"accuracy": scores.argmax(1) == y}
    return -jnp.take_along_axis(scores, y[:, None], 1).mean(), metrics


fc.framework.set_default_executor(fc.framework.LocalExecutor(vectorize=vectorize))
spec = fc.TensorType(np.float32, [None, 28, 28, 1]), fc.TensorType(np.int32, [None])
process = fc.learning.algorithms.build_weighted_fed_avg(
    fc.learning.models.JaxModel(loss_fn, workload.initial_weights(), spec),
    fc.learning.optimizers.build_sgdm(workload.learning_rate),
)
datasets = [fc.simulation.batches(own, workload.batch_size) for own in workload.clients()]
state = process.initialize()


def run_round(cohort: list[int]) -> None:
    global state
    state = process.next(state, [datasets[client] for client in cohort]).state


seconds = time_rounds(workload, run_round)
name = f"fedcontract jax {jax.default_backend()}{' vectorized' * bool(vectorize)}"
report(name, workload, seconds, workload.test_loss(process.get_model_weights(state).trainable))
