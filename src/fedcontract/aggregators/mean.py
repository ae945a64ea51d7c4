"""The sum, means that are made of two sums, and a wrapper that ignores weights."""

from __future__ import annotations

from typing import Any

import numpy as np

from fedcontract import arrays
from fedcontract.aggregators import norms
from fedcontract.aggregators.building import (
    aggregation_process,
    cast_to,
    checked_sum_factory,
    checked_values,
    checked_weight,
    nothing,
    record,
)
from fedcontract.aggregators.factory import UnweightedAggregationFactory, WeightedAggregationFactory
from fedcontract.templates import AggregationProcess, MeasuredProcessOutput
from fedcontract.tracing.intrinsics import federated_map, federated_sum, federated_value
from fedcontract.types.algebra import CLIENTS, TensorType, Type, to_type
from fedcontract.types.dtypes import is_float
from fedcontract.types.parts import in_containers, tensor_types
from fedcontract.types.source import type_error


class SumFactory(UnweightedAggregationFactory):
    """The sum of the clients' values. It fails if an integer total does not fit its dtype."""

    def create(self, value_type: Type) -> AggregationProcess:
        def total(state: Any, value: Any) -> MeasuredProcessOutput:
            return MeasuredProcessOutput(state, federated_sum(value), nothing())

        value_type = checked_values(value_type, "numeric", "SumFactory")
        return aggregation_process(nothing, total, value_type)


class MeanFactory(WeightedAggregationFactory):
    """The sum of the weighted values over the sum of the weights, each by a factory of its own.

    With no weight at all the mean is NaN, or zero if `no_nan_division` is set.
    """

    def __init__(
        self,
        value_sum_factory: UnweightedAggregationFactory | None = None,
        weight_sum_factory: UnweightedAggregationFactory | None = None,
        no_nan_division: bool = False,
    ) -> None:
        self._values = _value_sum_factory(value_sum_factory)
        self._weights = _sum_factory_or_plain(weight_sum_factory, "weight_sum_factory")
        self._no_nan_division = no_nan_division

    def create(self, value_type: Type, weight_type: Type) -> AggregationProcess:
        value_type = checked_values(value_type, "floating-point", "MeanFactory")
        weight_type = checked_weight(weight_type, "MeanFactory")
        wide_weight = self._wide_weight(weight_type.dtype)
        values = self._values.create(_widened_type(value_type))
        weights = self._weights.create(TensorType(wide_weight))

        def initialize() -> Any:
            return record(
                value_sum_process=values.initialize(), weight_sum_process=weights.initialize()
            )

        def weighted(value: Any, weight: Any) -> tuple[Any, Any]:
            terms = arrays.map_structure(lambda x: norms.times(norms.widened(x), weight), value)
            return terms, arrays.cast(weight, wide_weight)

        def divide(total: Any, weight: Any) -> Any:
            return _quotient(total, weight, value_type, no_nan=self._no_nan_division)

        def mean(state: Any, value: Any, weight: Any) -> MeasuredProcessOutput:
            terms, weight = federated_map(weighted, (value, weight))
            above = values.next(state.value_sum_process, terms)
            below = weights.next(state.weight_sum_process, weight)
            return MeasuredProcessOutput(
                record(value_sum_process=above.state, weight_sum_process=below.state),
                federated_map(divide, (above.result, below.result)),
                record(mean_value=above.measurements, mean_weight=below.measurements),
            )

        return aggregation_process(initialize, mean, value_type, weight_type)

    def _wide_weight(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """The dtype in which weights are added up. Their total may overflow their own dtype."""
        if is_float(dtype):
            return np.promote_types(dtype, np.float32)
        # Another factory may treat integers in a way of its own, so for it they stay integers.
        return np.promote_types(
            dtype, np.float64 if type(self._weights) is SumFactory else np.int64
        )


class UnweightedMeanFactory(UnweightedAggregationFactory):
    """The sum of the values over the number of clients. With no clients it is NaN."""

    def __init__(
        self,
        value_sum_factory: UnweightedAggregationFactory | None = None,
        count_sum_factory: UnweightedAggregationFactory | None = None,
    ) -> None:
        self._values = _value_sum_factory(value_sum_factory)
        self._counts = _sum_factory_or_plain(count_sum_factory, "count_sum_factory")

    def create(self, value_type: Type) -> AggregationProcess:
        value_type = checked_values(value_type, "floating-point", "UnweightedMeanFactory")
        values = self._values.create(_widened_type(value_type))
        counts = self._counts.create(TensorType(np.int32))

        def initialize() -> Any:
            return record(
                value_sum_process=values.initialize(), count_sum_process=counts.initialize()
            )

        def divide(total: Any, count: Any) -> Any:
            return _quotient(total, count, value_type, no_nan=False)

        def mean(state: Any, value: Any) -> MeasuredProcessOutput:
            terms = federated_map(lambda own: arrays.map_structure(norms.widened, own), value)
            above = values.next(state.value_sum_process, terms)
            below = counts.next(state.count_sum_process, federated_value(np.int32(1), CLIENTS))
            return MeasuredProcessOutput(
                record(value_sum_process=above.state, count_sum_process=below.state),
                federated_map(divide, (above.result, below.result)),
                record(mean_value=above.measurements, mean_count=below.measurements),
            )

        return aggregation_process(initialize, mean, value_type)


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


def _sum_factory_or_plain(factory: Any, name: str) -> UnweightedAggregationFactory:
    """The given sum factory, once it is checked, or a `SumFactory` if none is given."""
    return SumFactory() if factory is None else checked_sum_factory(factory, name)


def _value_sum_factory(factory: Any) -> UnweightedAggregationFactory:
    checked = _sum_factory_or_plain(factory, "value_sum_factory")
    if checked.privacy is not None:
        raise type_error(
            "A mean cannot have a private value_sum_factory: its divisor would have no noise.",
            "Use the private factory by itself. It divides by clients_per_round.",
        )
    return checked


def _widened_type(value_type: Type) -> Type:
    wide = [
        TensorType(np.promote_types(tensor.dtype, np.float32), tensor.shape)
        for tensor in tensor_types(value_type)
    ]
    return to_type(in_containers(value_type, wide))


def _quotient(total: Any, divisor: Any, value_type: Type, *, no_nan: bool) -> Any:
    def divide(x: Any) -> Any:
        mean = x / arrays.cast(divisor, arrays.type_of(x).dtype)
        return arrays.where(divisor == 0, 0, mean) if no_nan else mean

    return cast_to(value_type, map(divide, arrays.flatten(total)))
