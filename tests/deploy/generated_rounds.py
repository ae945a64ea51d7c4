"""Random learning processes that use every way in which a value can cross."""

import collections
import random

import numpy as np
from deploy.contracts import clients, server

import fedcontract as fc
from fedcontract.learning.templates import LearningProcess, LearningProcessOutputWithClients

COUNTS, FLOATS = fc.TensorType(np.int32, [3]), fc.TensorType(np.float32, [5])
DATA = collections.OrderedDict(counts=COUNTS, floats=FLOATS)
SECURE_BOUND = 1000


def mapped(function):
    return lambda *values: fc.federated_map(function, values if values[1:] else values[0])


def for_each_client(value):
    """The same value, with a type that lets it differ between clients."""
    return fc.federated_map(lambda x: x, value)


def largest_square(values):
    def larger_square(most, x):
        return fc.arrays.maximum(most, x * x)

    zero = np.zeros(5, np.float32)
    return fc.federated_aggregate(values, zero, larger_square, fc.arrays.maximum, fc.arrays.sqrt)


def shifted_sum(values, shift):
    """Only the server's `accumulate` reads the shift, so it must not go down."""
    zero, pair = np.zeros(5, np.float32), fc.federated_zip((values, fc.federated_broadcast(shift)))
    return fc.federated_aggregate(
        pair, zero, lambda total, x: total + x[0] - x[1], lambda a, b: a + b, lambda total: total
    )


def secure_sum(counts):
    return fc.federated_secure_sum(fc.federated_map(lambda x: x % 100, counts), SECURE_BOUND)


def flagged(counts):
    ids = fc.federated_which(fc.federated_map(lambda x: fc.arrays.sum(x) > 4, counts))
    return fc.federated_map(lambda ids: fc.arrays.length(ids) + np.zeros(3, np.int32), ids)


# What each step takes and gives, by place (client or server) and member (integers or floats).
STEPS = [
    ("si", "ci", fc.federated_broadcast),
    ("sf", "cf", fc.federated_broadcast),
    ("ci ci", "ci", mapped(lambda a, b: (a + b) % 7)),
    ("cf cf", "cf", mapped(lambda a, b: (a - b) / 2)),
    ("cf sf", "cf", lambda a, b: mapped(lambda a, b: a + b)(a, fc.federated_broadcast(b))),
    ("ci si", "ci", lambda a, b: mapped(lambda a, b: a + b)(a, fc.federated_broadcast(b))),
    ("sf sf", "sf", mapped(lambda a, b: (a + b) / 4)),
    ("ci", "si", fc.federated_sum),
    ("cf", "sf", fc.federated_sum),
    ("cf", "sf", fc.federated_mean),
    ("cf ci", "sf", lambda x, n: fc.federated_mean(x, mapped(lambda n: fc.arrays.max(n) + 1)(n))),
    ("ci", "si", fc.federated_min),
    ("cf", "sf", fc.federated_max),
    ("cf", "sf", largest_square),
    ("cf sf", "sf", shifted_sum),
    ("ci", "si", secure_sum),
    ("ci", "si", flagged),
    ("cf", "sf", lambda x: mapped(fc.sequence_sum)(fc.federated_collect(x))),
]


def process_of(seed):
    """A process of up to 19 steps. Its results are drawn from all the values that it makes."""
    state_type = collections.OrderedDict(si=COUNTS, sf=FLOATS)

    def next_round(state, data, own):
        rng = random.Random(seed)
        pool = {"si": [state.si], "sf": [state.sf], "ci": [own, data.counts], "cf": [data.floats]}
        for _ in range(rng.randrange(20)):
            takes, gives, step = rng.choice(STEPS)
            pool[gives].append(step(*(rng.choice(pool[kind][-2:]) for kind in takes.split())))
        state = collections.OrderedDict((kind, pool[kind][-1]) for kind in state_type)
        metrics = collections.OrderedDict((kind, rng.choice(pool[kind])) for kind in state_type)
        own = for_each_client(rng.choice([*pool["ci"], fc.federated_broadcast(pool["si"][-1])]))
        reports = {
            x: for_each_client(rng.choice(pool[x])) for x in ("ci", "cf") if rng.random() < 0.4
        }
        return LearningProcessOutputWithClients(
            fc.federated_zip(state),
            fc.federated_zip(metrics),
            own,
            fc.federated_zip(reports) if reports else (),
        )

    zeros = collections.OrderedDict(si=np.zeros(3, np.int32), sf=np.zeros(5, np.float32))
    return LearningProcess(
        fc.federated_computation(lambda: fc.federated_value(zeros, fc.SERVER)),
        fc.federated_computation(next_round, server(state_type), clients(DATA), clients(COUNTS)),
        fc.federated_computation(lambda state: state, state_type),
        fc.federated_computation(lambda state, weights: weights, state_type, state_type),
        initialize_client_fn=fc.federated_computation(lambda: zeros["si"]),
    )
