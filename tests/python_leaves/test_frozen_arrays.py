"""A worker process gets a frozen array once, and keeps only those that are in use."""

import multiprocessing
import os
import pickle
import tracemalloc
from concurrent.futures import ProcessPoolExecutor

import psutil
import pytest
from frozen_run import lookup, table_of

import fedcontract as fc
from fedcontract.executors.workers import worker

MIB = 2**20


class OwnPool(fc.framework.CompilingExecutor):
    def __init__(self, pool_map):
        self._map = pool_map

    def run_stage(self, work):
        return work.run_on(self._map)


def on(executor):
    return fc.framework.use_context(fc.framework.ExecutionContext(executor))


@pytest.fixture
def tables_sent(monkeypatch):
    """An entry for each message to a local worker that is as large as a table."""
    large, send = [], worker.send

    def counting(pipe, message):
        large.extend([1] * (len(pickle.dumps(message)) // MIB))
        send(pipe, message)

    monkeypatch.setattr(worker, "send", counting)
    return large


def test_rounds_that_take_turns_are_sent_their_arrays_once(warm, tables_sent):
    train, evaluate, tables = lookup(os.getpid), lookup(), [table_of(1), table_of(2)]
    with on(warm[1]):
        for _ in range(3):
            tables[0], total, pid = train(tables[0], [0, 1, 2])
            assert (total, evaluate(tables[1], [0, 1])[1], len(tables_sent)) == (3, 4, 2)
        assert (evaluate(table_of(1), [0])[1], len(tables_sent)) == (1, 2)
        dead = psutil.Process(int(pid))
        dead.kill()
        dead.wait()
        assert train(tables[0], [0, 1, 2])[1] == 3
        assert len(tables_sent) == 3


@pytest.mark.usefixtures("local")
def test_a_worker_does_not_pile_up_weights_that_change():
    def traced():
        tracemalloc.start()
        return tracemalloc.get_traced_memory()[0]

    next_round = lookup(traced)
    try:
        results = [next_round(table_of(value), [0])[1:] for value in range(100, 108)]
        others = [lookup(traced)(table_of(value), [0])[2] for value in range(200, 210)]
    finally:
        lookup(lambda: tracemalloc.stop() or 0)(table_of(0), [0])
    assert [total for total, _ in results] == list(range(100, 108))
    assert results[1][1] > MIB > results[-1][1] - results[1][1]
    assert others[-1] - others[4] < MIB


def test_a_pool_of_ones_own_is_not_sent_the_array_again():
    carried = []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:

        def counting_map(function, tasks):
            carried.extend(len(pickle.dumps(task)) // MIB for task in tasks)
            return pool.map(function, tasks)

        next_round, table = lookup(), table_of(3)
        with on(OwnPool(counting_map)):
            for _ in range(3):
                table, total, _ = next_round(table, range(8))
                assert (total, sum(carried)) == (24, 1)
            assert (next_round(table_of(4), range(8))[1], sum(carried)) == (32, 2)


def test_a_pool_whose_workers_keep_nothing_still_gives_each_result_in_order(warm):
    def forgetful_map(function, tasks):
        for task in tasks:
            # Only a chunk that carries the table finds it.
            yield function(task) if len(pickle.dumps(task)) > MIB else None

    table = table_of(0)
    table[:7] = [1e8, 1, -1e8, 1, 3, 1e-3, 7]  # Their rounded sum depends on the order.
    with on(OwnPool(forgetful_map)):
        total = lookup()(table, range(7))[1]
    with on(warm[1]):
        assert total == lookup()(table, range(7))[1]
