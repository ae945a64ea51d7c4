"""A call gives the same value in a script, a thread, an event loop and a notebook."""

import asyncio
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import nbclient
import nbformat
import pytest
import tensorflow as tf
from engine.helpers import F32, clients

import fedcontract as fc

SCRIPT = """
import sys
import numpy as np
import fedcontract as fc

@fc.federated_computation(fc.FederatedType(np.float32, fc.CLIENTS))
def mean_square(x):
    return fc.federated_mean(fc.federated_map(lambda x: x * x, x))

print(fc.federated_computation(lambda: "Hello")(), mean_square([1, 3]))
"""


def define(scale):
    square = fc.tf_computation(lambda x: scale * tf.square(x), F32)
    return fc.federated_computation(
        lambda x: fc.federated_mean(fc.federated_map(square, x)), clients(F32)
    )


def test_a_script_runs_and_exits_with_no_framework_imported():
    script = SCRIPT + "print({'tensorflow', 'keras', 'jax', 'ray'} & set(sys.modules))"
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60)
    assert output.splitlines() == ["b'Hello' 5.0", "set()"]


def test_threads_define_and_call_at_once(executor):
    shared, context = define(1), fc.framework.ExecutionContext(executor)

    def work(scale):
        with fc.framework.use_context(context):
            return define(scale)([1, 3]), shared([scale] * 20)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [(5 * n, n * n) for n in range(8)]


@pytest.mark.parametrize("library", ["asyncio", "uvloop"])
def test_a_call_works_inside_a_running_event_loop(executor, library):
    mean_square = define(1)

    async def serve():
        return mean_square([1, 3]), await asyncio.to_thread(mean_square, [1, 3])

    assert pytest.importorskip(library).run(serve()) == (5, 5)


def test_a_notebook_gets_results_and_its_own_lines_in_errors(monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)  # noqa: PTH120
    slip = "fc.federated_computation(lambda oops: fc.federated_sum(oops), np.float32)"
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, [SCRIPT, slip])))
    nbclient.NotebookClient(notebook, timeout=60, allow_errors=True).execute()
    printed, error = (cell.outputs[-1] for cell in notebook.cells)
    assert printed.text == "b'Hello' 5.0\n"
    assert error.ename == "TypeError" and slip in error.evalue
