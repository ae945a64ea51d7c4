"""Ways to bring the clients' values to the server, as factories of aggregation processes."""

from fedcontract.aggregators.factory import UnweightedAggregationFactory, WeightedAggregationFactory
from fedcontract.aggregators.mean import MeanFactory

__all__ = ["MeanFactory", "UnweightedAggregationFactory", "WeightedAggregationFactory"]
