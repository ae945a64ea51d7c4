"""A run with frozen weights, and no framework. As a script: `frozen_run.py FOLDER ROUNDS`.

`simulation/saved/v1_frozen` and `v2` come from it, so its process and data must stay as they are.
"""

import sys
from pathlib import Path

import numpy as np

import fedcontract as fc
from fedcontract.learning import templates

DATA = {f"client {index}": [np.float32([index, 1])] for index in range(4)}


def tables(first=0, size=1100):
    """Three frozen arrays, of which the first and the last are equal."""
    return [np.arange(start, start + size, dtype=np.float32) for start in (first, first + 1, first)]


def build(frozen, *, noise=0.0):
    """Moves a point towards the clients' data, plus the first elements of the frozen arrays."""
    weights = fc.federated_computation(
        lambda: fc.learning.ModelWeights([np.zeros(2, np.float32)], frozen)
    )
    weights_type = weights.type_signature.result
    start = fc.federated_computation(lambda: fc.federated_value((), fc.SERVER))

    def on_client(weights, points):
        firsts = (fc.arrays.take(x, np.int32([0, 1])) for x in weights.non_trainable)
        goal = sum((fc.arrays.cast(x, np.float32) for x in firsts), fc.sequence_sum(points))
        return templates.ClientResult([weights.trainable[0] - goal], 1.0)

    members = weights_type, fc.SequenceType(fc.TensorType(np.float32, [2]))

    @fc.federated_computation(
        start.type_signature.result, *(fc.FederatedType(x, fc.CLIENTS) for x in members)
    )
    def work(state, weights, points):
        result = fc.federated_map(on_client, (weights, points))
        return templates.ClientWorkOutput(state, result, state)

    factory = fc.aggregators.UnweightedMeanFactory()
    if noise:
        factory = fc.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(noise, 4, clip=1.0)
    optimizer = fc.learning.optimizers.build_sgdm(0.5)
    return templates.compose_learning_process(
        weights,
        templates.build_broadcast_process(weights_type),
        templates.ClientWorkProcess(start, work),
        factory.create(weights_type.trainable),
        templates.build_apply_optimizer_finalizer(optimizer, weights_type),
    )


def run(folder, rounds, process, **options):
    return fc.simulation.train(
        process, DATA, rounds=rounds, checkpoint_dir=folder, progress=False, **options
    )


def lookup(on_client=lambda: 0):
    """A round that leaves its table as it is, and whose clients look a row up in Python.

    Each client also gives the number that `on_client()` returns.
    """
    table, position = fc.TensorType(np.float32, [2**18]), np.int32

    @fc.python_computation(table, position, result=(np.float32, np.int64))
    def look_up(table, at):
        return table[at], on_client()

    @fc.federated_computation(
        fc.FederatedType(table, fc.SERVER), fc.FederatedType(position, fc.CLIENTS)
    )
    def next_round(table, positions):
        found, extra = fc.federated_map(look_up, (fc.federated_broadcast(table), positions))
        return table, fc.federated_sum(found), fc.federated_max(extra)

    return next_round


def table_of(value):
    """A table of 1 MiB for `lookup`."""
    return np.full(2**18, value, np.float32)


if __name__ == "__main__":
    run(Path(sys.argv[1]), int(sys.argv[2]), build(tables()))
