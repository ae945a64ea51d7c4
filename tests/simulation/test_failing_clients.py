"""A failed client costs its chunk, and every aggregate of a round covers the same clients."""

import collections
import contextlib

import numpy as np
import pytest
import tensorflow as tf
from deploy.support import Federation
from learning_support import assert_identical

import fedcontract as fc
from fedcontract.learning import templates
from fedcontract.tensorflow.leaf import TensorFlowLeaf

HEALTHY = {f"site {n:02}": float(n) for n in range(1, 33)}


class Recording(fc.framework.CompilingExecutor):
    """Counts how often each client is run."""

    def __init__(self):
        self.runs = collections.Counter()

    def run_stage(self, work):
        self.runs.update(work.client_ids)
        return work.merge(chunk.run() for chunk in work.chunks())


class Wrapping(fc.framework.Executor):
    """An executor of a user's own, around one that knows nothing of the round."""

    inner = Recording()
    create_value, create_call = inner.create_value, inner.create_call
    create_struct, create_selection = inner.create_struct, inner.create_selection


def at_least(least, values):
    return fc.federated_map(lambda x: fc.arrays.require(x >= least, x, "It is too low."), values)


def process_of(measure):
    """A process whose metrics are `measure(values)`, and whose clients add up their own values."""
    number = fc.TensorType(np.float32)
    initialize = fc.federated_computation(lambda: fc.federated_value(np.float32(0), fc.SERVER))
    at_clients = fc.FederatedType(number, fc.CLIENTS)

    @fc.federated_computation(initialize.type_signature.result, at_clients, at_clients)
    def next_round(state, values, client_states):
        metrics = fc.federated_zip(measure(values))
        client_states = fc.federated_map(lambda a, b: a + b, (client_states, values))
        return templates.LearningProcessOutputWithClients(state, metrics, client_states, ())

    return templates.LearningProcess(
        initialize,
        next_round,
        fc.federated_computation(lambda state: state, number),
        fc.federated_computation(lambda _, weights: weights, number, number),
        initialize_client_fn=fc.federated_computation(lambda: np.float32(0)),
    )


def one_stage(values):
    values = at_least(0, values)
    is_low = fc.federated_map(lambda x: x < 3, values)
    collected = fc.federated_map(fc.sequence_sum, fc.federated_collect(values))
    return {"mean": fc.federated_mean(values), "low": fc.federated_which(is_low), "all": collected}


def two_stages(values):
    """A negative value fails in the first stage, and 0 in the second."""
    mean = fc.federated_mean(at_least(0, values))
    gaps = fc.federated_map(
        lambda x, mean: fc.arrays.require(x > 0, abs(x - mean), "It is 0."),
        (values, fc.federated_broadcast(mean)),
    )
    return {"mean": mean, "gaps": fc.federated_sum(gaps)}


def collected_first(values):
    """The server has every client's value before any client can fail."""
    collected = fc.federated_map(fc.sequence_sum, fc.federated_collect(values))
    return {"all": collected, "sum": fc.federated_sum(at_least(0, values))}


def counted_first(values):
    """The server counts the clients in steps that read no value of theirs."""
    ones = fc.federated_collect(fc.federated_value(np.int32(1), fc.CLIENTS))
    count = fc.federated_map(fc.sequence_sum, ones)
    return {"count": count, "sum": fc.federated_sum(at_least(0, values))}


def train(process, data, executor, **options):
    with fc.framework.use_context(fc.framework.ExecutionContext(executor)):
        return fc.simulation.train(process, data, progress=False, **{"rounds": 1} | options)


def measured(history):
    others = {"failed", "seconds", "bytes_down", "bytes_up"}
    return [{x: y for x, y in record.metrics.items() if x not in others} for record in history]


def test_a_failure_in_the_first_stage_runs_no_client_twice():
    data, executor = HEALTHY | {"site 07": -1.0}, Recording()
    history = train(process_of(one_stage), data, executor)
    assert [failure.client_id for failure in history.failures] == ["site 07"]
    assert executor.runs == dict.fromkeys(data, 1)


def test_a_round_starts_again_only_for_a_client_that_an_aggregate_has_counted():
    process, early, late = process_of(two_stages), Recording(), Recording()
    train(process, HEALTHY | {"bad": -1.0}, early)
    assert early.runs == dict.fromkeys(HEALTHY, 2) | {"bad": 1}
    train(process, HEALTHY | {"bad": 0.0}, late)
    assert late.runs == dict.fromkeys(HEALTHY, 4) | {"bad": 2}


