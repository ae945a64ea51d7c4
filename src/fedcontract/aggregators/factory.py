"""The two kinds of aggregation factory."""

from __future__ import annotations

import abc
import functools
import inspect
from collections.abc import Callable
from typing import Any

from fedcontract.aggregators.mechanism import GaussianMechanism, declared
from fedcontract.templates import AggregationProcess
from fedcontract.types import Type


class _Factory:
    privacy: GaussianMechanism | None = None
    """The mechanism that the factory's `federated_noise` amounts to, or None if it claims none."""

    def __init_subclass__(cls, **options: Any) -> None:
        # A round is composed of processes, so each must carry what its factory knows.
        super().__init_subclass__(**options)
        if inspect.isfunction(create := vars(cls).get("create")):
            cls.create = _declaring(create)  # type: ignore[attr-defined]


def _declaring(create: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(create)
    def declaring(factory: Any, /, *args: Any, **kwargs: Any) -> Any:
        process = create(factory, *args, **kwargs)
        if isinstance(process, AggregationProcess):
            process = declared_process(process, factory.privacy)
            process.factory = factory
        return process

    return declaring


def declared_process(
    process: AggregationProcess, mechanism: GaussianMechanism | None
) -> AggregationProcess:
    """The process, with a contract that declares which mechanism its noise amounts to."""
    next_fn = declared(process.next, mechanism)
    return process if next_fn is process.next else AggregationProcess(process.initialize, next_fn)


class UnweightedAggregationFactory(_Factory, abc.ABC):
    """Makes processes whose `next(state, value)` aggregates the clients' values."""

    @abc.abstractmethod
    def create(self, value_type: Type) -> AggregationProcess:
        """The process for values of an unplaced type."""


class WeightedAggregationFactory(_Factory, abc.ABC):
    """Makes processes whose `next(state, value, weight)` aggregates the clients' values."""

    @abc.abstractmethod
    def create(self, value_type: Type, weight_type: Type) -> AggregationProcess:
        """The process for values and scalar weights of these unplaced types."""


AggregationFactory = UnweightedAggregationFactory | WeightedAggregationFactory
