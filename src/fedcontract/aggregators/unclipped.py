"""The two secure sums of a mean. Neither clips, since a clipped term would skew the quotient."""

from __future__ import annotations

import abc
from typing import Any

import numpy as np

from fedcontract import arrays
from fedcontract.aggregators import fixed_point
from fedcontract.aggregators.building import aggregation_process, nothing, record
from fedcontract.aggregators.factory import UnweightedAggregationFactory
from fedcontract.templates import AggregationProcess, MeasuredProcessOutput
from fedcontract.tracing.intrinsics import federated_map, federated_value
from fedcontract.types.algebra import SERVER, Type

# With weights of this size on average, rounding moves a mean by a few millionths at most.
_LEAST_WEIGHT = 2**17 * fixed_point.FINEST_STEP


class _Unclipped(UnweightedAggregationFactory):
    """A secure sum that can replace a `SecureSumFactory`: it has that state and measurements."""

    _bounds: tuple[float, float]

    @abc.abstractmethod
    def _total(self, value: Any) -> Any:
        """The sum at the server."""

    def create(self, value_type: Type) -> AggregationProcess:
        def initialize() -> Any:
            return record(upper=nothing(), lower=nothing())

        def aggregate(state: Any, value: Any) -> MeasuredProcessOutput:
            lower, upper = (federated_value(np.float64(x), SERVER) for x in self._bounds)
            nobody = federated_value(np.int32(0), SERVER)
            measurements = record(
                secure_upper_clipped_count=nobody,
                secure_lower_clipped_count=nobody,
                secure_upper_threshold=upper,
                secure_lower_threshold=lower,
                secure_clipped_elements=federated_value(np.int64(0), SERVER),
                secure_masking_is_simulated=fixed_point.masking_is_simulated(),
            )
            return MeasuredProcessOutput(state, self._total(value), measurements)

        return aggregation_process(initialize, aggregate, value_type)


class SecureTerms(_Unclipped):
    """The sum of the weighted values. There are many of them, so each gets only two digits."""

    _bounds = -fixed_point.largest_with(2), fixed_point.largest_with(2)

    def _total(self, value: Any) -> Any:
        return fixed_point.secure_total_of_digits(value, 2, "A value times its weight")


class SecureWeights(_Unclipped):
    """The sum of the weights. It fails if they are so small that rounding would skew the mean."""

    _bounds = 0.0, fixed_point.largest_with(3)

    def _total(self, value: Any) -> Any:
        def on_client(weight: Any) -> tuple[Any, Any]:
            message = "The weight of a secure mean is negative or NaN."
            return arrays.require(weight >= 0, weight, message), arrays.cast(weight > 0, np.int32)

        def checked(total: Any, count: Any) -> Any:
            is_enough = arrays.cast(total, np.float64) / _LEAST_WEIGHT >= count
            message = (
                f"The weights are too small for a secure mean: on average under "
                f"{_LEAST_WEIGHT:.2g}, where rounding would skew it. Scale them all up."
            )
            return arrays.require(is_enough, total, message)

        totals, _ = fixed_point.secure_total(federated_map(on_client, value))
        return federated_map(checked, totals)
