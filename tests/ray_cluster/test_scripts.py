"""A user's script with no Ray, with none that is running, and with one from `ray start`."""

import json
import os
import subprocess
import sys
import tempfile
import textwrap

from ray_cluster.support import ON_ONE_WORKER

pytestmark = ON_ONE_WORKER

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


def test_ray_that_the_executor_starts_stays_on_loopback_and_ends_with_it():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as no_cluster_here:
        seen = run(
            """
            os.environ.pop("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", None)
            import psutil

            before = dict(os.environ)
            executor = fc.backends.ray.RayFederatedExecutor()
            fc.framework.set_default_executor(executor)
            home = fc.python_computation(lambda: os.path.expanduser("~"), result=np.str_)
            seen = {"total": int(total([1, 2])), "home": home().decode()}
            started = psutil.Process().children(recursive=True)
            pids = {os.getpid(), *(process.pid for process in started)}
            sockets = [x for x in psutil.net_connections() if x.pid in pids]
            seen["listeners"] = [x.laddr.ip for x in sockets if x.status == "LISTEN"]
            executor.close()
            seen["left"] = [process.name() for process in started if process.is_running()]
            seen["changed"] = [name for name in before if os.environ.get(name) != before[name]]
            print(json.dumps(seen))
            """,
            RAY_TMPDIR=no_cluster_here,
        )
    assert {ip.removeprefix("::ffff:") for ip in seen.pop("listeners")} == {"127.0.0.1"}
    assert seen == {"total": 3, "home": os.environ["HOME"], "left": [], "changed": []}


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
