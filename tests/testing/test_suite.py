"""Our executors and those of the examples pass the suite."""

import functools
import runpy
from pathlib import Path

import fedcontract as fc

EXAMPLES = Path(__file__).parents[2] / "examples"
ProcessExecutor = runpy.run_path(str(EXAMPLES / "process_pool_executor.py"))["ProcessExecutor"]
CountingExecutor = runpy.run_path(str(EXAMPLES / "counting_executor.py"))["CountingExecutor"]


class TestReference(fc.testing.ExecutorSuite):
    executor_factory = fc.framework.ReferenceExecutor


class TestLocal(fc.testing.ExecutorSuite):
    executor_factory = functools.partial(fc.framework.LocalExecutor, workers=4)
    identical_to = functools.partial(fc.framework.LocalExecutor, workers=1)


class TestLocalUnfused(fc.testing.ExecutorSuite):
    executor_factory = functools.partial(fc.framework.LocalExecutor, fuse=False)


class TestProcessPoolExample(fc.testing.ExecutorSuite):
    executor_factory = functools.partial(ProcessExecutor, workers=1)
    identical_to = fc.framework.LocalExecutor


class TestCountingExample(fc.testing.ExecutorSuite):
    @staticmethod
    def executor_factory():
        return CountingExecutor(fc.framework.LocalExecutor())


def test_process_pool_example_is_under_sixty_lines():
    assert (EXAMPLES / "process_pool_executor.py").read_bytes().count(b"\n") < 60
