"""Assertions for those who write algorithms, and the suite that every executor must pass."""

from fedcontract.compat.missing import explain_missing
from fedcontract.testing.invariance import (
    assert_empty_client_changes_nothing,
    assert_executors_agree,
    assert_grouping_independent,
    assert_order_independent,
)
from fedcontract.testing.strategies import values_of
from fedcontract.testing.suite import ExecutorSuite
from fedcontract.testing.types import assert_has_type, assert_types_equal
from fedcontract.testing.values import assert_values_close, assert_values_equal

__all__ = [
    "ExecutorSuite",
    "assert_empty_client_changes_nothing",
    "assert_executors_agree",
    "assert_grouping_independent",
    "assert_has_type",
    "assert_order_independent",
    "assert_types_equal",
    "assert_values_close",
    "assert_values_equal",
    "values_of",
]

__getattr__ = explain_missing(__name__)
