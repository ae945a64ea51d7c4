"""The executor suite's cases for each intrinsic. None of them needs TensorFlow."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from fedcontract import arrays
from fedcontract.data.batching import batches
from fedcontract.executors.context import ExecutionContext
from fedcontract.executors.reference import ReferenceExecutor
from fedcontract.testing.harness import Harness
from fedcontract.testing.values import assert_values_close, assert_values_equal
from fedcontract.tracing import intrinsics as ops
from fedcontract.tracing.federated import federated_computation as federated
from fedcontract.types.algebra import CLIENTS, SERVER, FederatedType, SequenceType, TensorType

clients = functools.partial(FederatedType, placement=CLIENTS)
server = functools.partial(FederatedType, placement=SERVER)
VECTOR = TensorType(np.float32, [3])

# Enough clients for several chunks of several, with a shorter one at the end.
NUMBERS = [(7 * n) % 19 + 1 for n in range(19)]
VECTORS = np.random.default_rng(0).normal(size=(len(NUMBERS), 3)).astype(np.float32)


class IntrinsicCases(Harness):
    """Each intrinsic, against values that are worked out without the library."""

    def test_sum_counts_each_client_once(self) -> None:
        total = federated(ops.federated_sum, clients({"bit": np.int64, "vector": VECTOR}))
        members = [{"bit": 4**n, "vector": vector} for n, vector in enumerate(VECTORS)]
        expected = {"bit": sum(member["bit"] for member in members), "vector": VECTORS.sum(0)}
        assert_values_close(self._call(total, members), expected, atol=1e-5)

    def test_mean_with_and_without_weights(self) -> None:
        means = federated(
            lambda x, weight: (ops.federated_mean(x), ops.federated_mean(x, weight)),
            clients(VECTOR),
            clients(np.int32),
        )
        expected = VECTORS.mean(0), np.average(VECTORS, 0, NUMBERS)
        assert_values_close(self._call(means, VECTORS, NUMBERS), expected)

    def test_min(self) -> None:
        least = federated(ops.federated_min, clients(VECTOR))
        assert_values_equal(self._call(least, VECTORS + 9), (VECTORS + 9).min(0))

    def test_max(self) -> None:
        greatest = federated(ops.federated_max, clients(VECTOR))
        assert_values_equal(self._call(greatest, VECTORS - 9), (VECTORS - 9).max(0))

    def test_secure_sums(self) -> None:
        totals = federated(
            lambda n: (ops.federated_secure_sum(n, 19), ops.federated_secure_sum_bitwidth(n, 5)),
            clients(np.int32),
        )
        assert_values_equal(self._call(totals, NUMBERS), [sum(NUMBERS)] * 2)

    def test_custom_aggregate(self) -> None:
        # A partial total is of another kind than a value, so `accumulate` cannot pass for `merge`.
        mean_square = federated(
            lambda x: ops.federated_aggregate(
                x,
                (0.0, 0.0),
                lambda partial, x: (partial[0] + x * x, partial[1] + 1),
                lambda left, right: (left[0] + right[0], left[1] + right[1]),
                lambda partial: partial[0] / partial[1],
            ),
            clients(np.float32),
        )
        assert_values_close(self._call(mean_square, NUMBERS), np.mean(np.square(NUMBERS)))

    def test_collect_keeps_the_order_of_the_clients(self) -> None:
        doubled = federated(
            lambda n: ops.federated_collect(ops.federated_map(lambda n: 2 * n, n)),
            clients(np.int32),
        )
        assert_values_equal(self._call(doubled, NUMBERS), [2 * n for n in NUMBERS])

    def test_which_gives_the_ids_of_clients(self) -> None:
        large = federated(
            lambda n: ops.federated_which(ops.federated_map(lambda n: n > 2, n)), clients(np.int32)
        )
        assert_values_equal(self._call(large, {"b": 3, "c": 1, "a": 5}), ["b", "a"])
        assert_values_equal(self._call(large, [0, 3, 4]), ["1", "2"])

    def test_broadcast_zip_and_map_give_each_client_its_own_output(self) -> None:
        shifted = federated(
            lambda x, n: ops.federated_map(
                lambda x, n: {"n": n, "x": x * arrays.cast(n, np.float32)},
                ops.federated_zip((ops.federated_broadcast(x), n)),
            ),
            server(VECTOR),
            clients(np.int32),
        )
        for vector in VECTORS[:2]:  # The second call must not see the first one's broadcast.
            expected = [{"n": n, "x": vector * n} for n in NUMBERS]
            assert_values_close(self._call(shifted, vector, NUMBERS), expected)

    def test_value_and_eval_reach_the_default_number_of_clients(self) -> None:
        placed = federated(
            lambda: (
                ops.federated_sum(ops.federated_value(2, CLIENTS)),
                ops.federated_eval(lambda: 7, CLIENTS),
                ops.federated_map(lambda n: n + 1, ops.federated_eval(lambda: 4, SERVER)),
            )
        )
        assert_values_equal(self._call(placed, default_num_clients=3), (6, [7, 7, 7], 5))

    def test_select(self) -> None:
        chosen = federated(
            lambda keys, table: ops.federated_select(
                keys, ops.federated_value(2, SERVER), table, arrays.take
            ),
            clients(TensorType(np.int32, [None])),
            server(VECTOR),
        )
        result = self._call(chosen, [[2, 0], [], [1]], [10, 20, 30])
        assert_values_equal(result, [[30, 10], [], [20]])

    def test_client_seeds_follow_the_ids(self) -> None:
        seeds = federated(
            lambda seed, _: ops.federated_client_seeds(seed), server(np.int64), clients(np.int32)
        )
        cohort = dict.fromkeys("abc", 0)
        expected = self._call_in(ExecutionContext(ReferenceExecutor()), seeds, 1, cohort)
        assert_values_equal(self._call(seeds, 1, cohort), expected)
        assert_values_equal(self._call(seeds, 1, {"c": 0}), {"c": expected["c"]})

    def test_no_seed_repeats_noise(self) -> None:
        noise = federated(ops.federated_noise, server(TensorType(np.float32, [1000])))
        first, second = (self._call(noise, np.zeros(1000), seed=0) for _ in range(2))
        self.assertFalse(np.array_equal(first, second))
        assert_values_close((first.mean(), first.std()), (0, 1), atol=0.25)

    def test_operators_on_sequences_given_as_lists(self) -> None:
        summary = federated(
            lambda data: ops.federated_zip(
                (
                    ops.sequence_map(lambda n: -n, data),
                    ops.sequence_reduce(data, 0, lambda number, digit: 10 * number + digit),
                    ops.sequence_sum(data),
                    ops.sequence_length(data),
                    ops.sequence_stack(data),
                )
            ),
            clients(SequenceType(np.int32)),
        )
        expected = [([-1, -2, -3], 123, 6, 3, [1, 2, 3]), ([], 0, 0, 0, []), ([-4], 4, 4, 1, [4])]
        assert_values_equal(self._call(summary, [[1, 2, 3], [], [4]]), expected)

    def test_record_sums_clip_each_record(self) -> None:
        total = federated(
            lambda data: ops.sequence_record_sum(data, lambda x: (3 * x, 4 * x), clip=10.0),
            clients(SequenceType(np.float32)),
        )
        result = self._call(total, [[1.0, 100.0, -1.0], [], [-3.0] * 3])
        assert_values_close(result, [(6, 8), (0, 0), (-18, -24)])

    def test_record_sums_have_new_noise_for_each_client_and_turn_of_a_loop(self) -> None:
        def twice(records: Any) -> Any:
            def noisy(_: Any) -> Any:
                zeros = np.zeros(1000, np.float32)
                return ops.sequence_record_sum(
                    records, lambda x: x * zeros, clip=2.0, noise_multiplier=1.5
                )

            return ops.sequence_map(noisy, ops.sequence_range(2))

        noises = federated(
            lambda data: ops.federated_map(twice, data), clients(SequenceType(np.float32))
        )
        draws = np.reshape(self._call(noises, [[1.0], [1.0]]), (4, 1000))
        assert_values_close(np.cov(draws) / 9, np.eye(4), atol=0.35)

    def test_local_seeds_differ_by_client_and_element(self) -> None:
        drawn = federated(
            lambda data: ops.sequence_map(lambda _: ops.local_seed(), data),
            clients(SequenceType(np.int32)),
        )
        self.assertEqual(len(np.unique(self._call(drawn, [[0, 0], [0, 0]]))), 4)

    def test_sequences_given_as_batches(self) -> None:
        sums = federated(
            lambda data: ops.sequence_map(arrays.sum, data),
            clients(SequenceType(TensorType(np.int64, [None]))),
        )
        data = [batches(np.arange(n, dtype=np.int64), 2, epochs=2, shuffle_seed=n) for n in (5, 0)]
        expected = [[batch.sum() for batch in own] for own in data]
        assert_values_equal(self._call(sums, data), expected)

    def test_later_stages_read_what_earlier_ones_left(self) -> None:
        def standardised(values: Any) -> Any:
            doubled = ops.federated_map(lambda x: 2 * x, values)
            mean = ops.federated_broadcast(ops.federated_mean(doubled))
            centred = ops.federated_map(lambda x, mean: x - mean, (doubled, mean))
            variance = ops.federated_mean(ops.federated_map(lambda x: x * x, centred))
            spread = ops.federated_broadcast(ops.federated_map(arrays.sqrt, variance))
            return ops.federated_map(lambda x, spread: x / spread, (centred, spread))

        result = self._call(federated(standardised, clients(VECTOR)), VECTORS)
        assert_values_close(result, (VECTORS - VECTORS.mean(0)) / VECTORS.std(0), atol=1e-5)

    def test_strings_keep_every_byte(self) -> None:
        paired = federated(
            lambda word, own: ops.federated_map(
                lambda word, own: (word, arrays.concatenate(own, own)),
                (ops.federated_broadcast(word), own),
            ),
            server(np.str_),
            clients(TensorType(np.str_, [None])),
        )
        words: list[list[Any]] = [["naïve", ""], [], [b"\xff\x00"]]
        expected = [(b"end\x00", own * 2) for own in words]
        assert_values_equal(self._call(paired, b"end\x00", words), expected)

    def test_every_dtype_and_shape_survives(self) -> None:
        member: list[Any] = [
            np.array([True, False]),
            np.int8(-128),
            np.uint64(2**64 - 1),
            np.int64(2**62 + 1),
            np.float16(0.1),
            np.array([[np.nan, np.inf], [1e-300, 0.1]]).T,
            np.complex64(1 + 2j),
            np.zeros((0, 3), np.float32),
        ]
        both = federated(
            lambda shared, own: ops.federated_map(
                lambda sides: arrays.map_structure(lambda x: arrays.where(True, x, x), sides),
                (ops.federated_broadcast(shared), own),
            ),
            *(place([(x.dtype, x.shape) for x in member]) for place in (server, clients)),
        )
        assert_values_equal(self._call(both, member, [member] * 2), [[member] * 2] * 2)
