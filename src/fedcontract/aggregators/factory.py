"""The two kinds of aggregation factory."""

from __future__ import annotations

import abc
from typing import TYPE_CHECKING

from fedcontract.templates import AggregationProcess
from fedcontract.types import Type

if TYPE_CHECKING:
    from fedcontract.aggregators.mechanism import GaussianMechanism


class UnweightedAggregationFactory(abc.ABC):
    """Makes processes whose `next(state, value)` aggregates the clients' values."""

    privacy: GaussianMechanism | None = None
    """The mechanism that covers everything a round releases, or None if no privacy is claimed."""

    @abc.abstractmethod
    def create(self, value_type: Type) -> AggregationProcess:
        """The process for values of an unplaced type."""


class WeightedAggregationFactory(abc.ABC):
    """Makes processes whose `next(state, value, weight)` aggregates the clients' values."""

    privacy: GaussianMechanism | None = None
    """The mechanism that covers everything a round releases, or None if no privacy is claimed."""

    @abc.abstractmethod
    def create(self, value_type: Type, weight_type: Type) -> AggregationProcess:
        """The process for values and scalar weights of these unplaced types."""


AggregationFactory = UnweightedAggregationFactory | WeightedAggregationFactory
