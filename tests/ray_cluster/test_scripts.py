"""A user's script with no Ray, with none that is running, and with one from `ray start`."""

import json
import os
import subprocess
import sys
import tempfile
import textwrap

import pytest
from engine.test_forks import PRELUDE as FORKING
from engine.test_forks import assert_refused

HAS_FORK = sys.platform != "win32"
PRELUDE = """
import json, os, sys
import numpy as np
import fedcontract as fc

total = fc.federated_computation(fc.federated_sum, fc.FederatedType(np.int32, fc.CLIENTS))
"""


def run(script, before="", **variables):
    """What a script prints last, as JSON."""
    command = [sys.executable, "-c", before + PRELUDE + textwrap.dedent(script)]
    finished = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=300
    )
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout.splitlines()[-1])


def test_without_ray_the_rest_works_and_the_extra_is_named():
    result, message = run(
        """
        try:
            fc.backends.ray.RayFederatedExecutor()
        except ImportError as error:
            print(json.dumps([int(total([1, 2])), str(error)]))
        """,
        before="import sys; sys.modules['ray'] = sys.modules['psutil'] = None",
    )
    assert result == 3
    assert 'pip install "fedcontract[ray]"' in message
    assert "the default executor needs no Ray" in message


@pytest.fixture(scope="module")
def own_ray():
    """What a script sees whose executors start one Ray after another, and which forks meanwhile."""
    script = """
        os.environ.pop("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", None)
        import psutil

        gc.disable()  # So that it is the child that would free what Ray has left behind.
        before, new = dict(os.environ), fc.backends.ray.RayFederatedExecutor
        new().close()
        executor = new()
        fc.framework.set_default_executor(executor)
        *refusals, _, _ = in_a_child(lambda: total([1]), new, executor.close, gc.collect)
        home = fc.python_computation(lambda: os.path.expanduser("~"), result=np.str_)
        seen = {"total": int(total([1, 2])), "home": home().decode()}
        started = psutil.Process().children(recursive=True)
        pids = {os.getpid(), *(process.pid for process in started)}
        sockets = [x for x in psutil.net_connections() if x.pid in pids]
        seen["listeners"] = [x.laddr.ip for x in sockets if x.status == "LISTEN"]
        executor.close()
        seen["left"] = [process.name() for process in started if process.is_running()]
        seen["changed"] = [name for name in before if os.environ.get(name) != before[name]]
        seen["refusals"] = refusals + in_a_child(new, gc.collect)[:1]
        print(json.dumps(seen))
        """
    before = FORKING if HAS_FORK else "import gc; in_a_child = lambda *jobs: [None] * len(jobs)"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as no_cluster_here:
        return run(script, before, RAY_TMPDIR=no_cluster_here)


def test_ray_that_the_executor_starts_stays_on_loopback_and_ends_with_it(own_ray):
    assert {ip.removeprefix("::ffff:") for ip in own_ray["listeners"]} == {"127.0.0.1"}
    assert (own_ray["home"], own_ray["left"], own_ray["changed"]) == (os.environ["HOME"], [], [])


@pytest.mark.skipif(not HAS_FORK, reason="It forks")
def test_a_second_executor_starts_and_a_forked_process_leaves_it_alone(own_ray):
    assert own_ray["total"] == 3
    assert_refused(own_ray["refusals"], "Ray")


def test_cluster_that_runs_on_this_machine_is_joined_and_left_running(cluster):
    result, nodes = run(
        """
        import ray

        executor = fc.backends.ray.RayFederatedExecutor(client_resources={"GPU": 1})
        fc.framework.set_default_executor(executor)
        seen = [int(total([1, 2])), [node["NodeID"] for node in ray.nodes()]]
        executor.close()
        print(json.dumps(seen))
        """
    )
    assert result == 3
    assert cluster.head.node_id in nodes
    assert cluster.head.remaining_processes_alive()
