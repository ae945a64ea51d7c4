"""Using an unweighted factory where a weighted one is expected."""

from __future__ import annotations

from typing import Any

from fedcontract.aggregators.building import (
    aggregation_process,
    checked_sum_factory,
    checked_weight,
)
from fedcontract.aggregators.factory import UnweightedAggregationFactory, WeightedAggregationFactory
from fedcontract.templates import AggregationProcess, MeasuredProcessOutput
from fedcontract.types.algebra import Type, to_type


def as_weighted_aggregator(
    unweighted_factory: UnweightedAggregationFactory,
) -> WeightedAggregationFactory:
    """A weighted factory that does what the given one does, and never reads the weights."""
    return _IgnoringWeights(checked_sum_factory(unweighted_factory, "unweighted_factory"))


class _IgnoringWeights(WeightedAggregationFactory):
    def __init__(self, inner: UnweightedAggregationFactory) -> None:
        self._inner = inner
        self.privacy = inner.privacy

    def create(self, value_type: Type, weight_type: Type) -> AggregationProcess:
        value_type = to_type(value_type)
        inner = self._inner.create(value_type)

        def aggregate(state: Any, value: Any, weight: Any) -> MeasuredProcessOutput:
            return MeasuredProcessOutput(*inner.next(state, value))

        weight_type = checked_weight(weight_type, "as_weighted_aggregator")
        return aggregation_process(lambda: inner.initialize(), aggregate, value_type, weight_type)
