"""The base class of the executor suite's cases: one executor, and checked calls on it."""

from __future__ import annotations

import unittest
from collections.abc import Callable
from typing import Any, ClassVar

from fedcontract.compiler.staging import plan_of
from fedcontract.executors.context import ExecutionContext
from fedcontract.executors.interface import Executor, UnsupportedError
from fedcontract.testing.types import assert_has_type
from fedcontract.tracing.computation import Computation
from fedcontract.tracing.context import use_context


class Harness(unittest.TestCase):
    """Makes one executor for a class of tests, and closes it after the last."""

    executor_factory: ClassVar[Callable[[], Executor]]
    executor: ClassVar[Executor]

    @classmethod
    def setUpClass(cls) -> None:
        super().setUpClass()
        if not hasattr(cls, "executor_factory"):
            if cls.__module__.startswith(f"{__package__}."):
                raise unittest.SkipTest("The suite runs in its subclasses.")
            raise TypeError(f"{cls.__name__} needs an executor_factory, such as MyExecutor.")
        cls.executor = cls.executor_factory()
        cls.addClassCleanup(cls.executor.close)

    def _call(self, computation: Computation, *args: Any, **options: Any) -> Any:
        """Call a computation in a new context with these options, and check the result's type."""
        return self._call_in(ExecutionContext(self.executor, **options), computation, *args)

    def _call_in(self, context: ExecutionContext, computation: Computation, *args: Any) -> Any:
        lacking = sorted(plan_of(computation.body).features & set(context.executor.unsupported))
        with use_context(context):
            if lacking:
                with self.assertRaises(UnsupportedError) as refusal:
                    computation(*args)
                for feature in lacking:
                    self.assertIn(feature, str(refusal.exception))
                self.skipTest(f"Refused by name, as declared: {', '.join(lacking)}.")
            result = computation(*args)
        assert_has_type(result, computation.type_signature.result)
        return result
