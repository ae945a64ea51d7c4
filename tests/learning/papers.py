"""One linear model in each framework, and what the tests of algorithms need to run it in NumPy."""

import functools

import numpy as np
import tensorflow as tf
from learning_support import BIAS, KERNEL, SPEC, federation, gradient, traced_linear_model

import fedcontract as fc
from fedcontract.learning import blocks

DATA = federation((7, 2, 11))  # In batches of three, so the clients take 3, 1 and 4 steps.
COHORTS = [["client0", "client1"], ["client2"], ["client2", "client0"], list(DATA), ["client1"]]


def flat(weights):
    return np.concatenate([np.ravel(weight) for weight in fc.structure.flatten(weights)])


START = flat([KERNEL, BIAS]).astype(np.float64)


def slope(w, batch):
    """The gradient of the mean squared error, for weights in one vector."""
    return flat(gradient([w[:3, None], w[3:]], batch))


def _squared_error(params, batch):
    return (batch["x"] @ params[0] + params[1] - batch["y"]) ** 2


@functools.cache
def model_in(framework):
    """The linear model, traced once for all the tests."""
    if framework == "jax":
        return blocks.local_model(fc.learning.models.JaxModel(_squared_error, [KERNEL, BIAS], SPEC))
    if framework == "keras":
        return traced_linear_model()
    by_hand = fc.learning.models.FunctionalModel(
        initial_weights=([KERNEL, BIAS], []),
        predict_on_batch_fn=lambda weights, x, training: x @ weights[0][0] + weights[0][1],
        loss_fn=lambda output, y, _: tf.reduce_mean((output - y) ** 2),
        input_spec=SPEC,
    )
    return blocks.local_model(by_hand)


def history_of(process, data=DATA, cohorts=COHORTS, **options):
    """A run over the cohorts, each of whose rounds must be one client stage that is fused."""
    with fc.framework.Profile() as profile:
        history = fc.simulation.train(
            process,
            data,
            rounds=len(cohorts),
            sampling=cohorts,
            shuffle=False,
            progress=False,
            **options,
        )
    sections = {name for path in profile.counts if path[0] == "run_round" for name in path}
    assert "pack data" in sections, profile
    assert sections.isdisjoint(["client stage 2", "run clients one by one"]), profile
    return history
