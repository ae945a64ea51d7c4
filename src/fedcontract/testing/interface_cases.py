"""The executor suite's cases for the parts of the interface that an ordinary call never reaches."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fedcontract import arrays
from fedcontract.executors.context import ExecutionContext
from fedcontract.executors.interface import Invocation, UnsupportedError
from fedcontract.ir import noise
from fedcontract.jax import computation as jax_computation
from fedcontract.python.decorator import python_computation
from fedcontract.tensorflow import computation as tf_computation
from fedcontract.testing.harness import Harness
from fedcontract.testing.intrinsic_cases import clients, server
from fedcontract.testing.types import assert_types_equal
from fedcontract.testing.values import assert_values_equal
from fedcontract.tracing import intrinsics as ops
from fedcontract.tracing.context import use_context
from fedcontract.tracing.federated import federated_computation as federated
from fedcontract.types.algebra import TensorType

_USES: dict[str, Callable[[Any], Any]] = {
    "sum": ops.federated_sum,
    "min": ops.federated_min,
    "max": ops.federated_max,
    "secure_sum": lambda n: ops.federated_secure_sum(n, 9),
    "custom": lambda n: ops.federated_aggregate(
        n, 0, lambda a, b: a + b, lambda a, b: a + b, lambda total: total
    ),
    "collect": ops.federated_collect,
    "tensorflow": lambda n: ops.federated_map(tf_computation(lambda n: -n, np.int32), n),
    "jax": lambda n: ops.federated_map(jax_computation(lambda n: -n, np.int32), n),
    "python": lambda n: ops.federated_map(
        python_computation(operator.neg, np.int32, result=np.int32, name="fedcontract.testing.neg"),
        n,
    ),
}


class InterfaceCases(Harness):
    """The four `create_*` methods one by one, and refusals."""

    def test_structs_and_selections_feed_calls(self) -> None:
        executor, number = self.executor, TensorType(np.int32)
        divide = federated(lambda a, b: (a // b, a % b), number, number)
        invocation = Invocation(divide.body, [], np.zeros((), np.int64), bytes(noise.KEY_BYTES))
        pair = executor.create_struct(
            [executor.create_value(np.array(n, np.int32), number) for n in (17, 5)]
        )
        assert_types_equal(pair, [number, number])
        both = executor.create_call(executor.create_value(invocation, divide.type_signature), pair)
        remainder = executor.create_selection(both, 1)
        assert_types_equal(remainder, number)
        assert_values_equal((both.compute(), remainder.compute()), ((3, 2), 2))

    def test_what_is_unsupported_is_refused_by_name_before_anything_runs(self) -> None:
        if not self.executor.unsupported:
            self.skipTest("The executor declares nothing unsupported.")
        for feature in self.executor.unsupported:
            if feature not in _USES:
                self.fail(f"{feature!r} is not a feature. These are: {', '.join(_USES)}.")
            with (
                use_context(ExecutionContext(self.executor)),
                self.assertRaisesRegex(UnsupportedError, feature),
            ):
                _failing_before(_USES[feature])(0, [1, 2])


def _failing_before(use: Callable[[Any], Any]) -> Any:
    """A program whose very first step fails if it is given 0, so that running it shows."""

    def program(gate: Any, values: Any) -> Any:
        passed = ops.federated_map(lambda n: arrays.require(n > 0, n, "a step was run"), gate)
        return use(ops.federated_map(lambda a, b: a + b, (ops.federated_broadcast(passed), values)))

    return federated(program, server(np.int32), clients(np.int32))
