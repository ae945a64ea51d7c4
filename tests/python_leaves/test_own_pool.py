"""A pickled chunk treats Python functions as the local executor's workers do."""

import functools
import operator
import pickle
import secrets

import numpy as np
import pytest

import fedcontract as fc

AT_CLIENTS = fc.FederatedType(np.int64, fc.CLIENTS)


class Pickling(fc.framework.CompilingExecutor):
    def run_stage(self, work):
        # Protocol 4 is what the pools of `multiprocessing` use.
        chunks = [pickle.loads(pickle.dumps(chunk, 4)) for chunk in work.chunks()]
        return work.merge(chunk.run() for chunk in chunks)


def caller(executor, function, values):
    leaf = fc.python_computation(function, np.int64, result=np.int64)
    mapped = fc.federated_computation(lambda x: fc.federated_map(leaf, x), AT_CLIENTS)

    def call():
        with fc.framework.use_context(fc.framework.ExecutionContext(executor, seed=1)):
            return mapped(values)

    return call


def test_each_chunk_gets_the_variables_as_they_are_at_the_call():
    seen = []

    def count(x):
        seen.append(x)
        return len(seen)

    call = caller(Pickling(), count, [0, 0, 0])
    assert call() == [1, 1, 1]
    seen += [0] * 10
    assert call() == [11, 11, 11]


def test_a_large_array_is_read_only():
    table = np.zeros(2**17)

    def write(x):
        table[0] += 1
        return x

    with pytest.raises(fc.framework.ClientError, match="read-only"):
        caller(Pickling(), write, [0])()


def test_a_captured_generator_draws_what_it_does_in_local_workers():
    generator = np.random.default_rng(0)

    def draw(_):
        return generator.integers(2**62)

    drawn, local = caller(Pickling(), draw, [0, 0, 0])(), fc.framework.LocalExecutor(workers=1)
    try:
        assert len(set(drawn)) == 3 and drawn == caller(local, draw, [0, 0, 0])()
    finally:
        local.close()


def test_a_cached_function_keeps_its_result_until_other_stages_push_its_own_out():
    @functools.cache
    def token():
        return secrets.randbits(62)

    call = caller(Pickling(), lambda _: token(), [0, 0])
    first = call()
    assert first == [first[0]] * 2 == call()
    for other in range(8):
        assert caller(Pickling(), functools.partial(operator.add, other), [1])() == [other + 1]
    assert call() != first
