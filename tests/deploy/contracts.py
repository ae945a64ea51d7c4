"""Contracts that need no TensorFlow, so that a client's process starts at once."""

import collections
import functools

import numpy as np

import fedcontract as fc
from fedcontract.learning.templates import LearningProcess, LearningProcessOutputWithClients

clients = functools.partial(fc.FederatedType, placement=fc.CLIENTS)
server = functools.partial(fc.FederatedType, placement=fc.SERVER)


@fc.federated_computation(clients(np.int64))
def total(numbers):
    return fc.federated_sum(numbers)


@fc.federated_computation(clients([np.float32, np.float32]))
def weighted_mean(pairs):
    return fc.federated_mean(pairs[0], pairs[1])


@fc.federated_computation(clients(np.float64))
def variance(values):
    mean = fc.federated_broadcast(fc.federated_mean(values))
    return fc.federated_mean(fc.federated_map(lambda x, m: (x - m) * (x - m), (values, mean)))


VECTOR = fc.TensorType(np.int32, [4096])


@fc.federated_computation(clients(VECTOR))
def secure_total(vectors):
    return fc.federated_secure_sum(vectors, 1000)


def vector_of(number):
    return np.random.default_rng(number).integers(0, 1001, VECTOR.shape, np.int32)


def ledger():
    """Each client counts its rounds, and the server adds up each client's number times its count.

    So an update or a state that is lost, repeated or out of step changes the total.
    """

    @fc.federated_computation(server(np.int64), clients(np.int64), clients(np.int64))
    def next_round(state, numbers, counts):
        counts = fc.federated_map(lambda count: count + 1, counts)
        added = fc.federated_sum(fc.federated_map(lambda a, b: a * b, (numbers, counts)))
        metrics = fc.federated_zip(collections.OrderedDict(added=added))
        state = fc.federated_map(lambda a, b: a + b, (state, added))
        return LearningProcessOutputWithClients(state, metrics, counts, ())

    return LearningProcess(
        fc.federated_computation(lambda: fc.federated_value(np.int64(0), fc.SERVER)),
        next_round,
        fc.federated_computation(lambda state: state, np.int64),
        fc.federated_computation(lambda state, weights: weights, np.int64, np.int64),
        initialize_client_fn=fc.federated_computation(lambda: np.int64(0)),
    )
