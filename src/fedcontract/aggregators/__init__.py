"""Ways to bring the clients' values to the server, as factories of aggregation processes."""

from fedcontract.aggregators.bounding import clipping_factory, zeroing_factory
from fedcontract.aggregators.byzantine import KrumFactory, MedianFactory, TrimmedMeanFactory
from fedcontract.aggregators.factory import (
    AggregationFactory,
    UnweightedAggregationFactory,
    WeightedAggregationFactory,
)
from fedcontract.aggregators.mean import (
    MeanFactory,
    SumFactory,
    UnweightedMeanFactory,
    as_weighted_aggregator,
)
from fedcontract.aggregators.mechanism import GaussianMechanism
from fedcontract.aggregators.privacy import DifferentiallyPrivateFactory
from fedcontract.aggregators.quantiles import PrivateQuantileEstimationProcess
from fedcontract.aggregators.quantization import EncodedSumFactory
from fedcontract.aggregators.secure import SecureSumFactory
from fedcontract.compat.missing import explain_missing

__all__ = [
    "AggregationFactory",
    "DifferentiallyPrivateFactory",
    "EncodedSumFactory",
    "GaussianMechanism",
    "KrumFactory",
    "MeanFactory",
    "MedianFactory",
    "PrivateQuantileEstimationProcess",
    "SecureSumFactory",
    "SumFactory",
    "TrimmedMeanFactory",
    "UnweightedAggregationFactory",
    "UnweightedMeanFactory",
    "WeightedAggregationFactory",
    "as_weighted_aggregator",
    "clipping_factory",
    "zeroing_factory",
]

__getattr__ = explain_missing(__name__)
