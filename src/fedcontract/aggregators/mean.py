"""The weighted mean."""

from __future__ import annotations

from typing import Any

from fedcontract.aggregators.factory import WeightedAggregationFactory
from fedcontract.templates import AggregationProcess, MeasuredProcessOutput
from fedcontract.tracing.federated import federated_computation
from fedcontract.tracing.intrinsics import federated_mean, federated_value
from fedcontract.types.algebra import CLIENTS, SERVER, FederatedType, Type


class MeanFactory(WeightedAggregationFactory):
    """The weighted mean of the clients' values."""

    def create(self, value_type: Type, weight_type: Type) -> AggregationProcess:
        initialize = federated_computation(lambda: federated_value((), SERVER))

        @federated_computation(
            initialize.type_signature.result,
            FederatedType(value_type, CLIENTS),
            FederatedType(weight_type, CLIENTS),
        )
        def mean(state: Any, value: Any, weight: Any) -> MeasuredProcessOutput:
            return MeasuredProcessOutput(state, federated_mean(value, weight), state)

        return AggregationProcess(initialize, mean)
