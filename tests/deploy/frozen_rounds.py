"""A process with a frozen table beside a rate that it learns, and an evaluation of the two."""

import collections

import numpy as np
from deploy.contracts import clients, server

import fedcontract as fc
from fedcontract.learning.templates import LearningProcess, LearningProcessOutput

TABLE, BIAS = np.arange(50_000, dtype=np.float32) % 7, np.ones(20, np.float32)
FROZEN_BYTES = TABLE.nbytes + BIAS.nbytes
DATA = {f"site{n}": np.float32(n) for n in range(3)}


def first(table=TABLE):
    return collections.OrderedDict(learnt=np.zeros(10, np.float32), table=table, bias=BIAS)


def process(*, learns=True, name="train"):
    """It reads the table in both of its exchanges. An evaluation leaves all weights as they are."""

    def measure(weights, own):
        return own + sum(fc.arrays.sum(x) for x in weights)

    def rescale(total_and_table, own):
        total, table = total_and_table
        return fc.arrays.max(table * (total + own))

    def next_round(state, data):
        total = fc.federated_sum(fc.federated_map(measure, (fc.federated_broadcast(state), data)))
        again = fc.federated_broadcast(fc.federated_zip((total, state.table)))
        spread = fc.federated_max(fc.federated_map(rescale, (again, data)))
        learnt = fc.federated_map(lambda x: x + 1, state.learnt) if learns else state.learnt
        renewed = collections.OrderedDict(learnt=learnt, table=state.table, bias=state.bias)
        metrics = collections.OrderedDict(total=total, spread=spread)
        return LearningProcessOutput(fc.federated_zip(renewed), fc.federated_zip(metrics))

    next_round.__name__ = name
    weights = collections.OrderedDict(
        (field, fc.TensorType(x.dtype, x.shape)) for field, x in first().items()
    )
    return LearningProcess(
        fc.federated_computation(lambda: fc.federated_value(first(), fc.SERVER)),
        fc.federated_computation(next_round, server(weights), clients(np.float32)),
        fc.federated_computation(lambda state: state, weights),
        fc.federated_computation(lambda state, weights: weights, weights, weights),
    )
