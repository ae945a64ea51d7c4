"""Functions from the cells of a real kernel run in its workers."""

import re

import nbclient
import nbformat
import psutil

SETUP = """
import os
import numpy as np
import fedcontract as fc

fc.backends.native.set_local_execution_context(0, 2)
scale = 2

@fc.python_computation(np.int32, result=np.int64)
def share(x):
    print("scaled", scale * x)
    assert x, "no share"
    return os.getpid()

shares = fc.federated_computation(
    lambda values: fc.federated_map(share, values), fc.FederatedType(np.int32, fc.CLIENTS)
)
"""
CELLS = [SETUP, "set(shares([1, 2])) - {os.getpid()}", "scale = 3\n_ = shares([5])", "shares([0])"]


def test_prints_reach_their_cell_and_errors_quote_it(monkeypatch, tmp_path):
    for variable in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(variable, str(tmp_path / variable))
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    nbclient.NotebookClient(notebook, timeout=120, allow_errors=True).execute()
    printed = [
        sorted("".join(x.text for x in cell.outputs if x.get("name") == "stdout").splitlines())
        for cell in notebook.cells
    ]
    assert printed == [[], ["scaled 2", "scaled 4"], ["scaled 15"], ["scaled 0"]]
    (error,) = (output for output in notebook.cells[3].outputs if output.output_type == "error")
    assert error.ename == "ClientError" and 'assert x, "no share"' in error.evalue
    (result,) = (output.data for output in notebook.cells[1].outputs if "data" in output)
    workers = [int(number) for number in re.findall(r"\((\d+)\)", result["text/plain"])]
    assert workers
    alive = [psutil.Process(worker) for worker in workers if psutil.pid_exists(worker)]
    assert psutil.wait_procs(alive, timeout=60)[1] == []
