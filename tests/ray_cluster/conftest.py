import contextlib
import os
import site
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import ray
from ray.cluster_utils import Cluster

import fedcontract as fc

NO_TPU = {"TPU": 0}  # Counting them would ask a cloud's metadata service.


class TwoNodes:
    """A head and one other node. Each has a CPU and two slots, and only the head a GPU."""

    def __init__(self):
        self._cluster = Cluster()
        self.head = self._add(
            num_gpus=1,
            include_dashboard=False,
            no_monitor=True,  # It is the autoscaler.
            _system_config={"health_check_period_ms": 300, "health_check_initial_delay_ms": 0},
        )
        self.other = self._add()
        self.address, self.shutdown = self._cluster.address, self._cluster.shutdown

    def kill_other(self):
        self._cluster.remove_node(self.other, allow_graceful=False)
        self.other = None

    def restore_other(self):
        self.other = self.other or self._add()

    def _add(self, **options):
        return self._cluster.add_node(
            num_cpus=1,
            include_log_monitor=False,
            memory=2**30,
            resources={"slot": 2, **NO_TPU},
            node_ip_address="127.0.0.1",
            **options,
        )


@pytest.fixture(scope="package")
def _nodes():
    """The cluster, joined as a user would join it. It listens on loopback, and calls no one."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}", encoding="utf-8")
        settings = {
            "HOME": home,
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled://",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        on_loopback = mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
        with mock.patch.dict(os.environ, settings), on_loopback:
            nodes = TwoNodes()
            try:
                ray.init(address=nodes.address)
                yield nodes
            finally:
                ray.shutdown()
                nodes.shutdown()


@pytest.fixture
def cluster(_nodes):
    """Both nodes, whatever the last test did to one."""
    _nodes.restore_other()
    return _nodes


@pytest.fixture(scope="package")
def shared(_nodes):
    """An executor with a worker on each node, which import TensorFlow once for all tests."""
    with contextlib.closing(fc.backends.ray.RayFederatedExecutor()) as executor:
        yield executor
