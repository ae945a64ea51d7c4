"""Runs each algorithm and aggregator with `vmap` and on the reference, and lists what it loaded."""

import sys

import flax.linen as nn
import jax
import numpy as np
from jax_leaves.support import (
    BATCH,
    SGD,
    cohort,
    examples,
    linear_model,
    on,
    quick_compilation,
    vectorized,
)

import fedcontract as fc
from fedcontract import aggregators, learning
from fedcontract.learning import algorithms, optimizers

DATA = cohort([4, 9, 0, 5, 1])
ADAM = optimizers.build_adam(lambda number: 0.1 / (1 + number), epsilon=1e-2)


class Network(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1, name="head")(nn.tanh(nn.Dense(2)(x)))[:, 0]


def loss_fn(params, batch):
    return (Network().apply(params, batch[0]) - batch[1]) ** 2


FLAX = learning.models.JaxModel(
    loss_fn, Network().init(jax.random.key(0), np.zeros((1, 3), np.float32)), BATCH
)
LINEAR = learning.blocks.local_model(linear_model)  # Traced once, and not for each algorithm.
ALGORITHMS = {
    "build_weighted_fed_avg": lambda build: build(FLAX, optimizers.build_sgdm(0.1, 0.9), ADAM),
    "build_unweighted_fed_avg": lambda build: build(LINEAR, ADAM, client_epochs=2),
    "build_weighted_fed_prox": lambda build: build(LINEAR, 0.5, SGD, report_client_metrics=True),
    "build_unweighted_fed_prox": lambda build: build(LINEAR, 0.5, SGD),
    "build_fed_sgd": lambda build: build(LINEAR),
    "build_scaffold": lambda build: build(LINEAR, SGD, num_clients=5),
    "build_personalized_fed_avg": lambda build: build(FLAX, SGD, local_layers="head"),
    "build_fed_nova": lambda build: build(LINEAR, optimizers.build_sgdm(0.1, 0.9)),
    "build_fed_dyn": lambda build: build(LINEAR, SGD, alpha=0.1, num_clients=5),
    "build_ditto": lambda build: build(LINEAR, SGD, proximal_strength=0.5),
    "build_weighted_mime_lite": lambda build: build(LINEAR, ADAM),
    "build_unweighted_mime_lite": lambda build: build(LINEAR, SGD),
    "build_fed_eval": lambda build: build(LINEAR),
}
# Between them, the ready-made ones have the sums, means, bounds and noise of all other factories.
AGGREGATORS = {
    "robust": learning.robust_aggregator(),
    "secure": learning.secure_aggregator(),
    "private": learning.dp_aggregator(0.1, 5),
    "encoded": aggregators.MeanFactory(aggregators.EncodedSumFactory()),
    "krum": aggregators.KrumFactory(1),  # The clients of a median or a trimmed mean do the same.
}


def two_rounds(process):
    state, own = process.initialize(), []
    if process.initialize_client:
        own = [learning.ClientStates(process).of(DATA)]
    for _ in range(2):
        output = process.next(state, DATA, *own)
        state, own = output.state, [output.client_states for _ in own]
    return output


def check(name, process):
    with on(fc.framework.ReferenceExecutor()):
        expected = two_rounds(process)
    with quick_compilation(), vectorized() as log:
        fc.testing.assert_values_close({name: two_rounds(process)}, {name: expected}, atol=1e-5)
    assert log.widths, name
    print(name)


for name, make in ALGORITHMS.items():
    check(name, make(getattr(algorithms, name)))
for name, factory in AGGREGATORS.items():
    is_weighted = isinstance(factory, aggregators.WeightedAggregationFactory)
    build = (
        algorithms.build_weighted_fed_avg if is_weighted else algorithms.build_unweighted_fed_avg
    )
    check(name, build(LINEAR, SGD, model_aggregator=factory))

# Its lanes are examples and not clients, and its data is not in batches.
private = algorithms.build_dp_sgd_fed_avg(
    FLAX,
    SGD,
    clip=0.5,
    noise_multiplier=0,
    sampling_rate=1,
    steps_per_round=2,
    expected_batch_size=4,
)
arguments = private.initialize(), [examples(9, 0), examples(4, 1)]
with on(fc.framework.ReferenceExecutor()):
    expected = private.next(*arguments)
fc.testing.assert_values_close(private.next(*arguments), expected, atol=1e-5)
print("build_dp_sgd_fed_avg")

clients = fc.simulation.datasets.partition(examples(24, 0), 3)
history = fc.simulation.train(
    algorithms.build_weighted_fed_avg(LINEAR, SGD), clients, rounds=2, batch_size=4, progress=False
)
assert history[1].metrics["train/loss"] < history[0].metrics["train/loss"]
print(sorted({"jax", "keras", "tensorflow"} & set(sys.modules)))
