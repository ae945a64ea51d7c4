"""Intrinsics that early releases of TensorFlow Federated had."""

from __future__ import annotations

from typing import Any

from fedcontract.tracing.intrinsics import federated_collect, federated_map, sequence_reduce
from fedcontract.tracing.value import Value


def federated_apply(fn: Any, arg: Any) -> Value:
    """The older name of `federated_map`."""
    return federated_map(fn, arg)


def federated_reduce(value: Any, zero: Any, op: Any) -> Value:
    """Fold the clients' values at the server, in the clients' order.

    With no way to merge partial results, every value travels to the server as it is. Prefer
    `federated_aggregate`.
    """
    return sequence_reduce(federated_collect(value), zero, op)
