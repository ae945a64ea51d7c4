"""Ways to bring the clients' values to the server, as factories of aggregation processes."""

from fedcontract.aggregators.factory import UnweightedAggregationFactory, WeightedAggregationFactory
from fedcontract.aggregators.mean import MeanFactory
from fedcontract.aggregators.mechanism import GaussianMechanism
from fedcontract.aggregators.privacy import DifferentiallyPrivateFactory

__all__ = [
    "DifferentiallyPrivateFactory",
    "GaussianMechanism",
    "MeanFactory",
    "UnweightedAggregationFactory",
    "WeightedAggregationFactory",
]
