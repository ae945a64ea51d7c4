"""The examples, with their clients in processes of their own."""

import contextlib
import json
import os
import runpy
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from ports import free_address

ROOT = Path(__file__).parents[2]
JAVASCRIPT = ROOT / "examples/javascript"


@pytest.fixture
def serve(monkeypatch, capsys):
    """Runs an example's server beside the clients' commands, and returns what it printed."""

    def run(folder, arguments, *clients):
        monkeypatch.setattr("sys.argv", ["server.py", *map(str, arguments)])
        with contextlib.ExitStack() as stack:
            environment, processes = os.environ | {"OMP_NUM_THREADS": "1"}, []
            for command in clients:
                processes.append(stack.enter_context(subprocess.Popen(command, env=environment)))
                stack.callback(processes[-1].kill)
            # If a client dies at its start, the server would wait for it for a day.
            wait_for = "fedcontract.flower.server.SimpleClientManager.wait_for.__defaults__"
            monkeypatch.setattr(wait_for, (120,))
            runpy.run_path(str(folder / "server.py"), run_name="__main__")
            assert [process.wait(60) for process in processes] == [0] * len(clients)
        return capsys.readouterr().out

    return run


# Every package but these is missing for this client. The other three come with those listed.
ONLY_THOSE = """
import importlib.machinery, sys
allowed = {"fedcontract", "cffi", "_cffi_backend", "typing_extensions", *sys.argv[2:]}

finders = list(sys.meta_path)

class OnlyThose(importlib.machinery.PathFinder):
    def find_spec(name, path, target=None):
        is_standard = name in sys.stdlib_module_names or name.startswith("_sysconfigdata")
        if path is not None or is_standard or name in allowed:
            return next(filter(None, (x.find_spec(name, path, target) for x in finders)), None)

sys.meta_path[:] = [OnlyThose]
"""
SMALL_DEVICE = """
import fedcontract.flower as fl

class Client(fl.client.NumPyClient):
    def fit(self, parameters, config):
        return [parameters[0] + 10], 1, {}

fl.client.start_numpy_client(server_address=sys.argv[1], client=Client())
"""
MODULES = {
    "absl-py": ["absl"],
    "attrs": ["attr", "attrs"],
    "grpcio": ["grpc"],
    "ml-dtypes": ["ml_dtypes"],
    "protobuf": ["google"],
}


def edge_requirements():
    lines = (ROOT / "requirements-edge.txt").read_text(encoding="utf-8").splitlines()
    return [line for line in lines if not line.startswith("#")]


def small_device(address, program=SMALL_DEVICE):
    names = [line.partition(">=")[0] for line in edge_requirements()]
    modules = [module for name in names for module in MODULES.get(name, [name])]
    return [sys.executable, "-c", ONLY_THOSE + program, address, *modules]


def test_edge_requirements_are_the_projects_own_but_for_the_large_ones():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    declared = {*project["dependencies"], *project["optional-dependencies"]["deploy"]}
    assert set(edge_requirements()) < declared
    assert not any(line.startswith(("tensorflow", "keras")) for line in edge_requirements())


def test_python_client_needs_only_the_edge_requirements(serve):
    address = free_address()
    printed = serve(JAVASCRIPT, ["--address", address, "--rounds", 2], small_device(address))
    assert printed == "y = 20.0000 x + 20.0000\n"


def test_sites_command_needs_only_the_edge_requirements():
    program = (
        "sys.argv[1:] = 'flower site --insecure --id north --server'.split() + [sys.argv[1]]\n"
        "from fedcontract.cli.main import main; main()"
    )
    folder, command = ROOT / "examples" / "flower_quickstart", small_device(free_address(), program)
    ended = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert "This site's policy does not allow the app" in ended.stderr


@pytest.mark.skipif(
    not (shutil.which("node") and (JAVASCRIPT / "node_modules").exists()),
    reason="needs Node.js, and npm install in examples/javascript",
)
def test_javascript_clients_update_is_in_the_mean_beside_a_python_clients(serve):
    address, points = free_address(), JAVASCRIPT / "points.json"
    printed = serve(
        JAVASCRIPT,
        ["--address", address, "--rounds", 2, "--clients", 2],
        ["node", JAVASCRIPT / "client.js", address, "javascript", points],
        small_device(address),
    )
    (x, y), line = np.transpose(json.loads(points.read_bytes())), np.zeros(2)
    for _ in range(2):
        error = np.polyval(line, x) - y
        stepped = line - 0.1 * 2 * np.array([np.mean(error * x), np.mean(error)])
        line = np.average([stepped, line + 10], axis=0, weights=[len(x), 1])
    assert printed == "y = {:.4f} x + {:.4f}\n".format(*line)
