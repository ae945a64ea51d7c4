"""The executor suite's cases for sums that would wrap around or stall in their own dtype."""

from __future__ import annotations

import numpy as np

from fedcontract import arrays
from fedcontract.ir.failures import ClientError, ComputationError
from fedcontract.testing.harness import Harness
from fedcontract.testing.intrinsic_cases import NUMBERS, clients
from fedcontract.testing.values import assert_values_equal
from fedcontract.tracing import intrinsics as ops
from fedcontract.tracing.federated import federated_computation as federated
from fedcontract.types.algebra import SequenceType, TensorType
from fedcontract.types.dtypes import bfloat16

_SIGNED = [np.iinfo(f"int{bits}") for bits in (8, 16, 32, 64)]
_UNSIGNED = [np.iinfo(f"uint{bits}") for bits in (8, 16, 32, 64)]
_HALF = len(NUMBERS) // 2


class SumCases(Harness):
    """An integer total is exact or an error, however the executor groups its terms."""

    def test_integer_total_that_fits_is_exact_whatever_its_partial_sums(self) -> None:
        total = federated(ops.federated_sum, clients([x.dtype for x in _SIGNED + _UNSIGNED]))
        # The first half overflows within a chunk and between chunks, and the rest comes back.
        columns = [[x.max] * (_HALF + 1) + [-x.max] * _HALF for x in _SIGNED]
        columns += [[x.max - 2 * _HALF] + [1] * 2 * _HALF for x in _UNSIGNED]
        expected = [x.dtype.type(x.max) for x in _SIGNED + _UNSIGNED]
        assert_values_equal(self._call(total, list(zip(*columns, strict=True))), expected)

    def test_integer_total_that_overflows_is_an_error_of_no_client(self) -> None:
        int8, _, int32, int64 = _SIGNED
        cohorts = [(x, [x.max, *[0] * _HALF, 1]) for x in (int32, int64, *_UNSIGNED[::3])]
        cohorts += [(int8, [int8.min, -1]), (int64, [2**62] * 4)]  # The last wraps to zero.
        for limits, cohort in cohorts:
            total = federated(ops.federated_sum, clients(limits.dtype))
            with self.assertRaisesRegex(ComputationError, f"overflow.*{limits.dtype}") as caught:
                self._call(total, cohort)
            self.assertNotIsInstance(caught.exception, ClientError)

    def test_overflow_within_one_client_is_its_failure(self) -> None:
        cohort = [[2**31 - 1, 1, -5], [2**31 - 1, 1, 0], []]
        for total in (
            federated(ops.sequence_sum, clients(SequenceType(np.int32))),
            federated(
                lambda x: ops.federated_map(arrays.sum, x), clients(TensorType(np.int32, [None]))
            ),
        ):
            assert_values_equal(self._call(total, cohort[::2]), [2**31 - 5, 0])
            with self.assertRaisesRegex(ClientError, "overflow") as caught:
                self._call(total, cohort)
            self.assertEqual(list(caught.exception.failures), ["1"])

    def test_half_floats_neither_stall_nor_overflow_on_the_way(self) -> None:
        totals = federated(
            lambda x, own: (ops.federated_sum(x), ops.sequence_sum(own)),
            clients(TensorType(np.float16, [2])),
            clients(SequenceType(TensorType(np.float16, [2]))),
        )
        # In float16, 4096 + 1 is 4096, and twice 60,000 is infinite.
        rows = [[4096, 6e4]] + [[1, 6e4]] * (_HALF - 1) + [[1, -6e4]] * _HALF + [[-4096, 0]]
        expected = [2 * _HALF - 1, 0]
        total, own = self._call(totals, rows, [rows] + [[]] * (len(rows) - 1))
        assert_values_equal((total, own[0]), (expected, expected))

    def test_bfloat16_keeps_its_range_and_does_not_stall(self) -> None:
        both = federated(lambda x: (ops.federated_sum(x), x), clients(TensorType(bfloat16(), [2])))
        # In bfloat16, 256 + 1 is 256.
        rows = np.array([[256, 2.0**100], *[[1, 0]] * _HALF, [-256, 0]], bfloat16())
        total, own = self._call(both, rows)
        assert_values_equal((total, own), ([_HALF, 2.0**100], rows))
        self.assertEqual([total.dtype, own[0].dtype], [bfloat16()] * 2)
