"""The baseline for a GPU, with no library: `python hand_vmapped.py WORKLOAD [--resident]`.

A whole cohort trains at once, in one JAX call, on batches that are padded and masked. With
`--resident`, all clients' data stays on the device; without, each round sends its cohort's.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from workloads import SMALL, report, time_rounds

workload = SMALL[sys.argv[1]]
resident = "--resident" in sys.argv
batch = workload.batch_size
steps = -(-(workload.examples_per_client[1] - 1) // batch)


def padded(array: np.ndarray) -> np.ndarray:
    filler = np.zeros((steps * batch - len(array), *array.shape[1:]), array.dtype)
    return np.concatenate([array, filler]).reshape(steps, batch, *array.shape[1:])


def loss(weights, x, y, mask):
    pairs = list(zip(weights[::2], weights[1::2], strict=True))
    if workload.name == "cnn":
        for kernel, bias in pairs[:2]:
            x = jax.lax.conv_general_dilated(
                x, kernel, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
            )
            x = jax.nn.relu(x + bias)
        x = jax.lax.reduce_window(
            x, -float("inf"), jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID"
        )
        pairs = pairs[2:]
    x = x.reshape(len(x), -1)
    for kernel, bias in pairs[:-1]:
        x = jax.nn.relu(x @ kernel + bias)
    scores = jax.nn.log_softmax(x @ pairs[-1][0] + pairs[-1][1])
    return -(jnp.take_along_axis(scores, y[:, None], 1)[:, 0] * mask).sum() / jnp.maximum(
        mask.sum(), 1
    )


def train(start, batches):
    def step(local, one):
        return [
            w - workload.learning_rate * g
            for w, g in zip(local, jax.grad(loss)(local, *one), strict=True)
        ], None

    return jax.lax.scan(step, start, batches)[0]


@jax.jit
def average(start, data, picks=None):
    if picks is not None:
        data = [part[picks] for part in data]
    counts = data[2].sum((1, 2))
    trained = jax.vmap(train, (None, 0))(start, data)
    return [
        w + jnp.tensordot(counts / counts.sum(), t - w, 1)
        for w, t in zip(start, trained, strict=True)
    ]


clients = [(x, y, np.ones(len(y), np.float32)) for x, y in workload.clients()]
data = [np.stack([padded(array) for array in part]) for part in zip(*clients, strict=True)]
data = jax.device_put(data) if resident else data
weights = jax.device_put(workload.initial_weights())


def run_round(cohort: list[int]) -> None:
    global weights
    picks = np.array(cohort)
    weights = (
        average(weights, data, picks)
        if resident
        else average(weights, [part[picks] for part in data])
    )
    jax.block_until_ready(weights)


seconds = time_rounds(workload, run_round)
report(
    f"hand-vmapped {jax.default_backend()}{' resident' * resident}",
    workload,
    seconds,
    workload.test_loss(weights),
)