@pytest.mark.parametrize("where", ["local", "reference", "wrapped", "deployed"])
@pytest.mark.parametrize("measure", [one_stage, two_stages, collected_first, counted_first])
def test_the_result_is_that_of_the_clients_that_are_left(where, measure):
    process, healthy = process_of(measure), {"b": 1.0, "d": 2.0, "e": 6.0}
    data = {"a": -1.0, "b": 1.0, "c": 0.0 if measure is two_stages else -2.0} | healthy
    expected = train(process, healthy, Recording(), rounds=2)
    executors = {"reference": fc.framework.ReferenceExecutor, "wrapped": Wrapping}
    with Federation() as federation:
        if where == "deployed":
            federation.serve()
            data = federation.join(data, policy=fc.audit.Policy.open())
        history = train(process, data, executors.get(where, Recording)(), rounds=2)
    assert measured(history) == measured(expected)
    assert [failure.client_id for failure in history.failures] == ["a", "c"] * 2
    assert [record.clients for record in history] == [tuple(healthy)] * 2
    assert list(history.client_states) == list(healthy)
    assert where == "deployed" or history.client_states == {"b": 2, "d": 4, "e": 12}


@pytest.mark.parametrize(
    "give_up",
    [
        lambda work, results: results[-1],
        lambda work, results: work.merge(results),
        lambda work, results: fc.framework.StageResult((), (), results[-1].failures),
    ],
    ids=["that chunk", "the chunks so far", "the failures alone"],
)
@pytest.mark.parametrize("measure", [one_stage, two_stages])
def test_an_executor_that_stops_at_a_failed_chunk_loses_no_other_client(give_up, measure):
    class Stopping(fc.framework.CompilingExecutor):
        def run_stage(self, work):
            results = []
            for chunk in work.chunks():
                results.append(chunk.run())
                if results[-1].failures:
                    return give_up(work, results)
            return work.merge(results)

    process, bad = process_of(measure), {"site 07": -1.0, "site 20": -1.0}
    healthy = {client: value for client, value in HEALTHY.items() if client not in bad}
    history = train(process, HEALTHY | bad, Stopping())
    assert measured(history) == measured(train(process, healthy, Recording()))
    assert [failure.client_id for failure in history.failures] == list(bad)


def test_a_round_with_failures_has_the_same_bits_with_any_number_of_workers():
    values = np.random.default_rng(0).normal(2, 1, 200).astype(np.float32)
    process, data, runs = process_of(two_stages), {str(n): x for n, x in enumerate(values)}, []
    for workers in (1, 3):
        with contextlib.closing(fc.framework.LocalExecutor(workers=workers)) as executor:
            runs.append(train(process, data, executor))
    assert len(runs[0].failures) == sum(values < 0) > 0
    assert_identical(*map(measured, runs))


def test_a_late_failure_is_named_without_running_every_batch_step_by_step(monkeypatch):
    @fc.tf_computation(np.int64, np.int64)
    def add_draw(total, number):
        tf.debugging.Assert(number >= 0, ["The total is", total])
        return total + tf.random.uniform([], 0, 2**20, tf.int64)

    @fc.federated_computation(fc.FederatedType(fc.SequenceType(np.int64), fc.CLIENTS))
    def totals(numbers):
        def reduced(own):
            return fc.sequence_reduce(own, np.int64(0), add_draw)

        return fc.federated_sum(fc.federated_map(reduced, numbers))

    def message(**options):
        with contextlib.closing(fc.framework.LocalExecutor(**options)) as executor:
            context = fc.framework.ExecutionContext(executor, seed=0)
            with fc.framework.use_context(context), pytest.raises(fc.framework.ClientError) as bad:
                totals([[1], [1] * 99 + [-1]])
        return str(bad.value)

    expected, run, steps = message(fuse=False), TensorFlowLeaf.run, []
    monkeypatch.setattr(TensorFlowLeaf, "run", lambda *args: steps.append(1) or run(*args))
    assert message() == expected and "The total is" in expected
    assert 0 < len(steps) <= 32


def test_a_state_that_is_equal_at_all_clients_is_kept_for_each():
    base, at_clients = process_of(one_stage), fc.FederatedType(np.float32, fc.CLIENTS)

    @fc.federated_computation(base.state_type, at_clients, at_clients)
    def next_round(state, values, client_states):
        total = fc.federated_sum(at_least(0, values))
        shared = fc.federated_broadcast(total)
        return templates.LearningProcessOutputWithClients(total, total, shared, shared)

    process = templates.LearningProcess(
        base.initialize,
        next_round,
        base.get_model_weights,
        base.set_model_weights,
        initialize_client_fn=base.initialize_client,
    )
    history = train(process, {"a": 1.0, "bad": -1.0, "c": 2.0}, Recording())
    assert history.client_states == history.client_reports == {"a": 3, "c": 3}


def test_a_direct_call_after_a_round_still_raises():
    process, data = process_of(one_stage), HEALTHY | {"bad": -1.0}

    def call_directly(history):
        with pytest.raises(fc.framework.ClientError, match="Client 'bad' failed"):
            process.next(history.state, data, dict.fromkeys(data, 0.0))
        return True

    assert train(process, data, Recording(), callbacks=[call_directly]).stop_reason
