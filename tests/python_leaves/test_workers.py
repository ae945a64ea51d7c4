"""The local executor's processes: how they start, what they are sent, and how they end."""

import functools
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from engine.helpers import F32, I32, call_on, mapped, run_on

import fedcontract as fc
from fedcontract.framework import ClientError, ComputationError, LocalExecutor


def at_clients(function, result=I32):
    return mapped(fc.python_computation(function, I32, result=result))


def descendants():
    return set(psutil.Process().children(recursive=True))


def test_clients_run_at_the_same_time_in_processes_without_tensorflow(warm, tmp_path):
    def meet(client):
        (tmp_path / str(client)).touch()
        deadline = time.monotonic() + 60
        while len(list(tmp_path.iterdir())) < 4 and time.monotonic() < deadline:
            time.sleep(0.01)
        return os.getpid(), "tensorflow" in sys.modules

    places, imported = zip(*call_on(warm[4], at_clients(meet, (I32, bool)), range(4)), strict=True)
    assert len(set(places) - {os.getpid()}) == 4 and not any(imported)


def test_a_stage_may_mix_tensorflow_and_python_leaves(local):
    double = fc.tf_computation(lambda x: 2 * x, I32)
    digits = fc.python_computation(lambda x: len(str(x)), I32, result=I32)
    program = mapped(fc.federated_computation(lambda x: double(digits(double(x))), I32))
    assert program([4, 5, 50]) == [2, 4, 6]


def test_each_call_sees_variables_and_the_working_folder_as_they_are_now(
    local, tmp_path, monkeypatch
):
    table = np.zeros(2**18)
    program = at_clients(lambda x: (table[x], len(os.listdir())), (F32, I32))  # noqa: PTH208
    assert program([7])[0][0] == 0
    table[7] = 1
    monkeypatch.chdir(tmp_path)
    assert program([7]) == [(1, 0)]


def test_a_large_array_from_outside_is_read_only(local):
    table = np.zeros(2**18)
    with pytest.raises(ClientError, match="read-only"):
        at_clients(lambda x: table.fill(x), ())([1])


def test_a_cached_function_runs_once_in_a_worker(local, capsys):
    @functools.cache
    def load():
        print("loading")
        return 5

    program = at_clients(lambda x: x + load())
    assert [program([1, 2]) for _ in range(2)] == [[6, 7]] * 2
    assert capsys.readouterr().out == "loading\n"


def test_a_variable_that_cannot_be_sent_is_named(local):
    lock = threading.Lock()

    def helper():
        return lock.locked()

    with pytest.raises(TypeError, match="it uses 'helper', which uses 'lock'"):
        at_clients(lambda _: helper(), bool)([1])


def test_a_print_arrives_once_even_if_nothing_reads_the_result(executor, capsys):
    shout = fc.python_computation(lambda x: print("client", x, "é"), I32, result=())
    program = mapped(fc.federated_computation(lambda x: (shout(x), x)[1], I32))
    assert program(range(3)) == [0, 1, 2]
    assert sorted(capsys.readouterr().out.splitlines()) == [f"client {n} é" for n in range(3)]


def test_a_breakpoint_in_a_worker_says_where_to_debug(local):
    with pytest.raises(ClientError, match="Debug on a ReferenceExecutor"):
        at_clients(lambda _: breakpoint(), ())([1])


def test_a_worker_that_dies_is_named_and_replaced(warm):
    program = at_clients(lambda x: os._exit(x) if x else 0)
    with pytest.raises(ComputationError, match="for client 'b' died: it exited with code 7"):
        call_on(warm[4], program, {"b": 7})
    assert call_on(warm[4], program, [0] * 4) == [0] * 4


@pytest.mark.parametrize(
    ("start", "deadline", "message"),
    [
        ("raise SystemExit('no licence')", 600, r"(?s)could not start: it exited.*no licence"),
        ("import time; time.sleep(600)", 0.5, "could not start within 0.5 s"),
    ],
)
def test_a_worker_that_cannot_start_gives_the_reason_in_time(
    start, deadline, message, tmp_path, monkeypatch
):
    (tmp_path / "sitecustomize.py").write_text(start)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr("fedcontract.executors.workers.processes.START_SECONDS", deadline)
    before, started = descendants(), time.monotonic()
    with pytest.raises(ComputationError, match=message):
        run_on(LocalExecutor(workers=2), at_clients(lambda x: x), range(20))
    assert time.monotonic() - started < 60 and descendants() <= before


def test_closing_ends_idle_and_busy_workers(tmp_path):
    def work(is_slow):
        if is_slow:
            (tmp_path / "busy").touch()
            time.sleep(600)
        return 0

    before, executor = descendants(), LocalExecutor(workers=2)
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(call_on, executor, at_clients(work), [1, 0])
        while not ((tmp_path / "busy").exists() or call.done()):
            time.sleep(0.01)
        assert descendants() - before
        executor.close()
        assert isinstance(call.exception(60), CancelledError)
    assert descendants() <= before


SCRIPT = """
import os, sys, time
import numpy as np, psutil
import fedcontract as fc

started = time.process_time()
hello = fc.federated_computation(lambda: "Hello")()
print(hello, time.process_time() - started < 5 and not psutil.Process().children())

@fc.python_computation(np.int32, result=(np.int64, np.float32))
def draw(_):
    import torch

    return os.getpid(), torch.rand(())

@fc.federated_computation(fc.FederatedType(np.int32, fc.CLIENTS))
def draws(values):
    return fc.federated_map(draw, values)

context = fc.backends.native.create_local_execution_context(0, 1)
for _ in range(2):
    with fc.framework.use_context(context.derive(seed=0)):
        (worker, first), (_, second) = draws([0, 0])
    print(first, second)
print(worker, "torch" in sys.modules)
"""


def test_a_script_needs_no_main_guard_seeds_a_late_import_and_leaves_no_process(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    ran = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert (ran.returncode, ran.stderr) == (0, "")
    hello, cold, warm, (worker, has_torch) = map(str.split, ran.stdout.splitlines())
    assert hello == ["b'Hello'", "True"] and has_torch == "False"
    assert cold == warm and cold[0] != cold[1]
    assert not psutil.pid_exists(int(worker))
