"""What is compiled for a device, sent to it and kept there. The CPU stands in for a GPU."""

import contextlib
import types

import jax
import numpy as np
import pytest
from engine.helpers import F32, clients
from jax_leaves.support import SGD, FusionLog, cohort, examples, linear_model, on, vectorized

import fedcontract as fc
from fedcontract.jax import devices
from fedcontract.testing import assert_values_close, assert_values_equal

WIDTH = 256
ROWS = fc.TensorType(F32, [None, WIDTH])


def totals():
    """A new computation, so that nothing is compiled for it yet."""
    add = fc.jax.computation(lambda total, batch: total + batch.sum(), F32, ROWS)
    return fc.federated_computation(
        lambda data: fc.federated_map(lambda own: fc.sequence_reduce(own, 0.0, add), data),
        clients(fc.SequenceType(ROWS)),
    )


def filled(value, rows=4):
    return fc.simulation.batches(np.full((rows, WIDTH), value, F32), 4)


@contextlib.contextmanager
def compilations():
    """Every program that XLA compiles inside the block."""
    seen = []

    def listen(event, *_, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("vectorize", [True, False])
def test_another_cohort_compiles_nothing(vectorize):
    process = fc.learning.algorithms.build_weighted_fed_avg(linear_model(), SGD)
    with on(fc.framework.LocalExecutor(vectorize=vectorize)):
        with compilations() as first:
            state = process.next(process.initialize(), cohort([4, 5])).state
        with compilations() as later:
            for sizes in ([40], [1], [6, 0, 17, 4], [4, 7] * 20):
                work = process.next(state, cohort(sizes)).metrics["client_work"]
                assert work["train"]["num_examples"] == sum(sizes)
    assert first and later == []


def test_a_batch_size_that_means_all_examples_is_not_padded_to():
    with vectorized():
        assert totals()([fc.simulation.batches(np.ones((3, WIDTH), F32), 2**40)]) == [3 * WIDTH]


def test_data_is_sent_once_and_again_only_if_it_changes(set_memory):
    set_memory(2**24 + 1024)
    computation, array = totals(), np.ones((4, WIDTH), F32)
    data = [fc.simulation.batches(array, 4), filled(2), filled(3)]
    with vectorized() as log:
        computation(data[:2])
    assert 2 * array.nbytes <= log.sent < 3 * array.nbytes
    with vectorized() as log:
        assert computation(data[::-1]) == [3072, 2048, 1024]
    assert log.sent == array.nbytes
    array[0, 0] = 2
    with vectorized() as log:
        assert computation(data) == [1025, 2048, 3072]
    assert log.sent == array.nbytes


def test_a_run_sends_only_new_orders_and_holds_its_memory(set_memory):
    process = fc.learning.algorithms.build_weighted_fed_avg(linear_model(), SGD)
    set_memory(2**26)
    population = fc.simulation.datasets.partition(examples(160, 0), 8)
    sent, held = [], []

    def measure(_):
        sent.append(log.sent)
        held.append(sum(array.nbytes for array in jax.live_arrays()))

    options = {"batch_size": 4, "progress": False, "callbacks": [measure]}
    with vectorized() as log:
        fc.simulation.train(process, population, rounds=20, **options)
    assert sent[0] > 160 * 4 * 4
    assert set(np.diff(sent)) == {160 * 4}
    assert held[19] <= held[1]


def test_less_memory_trains_fewer_clients_at_once_with_the_same_result(set_memory):
    # 1.2 MB in all, and the smaller device has room for 0.25 MB.
    data, widths = [filled(value, 1 + value % 9) for value in range(240)], []
    for size in (2**20, 2**22):
        set_memory(size)
        with vectorized() as log:
            assert totals()(data) == [WIDTH * n * (1 + n % 9) for n in range(240)]
        widths += log.widths
    assert widths[1] == 4 * widths[0]
    assert widths[0] * 4 * WIDTH * 4 <= 2**20 // 4


def test_a_client_too_large_for_the_device_runs_batch_by_batch(set_memory):
    set_memory(2**18)
    with FusionLog() as log, on(fc.framework.LocalExecutor(vectorize=True)):
        assert totals()([filled(1), filled(1, 80)]) == [4 * WIDTH, 80 * WIDTH]
    assert "larger than the budget" in log.refusals[0]


@pytest.mark.usual_compiler
def test_on_a_cpu_clients_take_turns_and_any_number_of_workers_gives_the_same_bits():
    process = fc.learning.algorithms.build_weighted_fed_avg(linear_model(), SGD)
    data, results = cohort(range(1, 25)), []
    with FusionLog() as log:
        for workers in (1, 3):
            with on(fc.framework.LocalExecutor(workers=workers)):
                results.append(process.next(process.initialize(), data))
    assert log.refusals == [] and set(log.widths) == {1}
    assert_values_equal(*results)
    with vectorized():
        assert_values_close(process.next(process.initialize(), data), results[0])


def test_a_gpu_is_used_by_default_and_reported(monkeypatch, capsys):
    gpu = types.SimpleNamespace(
        platform="gpu", id=0, device_kind="Card", memory_stats=lambda: {"bytes_limit": 2**20}
    )
    monkeypatch.setattr(devices, "jax", types.SimpleNamespace(devices=lambda: [gpu]))
    process = fc.learning.algorithms.build_weighted_fed_avg(linear_model(), SGD)
    with FusionLog() as log, on(fc.framework.LocalExecutor()):
        history = fc.simulation.train(process, cohort([4, 5]), rounds=1)
    assert log.refusals == [] and 1 < log.widths[0] < 1024
    assert history.device == "GPU:0 (Card)"
    assert "GPU:0 (Card)" in capsys.readouterr().err
