import gc
import os
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import fedcontract as fc

EXECUTORS = {
    "reference": fc.framework.ReferenceExecutor,
    "local": fc.framework.LocalExecutor,
}
RAY_TESTS = "tests/ray_cluster/"

collect_ignore = ["startup"]

# PyTorch's idle threads would otherwise spin, on a core that the other tests need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """A process runs whole files, in order, so their fixtures are made once. Ray's count as one."""
    from xdist.scheduler import LoadFileScheduling

    class Scheduler(LoadFileScheduling):
        def _split_scope(self, nodeid):
            return RAY_TESTS if nodeid.startswith(RAY_TESTS) else super()._split_scope(nodeid)

    config.option.loadscopereorder = False  # That would leave the files of a few slow tests last.
    return Scheduler(config, log)


def pytest_collection_modifyitems(items):
    """Ray's tests take minutes together, so they begin first and nothing waits for their end."""
    items.sort(key=lambda item: not item.nodeid.startswith(RAY_TESTS))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The frameworks' modules are millions of objects, which no garbage collection need visit."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(*gc.get_threshold()[:2], 100)
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def _seed_the_global_generators():
    """First weights and cohorts come from them, and must not depend on the earlier tests."""
    random.seed(0)
    np.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


# For what a module makes as it is imported, for fixtures of any scope, and for the test itself.
pytest_collectstart = pytest_runtest_setup = pytest_runtest_call = _seed_the_global_generators


@pytest.fixture(params=EXECUTORS)
def executor(request):
    """Runs the test once on each executor."""
    executor = EXECUTORS[request.param]()
    with fc.framework.use_context(fc.framework.ExecutionContext(executor)):
        yield executor
    executor.close()


@pytest.fixture(scope="session", autouse=True)
def _hide_the_developers_ray():
    """A test must not join a cluster that it did not start."""
    folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    with folder, pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        patch.setenv("RAY_TMPDIR", folder.name)
        yield


@pytest.fixture(scope="session", autouse=True)
def _start_processes_sooner():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).with_name("startup")), prepend=os.pathsep)
        patch.setenv("RAY_worker_niceness", "0")  # Otherwise the other tests would starve them.
        # Actors have their own variables, so Ray never gives them a worker that it started early.
        patch.setenv("RAY_enable_worker_prestart", "0")
        patch.setenv("RAY_prestart_worker_first_driver", "0")
        yield


@pytest.fixture(autouse=True)
def _keep_tensorflows_kernels():
    """Commands turn oneDNN off. A later test's workers would then round unlike this process."""
    was_set = "TF_ENABLE_ONEDNN_OPTS" in os.environ
    yield
    if not was_set:
        os.environ.pop("TF_ENABLE_ONEDNN_OPTS", None)


@pytest.fixture(autouse=True)
def _forget_tensorflows_seed():
    """Under a global seed, `tf.data` repeats its draws in each pass, so no test may inherit one."""
    yield
    if (tf := sys.modules.get("tensorflow")) and tf.compat.v1.get_seed(None) != (None, None):
        tf.random.set_seed(None)
