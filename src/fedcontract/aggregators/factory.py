"""The two kinds of aggregation factory."""

from __future__ import annotations

import abc

from fedcontract.templates import AggregationProcess
from fedcontract.types import Type


class UnweightedAggregationFactory(abc.ABC):
    """Makes processes whose `next(state, value)` aggregates the clients' values."""

    @abc.abstractmethod
    def create(self, value_type: Type) -> AggregationProcess:
        """The process for values of an unplaced type."""


class WeightedAggregationFactory(abc.ABC):
    """Makes processes whose `next(state, value, weight)` aggregates the clients' values."""

    @abc.abstractmethod
    def create(self, value_type: Type, weight_type: Type) -> AggregationProcess:
        """The process for values and scalar weights of these unplaced types."""


AggregationFactory = UnweightedAggregationFactory | WeightedAggregationFactory
