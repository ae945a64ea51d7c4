"""Rounds of Python clients: any cohort, any number of workers, failures and clients' state."""

import os
import random
import time

import numpy as np
import pytest
from engine.helpers import F32, I32, assert_same, call_on, clients, mapped, server

import fedcontract as fc
from fedcontract.learning import templates

VECTOR = fc.TensorType(F32, [3])


@fc.python_computation(VECTOR, VECTOR, result=VECTOR)
def product(a, b):
    return a * b


@fc.federated_computation(clients(VECTOR), clients(VECTOR))
def mean_product(a, b):
    return fc.federated_mean(fc.federated_map(product, (a, b)))


@pytest.mark.parametrize("count", [1, 99, 100, 101, 1000])
def test_two_client_inputs_match_numpy_at_any_cohort_size(executor, count):
    a, b = np.random.default_rng(count).random((2, count, 3), F32)
    assert_same(mean_product(a, b), (a * b).mean(0), 1e-5)


@fc.python_computation(VECTOR, result=VECTOR)
def jitter(x):
    time.sleep(random.SystemRandom().random() / 500)  # Shuffles the order in which chunks end.
    return x + np.array([random.random(), np.random.random(), np.random.normal()])


@fc.federated_computation(clients(VECTOR))
def noisy_sum(values):
    noisy = fc.federated_map(jitter, values)
    return fc.federated_sum(noisy), noisy


def test_one_seed_gives_the_same_bits_with_any_number_of_workers(warm):
    values = np.random.default_rng(0).lognormal(0, 3, (100, 3))
    first = call_on(warm[1], noisy_sum, values)
    assert_same(call_on(warm[4], noisy_sum, values), first)
    assert_same(call_on(fc.framework.ReferenceExecutor(), noisy_sum, values)[1], first[1])
    assert not np.array_equal(call_on(warm[4], noisy_sum, values, seed=1)[1], first[1])


@pytest.mark.parametrize(("count", "chunks"), [(100, 100), (301, 151)])
def test_a_cohort_has_chunks_for_many_cores_and_the_same_bits_on_few(warm, count, chunks):
    class OneAtATime(fc.framework.CompilingExecutor):
        def run_stage(self, work):
            assert len(list(work.chunks())) == chunks
            return work.merge(chunk.run() for chunk in work.chunks())

    a, b = np.random.default_rng(0).lognormal(0, 3, (2, count, 3))
    expected = call_on(OneAtATime(), mean_product, a, b)
    for executor in warm.values():
        assert call_on(executor, mean_product, a, b).tobytes() == expected.tobytes()


def test_a_merging_function_runs_in_the_caller_for_every_chunk(warm):
    merged = []

    @fc.python_computation(I32, I32, result=I32)
    def plus(a, b):
        merged.append((a, b))
        return a + b

    @fc.federated_computation(fc.FederatedType(I32, fc.CLIENTS))
    def total(values):
        return fc.federated_aggregate(values, 0, plus, plus, lambda x: x)

    for executor in warm.values():
        assert call_on(executor, total, list(range(100))) == 4950
    assert len(merged) == 99 * len(warm) and merged == merged[:99] * len(warm)


def test_the_clients_with_the_most_data_start_first(warm):
    @fc.python_computation(fc.SequenceType(I32), result=np.int64)
    def started(_):
        time.sleep(0.02)  # Longer than a tick of any clock.
        return time.monotonic_ns()

    times = call_on(warm[1], mapped(started), [[0] * size for size in (2, 1, 4, 3)])
    assert np.argsort(times).tolist() == [2, 3, 0, 1]


def test_draws_differ_by_client_and_call_and_leave_the_callers_generators_alone(executor):
    before = random.getstate(), np.random.get_state()[1].tolist()
    with fc.framework.use_context(fc.framework.ExecutionContext(executor, seed=0)):
        draws = [noisy_sum(np.zeros((20, 3)))[1] for _ in range(2)]
    assert len(np.unique(draws)) == 2 * 20 * 3
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_what_a_function_remembers_does_not_depend_on_the_workers(warm):
    seen, generator = [], np.random.default_rng(0)

    @fc.python_computation(I32, result=(I32, F32))
    def remember(x):
        seen.append(x)
        return len(seen), generator.random()

    program = mapped(remember)
    first, *others = (call_on(warm[workers], program, range(40)) for workers in (1, 4, 1))
    assert others == [first, first] and not seen


def test_a_function_may_call_a_computation_and_the_seed_still_holds(warm):
    outer = mapped(fc.python_computation(lambda x: noisy_sum([x, x])[0], VECTOR, result=VECTOR))
    one, four = (call_on(warm[workers], outer, np.zeros((4, 3))) for workers in (1, 4))
    assert_same(one, four)
    assert len(np.unique(one)) == 12


class EmptyShelfError(Exception):
    pass


def counting_process():
    """Each client adds its data to a total of its own, and reports it with its process id."""

    @fc.python_computation(I32, fc.SequenceType(I32), result=(I32, np.int64))
    def fit(total, data):
        if not len(data):
            raise EmptyShelfError("nothing to count")
        return total + sum(data), os.getpid()

    @fc.federated_computation(server(I32), clients(fc.SequenceType(I32)), clients(I32))
    def next_round(state, data, own):
        totals, places = fc.federated_map(fit, (own, data))
        total = fc.federated_sum(totals)
        return templates.LearningProcessOutputWithClients(total, total, totals, places)

    return templates.LearningProcess(
        fc.federated_computation(lambda: fc.federated_value(0, fc.SERVER)),
        next_round,
        fc.federated_computation(lambda state: state, I32),
        fc.federated_computation(lambda _, weights: weights, I32, I32),
        initialize_client_fn=fc.federated_computation(lambda: 0),
    )


def train(data, **options):
    return fc.simulation.train(counting_process(), data, progress=False, **options)


def test_a_clients_state_follows_it_to_other_workers_and_reaches_no_other_client(warm):
    process, data = counting_process(), {"a": [1], "b": [10], "c": [100]}
    state, states, places = 0, fc.learning.ClientStates(process), set()
    for workers, cohort in [(1, "ab"), (4, "ca"), (1, "a")]:
        own = {client: data[client] for client in cohort}
        output = call_on(warm[workers], process.next, state, own, states.of(own))
        states.update(output.client_states)
        places.add(output.client_reports["a"])
    assert states == {"a": 3, "b": 10, "c": 100}
    assert len(places - {os.getpid()}) == 2
    evaluate = mapped(fc.python_computation(lambda total: -total, I32, result=I32))
    assert call_on(warm[4], evaluate, states.of("cad")) == {"c": -100, "a": -3, "d": 0}


def test_a_failure_records_the_client_round_type_message_and_traceback(executor):
    history = train({"a": [1], "b": []}, rounds=2, sampling=[["a"], ["a", "b"]])
    (failure,) = (failure for each in history for failure in each.failures)
    assert (failure.client_id, failure.round, failure.error_type) == ("b", 2, "EmptyShelfError")
    assert "nothing to count" in failure.message
    assert 'in fit\n    raise EmptyShelfError("nothing to count")' in failure.traceback
    assert history.client_states == {"a": 2}


def test_a_run_raises_if_every_client_fails(executor):
    with pytest.raises(fc.framework.ClientError, match="nothing to count") as caught:
        train({"a": [], "b": []}, rounds=1)
    assert sorted(caught.value.failures) == ["a", "b"]
