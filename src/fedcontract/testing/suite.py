"""The tests that every executor must pass."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar

import numpy as np

from fedcontract import arrays
from fedcontract.executors.context import ExecutionContext
from fedcontract.executors.remote import QuorumError
from fedcontract.executors.terms import SIMULATED
from fedcontract.executors.turnout import Turnout
from fedcontract.ir.failures import ClientError, ComputationError
from fedcontract.testing.interface_cases import InterfaceCases
from fedcontract.testing.intrinsic_cases import (
    NUMBERS,
    VECTOR,
    VECTORS,
    IntrinsicCases,
    clients,
    server,
)
from fedcontract.testing.leaf_cases import LeafCases
from fedcontract.testing.sum_cases import SumCases
from fedcontract.testing.values import assert_values_close, assert_values_equal
from fedcontract.tracing import intrinsics as ops
from fedcontract.tracing.federated import federated_computation as federated


class ExecutorSuite(IntrinsicCases, SumCases, LeafCases, InterfaceCases):
    """The tests that every executor must pass, for pytest, absltest or unittest.

    A subclass sets `executor_factory`, which is called once, with no argument. It may also set
    `cohort_sizes`, and `identical_to`: the factory of an executor that must give the same bits.
    A case that needs something in the executor's `unsupported` checks the refusal, and then skips.
    """

    cohort_sizes: ClassVar[Sequence[int]] = (1, 99, 100, 101, 1000)

    def test_two_inputs_match_numpy_at_any_cohort_size(self) -> None:
        def program(a: Any, b: Any) -> Any:
            products = ops.federated_map(lambda a, b: a * b, (a, b))
            return ops.federated_mean(products), products

        computation = federated(program, clients(VECTOR), clients(VECTOR))
        for size in self.cohort_sizes:
            a, b = np.random.default_rng(size).random((2, size, 3), np.float32)
            mean, products = self._call(computation, a, b)
            label = f"{size} clients"
            assert_values_close({label: (mean, products)}, {label: ((a * b).mean(0), a * b)})

    def test_no_clients(self) -> None:
        summary = federated(
            lambda x: (ops.federated_sum(x), ops.federated_mean(x), ops.federated_map(abs, x)),
            clients(np.float32),
        )
        assert_values_equal(self._call(summary, []), (0, np.nan, []))

    def test_clients_in_mappings_are_matched_and_returned_by_id(self) -> None:
        differences = federated(
            lambda a, b: ops.federated_map(lambda a, b: a - b, (a, b)), *[clients(np.int32)] * 2
        )
        result = self._call(differences, {"zoë": 5, 7: 1, "a": 0}, {"a": 4, 7: 1, "zoë": 2})
        assert_values_equal(result, {"zoë": 3, 7: 0, "a": -4})

    def test_outputs_can_be_the_inputs_of_the_next_call(self) -> None:
        add = federated(
            lambda a, b: ops.federated_map(lambda a, b: a + b, (a, b)), *[clients(np.int32)] * 2
        )
        state = self._call(add, {"a": 0, "b": 0, "c": 0}, {"a": 1, "b": 2, "c": 3})
        state = self._call(add, {"c": state["c"], "a": state["a"]}, {"c": 10, "a": 20})
        assert_values_equal(state, {"c": 13, "a": 21})

    def test_arguments_are_left_as_they_were(self) -> None:
        total = federated(
            lambda x, shared: ops.federated_sum(
                ops.federated_map(lambda x, y: x + y, (x, ops.federated_broadcast(shared)))
            ),
            clients(VECTOR),
            server(VECTOR),
        )
        values = VECTORS.copy()
        self._call(total, values, values[0])
        assert_values_equal(values, VECTORS)

    def test_each_failing_client_is_named_and_the_next_call_works(self) -> None:
        def checked(n: Any) -> Any:
            return arrays.require(n > 0, n, "not positive")

        total = federated(
            lambda n: ops.federated_sum(ops.federated_map(checked, n)), clients(np.int32)
        )
        cohort = {f"site {n}": -1 if n in (2, 3, 17) else 1 for n in range(19)}
        with self.assertRaisesRegex(ClientError, r"(?s)'site 2'.*checked.*not positive") as caught:
            self._call(total, cohort)
        self.assertEqual(list(caught.exception.failures), ["site 2", "site 3", "site 17"])
        assert_values_equal(self._call(total, NUMBERS), sum(NUMBERS))

    def test_a_round_goes_on_without_the_clients_that_fail(self) -> None:
        def program(numbers: Any) -> Any:
            checked = ops.federated_map(lambda n: arrays.require(n > 0, n, "not positive"), numbers)
            return ops.federated_sum(checked), checked

        computation = federated(program, clients(np.int32))
        cohort = {f"site {n}": -1 if n in (2, 3, 17) else n + 1 for n in range(19)}
        expected = self._call(computation, {x: n for x, n in cohort.items() if n > 0})
        turnout = Turnout(list(cohort), SIMULATED.of_a_round())
        try:
            result = ExecutionContext(self.executor).invoke_round(
                computation, lambda left: {x: cohort[x] for x in left}, turnout
            )
        except QuorumError:
            if turnout.failures:
                raise
            self.skipTest("The executor has a quorum of its own.")
        assert_values_equal(result, expected)

    def test_secure_sum_refuses_a_value_past_its_bound(self) -> None:
        total = federated(lambda n: ops.federated_secure_sum(n, 10), clients(np.int32))
        with self.assertRaises(ClientError) as caught:
            self._call(total, [10, 11, 0])
        self.assertEqual(list(caught.exception.failures), ["1"])

    def test_failure_at_the_server_blames_no_client(self) -> None:
        share = federated(
            lambda n: ops.federated_map(lambda total: 6 // total, ops.federated_sum(n)),
            clients(np.int32),
        )
        with self.assertRaises(ComputationError) as caught:
            self._call(share, [1, -1])
        self.assertNotIsInstance(caught.exception, ClientError)

    def test_calls_from_threads_do_not_mix(self) -> None:
        def program(factor: Any, values: Any) -> Any:
            scaled = ops.federated_map(
                lambda a, b: a * b, (ops.federated_broadcast(factor), values)
            )
            return ops.federated_sum(scaled), scaled

        computation = federated(program, server(np.int32), clients(np.int32))
        cohorts = {factor: NUMBERS[factor:] for factor in range(1, 9)}
        with ThreadPoolExecutor(4) as threads:
            results = list(threads.map(lambda k: self._call(computation, k, cohorts[k]), cohorts))
        expected = [(k * sum(own), [k * n for n in own]) for k, own in cohorts.items()]
        assert_values_equal(results, expected)
