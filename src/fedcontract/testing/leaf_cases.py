"""The executor suite's cases for local computations, up to a round of federated averaging."""

from __future__ import annotations

import functools
import importlib
import traceback
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from fedcontract import learning
from fedcontract.data.batching import batches
from fedcontract.executors.context import ExecutionContext
from fedcontract.executors.interface import Executor
from fedcontract.executors.reference import ReferenceExecutor
from fedcontract.ir.failures import ClientError
from fedcontract.python.decorator import python_computation
from fedcontract.tensorflow import computation as tf_computation
from fedcontract.testing.harness import Harness
from fedcontract.testing.intrinsic_cases import NUMBERS, VECTOR, VECTORS, clients
from fedcontract.testing.values import assert_values_close, assert_values_equal
from fedcontract.tracing import intrinsics as ops
from fedcontract.tracing.federated import federated_computation as federated
from fedcontract.types.algebra import SequenceType, TensorType

_RATE = 0.1


class LeafCases(Harness):
    """Stages that hold leaves, which an executor may have to send elsewhere or to fuse."""

    identical_to: ClassVar[Callable[[], Executor] | None] = None
    adds_in_order_of_arrival: ClassVar[bool] = False
    draws_in_secret: ClassVar[bool] = False

    def test_tensorflow_leaf_feeds_an_aggregate_and_outputs(self) -> None:
        squashed = np.tanh(VECTORS)
        result = self._call(_mapped_and_summed(_tensorflow().tanh), VECTORS)
        assert_values_close(result, (squashed, squashed.sum(0)), atol=1e-5)

    def test_sequences_of_each_kind_in_one_cohort(self) -> None:
        tf, data = _tensorflow(), SequenceType(TensorType(np.int64, [None]))
        total = tf_computation(
            lambda data: data.reduce(np.int64(0), lambda n, batch: n + tf.reduce_sum(batch)), data
        )
        totals = federated(
            lambda data: (ops.federated_map(total, data), ops.sequence_length(data)), clients(data)
        )
        cohort = [
            tf.data.Dataset.range(5).map(lambda n: n * n).batch(2),
            batches(np.arange(4, dtype=np.int64), 3),
            [[1, 2], [], [4]],
            tf.data.Dataset.range(0).batch(1),
        ]
        assert_values_equal(self._call(totals, cohort), ([30, 6, 7, 0], [3, 2, 3, 0]))

    def test_failure_in_a_tensorflow_leaf_names_the_client(self) -> None:
        values = VECTORS.copy()
        values[7, 1] = np.nan
        with self.assertRaisesRegex(ClientError, "not a reading") as caught:
            self._call(_mapped_and_summed(_finite), values)
        self.assertEqual(list(caught.exception.failures), ["7"])

    def test_python_leaf_feeds_an_aggregate_and_outputs(self) -> None:
        ordered = np.sort(VECTORS)
        assert_values_close(self._call(_sorting(), VECTORS), (ordered, ordered.sum(0)), atol=1e-5)

    def test_exception_in_a_python_leaf_keeps_its_client_type_and_traceback(self) -> None:
        with self.assertRaisesRegex(ClientError, "ValueError: not a reading") as caught:
            self._call(_sorting(), {"north": VECTORS[0], "south": [0, np.nan, 0]})
        self.assertEqual(list(caught.exception.failures), ["south"])
        self.assertIn("in _sorted", "".join(traceback.format_exception(caught.exception)))

    def test_random_ops_differ_by_client_and_call_and_follow_the_seed(self) -> None:
        noisy, zeros = _mapped_and_summed(_noisy), np.zeros_like(VECTORS)
        context = ExecutionContext(self.executor, seed=1)
        first, second = (self._call_in(context, noisy, zeros) for _ in range(2))
        other = self._call(noisy, zeros, seed=2)
        draws = {row.tobytes() for each, _ in (first, second, other) for row in each}
        self.assertEqual(len(draws), 3 * len(zeros))
        assert_values_close(first[1], np.sum(first[0], 0), atol=1e-5)  # Each is drawn only once.
        expected = self._call_in(ExecutionContext(ReferenceExecutor(), seed=1), noisy, zeros)
        if self.draws_in_secret:
            for known in (expected, self._call(noisy, zeros, seed=1)):
                self.assertFalse(np.isclose(first[0], known[0]).all(1).any())
        else:
            assert_values_close(first, expected, atol=1e-5)

    def test_round_of_federated_averaging_matches_numpy(self) -> None:
        data, deltas = _examples(), []
        for own in data:
            weights = np.zeros((3, 1))
            for x, y in own:
                weights -= _RATE * 2 * x.T @ (x @ weights - y) / len(x)
            deltas.append(weights)
        result = self._train(self.executor, dropout=0.0, rounds=1)
        assert_values_close(result, [np.average(deltas, 0, NUMBERS)], atol=1e-5)

    def test_one_seed_gives_the_same_bits(self) -> None:
        dropout = 0.0 if self.draws_in_secret else 0.5
        weights, again = (self._train(self.executor, dropout, rounds=2) for _ in range(2))
        if self.adds_in_order_of_arrival:
            assert_values_close(again, weights)
        else:
            assert_values_equal(again, weights)
        if (make_other := type(self).identical_to) is not None:
            other = make_other()
            self.addCleanup(other.close)
            assert_values_equal(weights, self._train(other, dropout, rounds=2))

    def _train(self, executor: Executor, dropout: float, rounds: int) -> Any:
        process, context = _fed_avg(dropout), ExecutionContext(executor, seed=0)
        state = self._call_in(context, process.initialize)
        for _ in range(rounds):
            state, _ = self._call_in(context, process.next, state, _examples())
        return self._call_in(context, process.get_model_weights, state).trainable


def _tensorflow() -> Any:
    return importlib.import_module("tensorflow")


def _finite(x: Any) -> Any:
    return _tensorflow().debugging.check_numerics(x, "not a reading")


def _noisy(x: Any) -> Any:
    return x + _tensorflow().random.normal([3])


def _sorted(x: Any) -> Any:
    if np.isnan(x).any():
        raise ValueError("not a reading")
    return np.sort(x)


@functools.cache
def _sorting() -> Any:
    leaf = python_computation(_sorted, VECTOR, result=VECTOR, name="fedcontract.testing.sorted")
    return _program(leaf)


# Tracing costs more than running, so all the executors in a process share these programs.
@functools.cache
def _mapped_and_summed(function: Callable[[Any], Any]) -> Any:
    return _program(tf_computation(lambda x: function(x), VECTOR))


def _program(leaf: Any) -> Any:
    def program(values: Any) -> Any:
        mapped = ops.federated_map(leaf, values)
        return mapped, ops.federated_sum(mapped)

    return federated(program, clients(VECTOR))


@functools.cache
def _fed_avg(dropout: float) -> Any:
    keras = importlib.import_module("keras")

    def model_fn() -> Any:
        line = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        return learning.models.from_keras_model(
            keras.Sequential([keras.Input([3]), keras.layers.Dropout(dropout, seed=0), line]),
            loss=keras.losses.MeanSquaredError(),
            input_spec=(TensorType(np.float32, [None, 3]), TensorType(np.float32, [None, 1])),
        )

    return learning.algorithms.build_weighted_fed_avg(
        model_fn, client_optimizer_fn=learning.optimizers.build_sgdm(_RATE)
    )


def _examples() -> list[Any]:
    """For each client, ragged batches of points on one plane."""
    return [batches((VECTORS[:n], VECTORS[:n].sum(1, keepdims=True)), 4) for n in NUMBERS]
