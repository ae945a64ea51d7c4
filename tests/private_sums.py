"""A private process whose state is the last round's sum, so that a test can see who was in it."""

import functools

import numpy as np

import fedcontract as fc
from fedcontract.learning import templates

SIZE = 32
VECTOR = fc.TensorType(np.float32, [SIZE])


def population(count):
    """Each client has its own axis, and a norm of 1."""
    return {f"client {at}": np.eye(SIZE, dtype=np.float32)[at] for at in range(count)}


@functools.cache
def process(divisor, multiplier=1.0, *, secure=False, keep_state=False, client_step=None):
    factory = fc.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(
        multiplier, divisor, clip=1.0, secure=secure
    )
    mean = factory.create(VECTOR)
    start = fc.federated_computation(lambda: fc.federated_value(np.zeros(SIZE, "f"), fc.SERVER))

    def total(values):
        values = fc.federated_map(client_step, values) if client_step else values
        _, noisy, measurements = mean.next(mean.initialize(), values)
        return fc.federated_map(lambda x: x * divisor, noisy), measurements

    def plain_round(_, values):
        return templates.LearningProcessOutput(*total(values))

    def counting_round(_, values, client_states):
        visits = fc.federated_map(lambda visits: visits + 1, client_states)
        return templates.LearningProcessOutputWithClients(*total(values), visits, ())

    types = [start.type_signature.result, fc.FederatedType(VECTOR, fc.CLIENTS)]
    types += [fc.FederatedType(np.int32, fc.CLIENTS)] * keep_state
    return templates.LearningProcess(
        start,
        fc.federated_computation(counting_round if keep_state else plain_round, *types),
        fc.federated_computation(lambda state: state, VECTOR),
        fc.federated_computation(lambda _, weights: weights, VECTOR, VECTOR),
        initialize_client_fn=fc.federated_computation(lambda: 0) if keep_state else None,
    )


def sums(process, data, **options):
    """The sum of each round, with noise that is the same in every run, and the history."""
    found = []
    history = fc.simulation.train(
        process,
        data,
        callbacks=[lambda history: found.append(history.weights)],
        **{"noise_key": 0, "progress": False} | options,
    )
    return np.array(found), history


def assumed_sensitivity(history):
    """The clipping norms by which the accountant takes one client to move a round's sum."""
    return max(2 if entry["sampling_rate"] is None else 1 for entry in history.privacy_spent)
