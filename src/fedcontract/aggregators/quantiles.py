"""Following a quantile of the clients' numbers from round to round (Andrew et al., 2021)."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fedcontract import arrays
from fedcontract.aggregators.building import check_number, nothing
from fedcontract.templates import EstimationProcess
from fedcontract.tracing.federated import federated_computation
from fedcontract.tracing.intrinsics import (
    federated_broadcast,
    federated_map,
    federated_secure_sum,
    federated_sum,
    federated_value,
)
from fedcontract.types.algebra import CLIENTS, SERVER, FederatedType

_NUMBERS = FederatedType(np.float32, CLIENTS)
_FLOAT32 = np.finfo(np.float32)


class _Vote(NamedTuple):
    is_below_estimate: Any
    client_count: Any


def updated_estimate(
    estimate: Any, fraction_below: Any, target_quantile: float, learning_rate: float
) -> Any:
    """The next estimate, given the fraction of clients whose number was at most this one."""
    moved = estimate * arrays.exp(learning_rate * (target_quantile - fraction_below))
    # No factor could bring an estimate back from zero or infinity.
    return arrays.clip(moved, float(_FLOAT32.tiny), float(_FLOAT32.max))


class PrivateQuantileEstimationProcess(EstimationProcess):
    """Estimates a quantile of one positive float32 on each client, from a bit that each sends."""

    @classmethod
    def no_noise(
        cls,
        initial_estimate: float,
        target_quantile: float,
        learning_rate: float,
        multiplier: float = 1.0,
        increment: float = 0.0,
        secure_estimation: bool = False,
    ) -> PrivateQuantileEstimationProcess:
        """The process that reports `estimate * multiplier + increment`. It is not private.

        With `secure_estimation`, the clients' bits are added in a secure sum. A round with no
        clients leaves the estimate as it was.
        """
        check_number(initial_estimate, "initial_estimate", "positive", lambda x: x > 0)
        check_number(target_quantile, "target_quantile", "from 0 to 1", lambda x: 0 <= x <= 1)
        check_number(learning_rate, "learning_rate", "positive", lambda x: x > 0)
        check_number(multiplier, "multiplier", "positive", lambda x: x > 0)
        check_number(increment, "increment", "zero or more", lambda x: x >= 0)

        def vote(number: Any, estimate: Any) -> _Vote:
            return _Vote(arrays.cast(number <= estimate, np.int32), np.int32(1))

        def update(estimate: Any, below: Any, count: Any) -> Any:
            moved = updated_estimate(estimate, below / count, target_quantile, learning_rate)
            return arrays.where(count > 0, moved, estimate)

        def initialize() -> Any:
            return federated_value(np.float32(initial_estimate), SERVER)

        def follow(state: Any, value: Any) -> Any:
            votes = federated_map(vote, (value, federated_broadcast(state)))
            totals = federated_secure_sum(votes, 1) if secure_estimation else federated_sum(votes)
            return federated_map(update, (state, *totals))

        def report(state: Any) -> Any:
            return federated_map(lambda estimate: estimate * multiplier + increment, state)

        state_type = FederatedType(np.float32, SERVER)
        return cls(
            federated_computation(initialize),
            federated_computation(follow, state_type, _NUMBERS),
            federated_computation(report, state_type),
        )


def constant_estimate(number: np.generic) -> EstimationProcess:
    """The process that always reports one number, and reads nothing from the clients."""
    state_type = FederatedType((), SERVER)
    return EstimationProcess(
        federated_computation(nothing),
        federated_computation(lambda state, value: state, state_type, _NUMBERS),
        federated_computation(lambda state: federated_value(number, SERVER), state_type),
    )
