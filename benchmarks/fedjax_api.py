"""FedAvg in FedJAX: `python fedjax_api.py WORKLOAD`."""

import sys

import fedjax
import jax
import jax.numpy as jnp
from workloads import SMALL, report, time_rounds

workload = SMALL[sys.argv[1]]


def logits_of(weights, x):
    *hidden, last = zip(weights[::2], weights[1::2], strict=True)
    if convolutions := [pair for pair in hidden if pair[0].ndim == 4]:
        axes, window = ("NHWC", "HWIO", "NHWC"), (1, 2, 2, 1)
        for kernel, bias in convolutions:
            x = jax.lax.conv_general_dilated(x, kernel, (1, 1), "VALID", dimension_numbers=axes)
            x = jax.nn.relu(x + bias)
        x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, window, "VALID")
    x = x.reshape(len(x), -1)
    for kernel, bias in hidden[len(convolutions) :]:
        x = jax.nn.relu(x @ kernel + bias)
    return x @ last[0] + last[1]


def loss(weights, batch, _key):
    scores = jax.nn.log_softmax(logits_of(weights, batch["x"]))
    losses = -jnp.take_along_axis(scores, batch["y"][:, None], 1)[:, 0]
    return jnp.average(losses, weights=batch["__mask__"])


class Unshuffled(fedjax.ClientDataset):
    """FedJAX would shuffle and fill each batch, which is other work than the rest do."""

    def shuffle_repeat_batch(self, _hparams):
        return self.padded_batch(batch_size=workload.batch_size)


datasets = [Unshuffled({"x": x, "y": y}) for x, y in workload.clients()]
sgd, key = fedjax.optimizers.sgd, jax.random.PRNGKey(0)
algorithm = fedjax.algorithms.fed_avg.federated_averaging(
    jax.grad(loss), sgd(workload.learning_rate), sgd(1.0), None
)
state = algorithm.init(jax.device_put(workload.initial_weights()))


def run_round(cohort: list[int]) -> None:
    global state
    state, _ = algorithm.apply(state, [(client, datasets[client], key) for client in cohort])
    jax.block_until_ready(state.params)


seconds = time_rounds(workload, run_round)
report("fedjax", workload, seconds, workload.test_loss(state.params))
