"""Clipping and zeroing: each client holds its value to a bound before another factory sees it."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from fedcontract import arrays
from fedcontract.aggregators import norms
from fedcontract.aggregators.building import (
    aggregation_process,
    check_estimator,
    check_number,
    checked_sum_factory,
    checked_values,
    checked_weight,
    is_secure,
    nothing,
    record,
)
from fedcontract.aggregators.factory import (
    AggregationFactory,
    UnweightedAggregationFactory,
    WeightedAggregationFactory,
)
from fedcontract.aggregators.mean import SumFactory
from fedcontract.aggregators.mechanism import GaussianMechanism
from fedcontract.aggregators.quantiles import constant_estimate
from fedcontract.templates import AggregationProcess, EstimationProcess, MeasuredProcessOutput
from fedcontract.tracing.intrinsics import federated_broadcast, federated_map, federated_secure_sum
from fedcontract.types.algebra import TensorType, Type
from fedcontract.types.source import type_error


def clipping_factory(
    clipping_norm: float | EstimationProcess,
    inner_agg_factory: AggregationFactory,
    clipped_count_sum_factory: UnweightedAggregationFactory | None = None,
) -> AggregationFactory:
    """Scale each value down to an L2 norm of at most `clipping_norm`, then aggregate.

    The norm is that of the whole struct. A value that is not finite becomes zeros, and counts as
    clipped. The factory is weighted if the inner one is. Around a private factory the bound must be
    fixed, and `clipped_count` is not measured. Around a secure one, that count is by default a
    secure sum.
    """
    rule = _Rule("clipping", "clipped_count", 2.0, norms.clipped_by_norm)
    return _bounded(rule, clipping_norm, inner_agg_factory, clipped_count_sum_factory)


def zeroing_factory(
    zeroing_norm: float | EstimationProcess,
    inner_agg_factory: AggregationFactory,
    norm_order: float = math.inf,
    zeroed_count_sum_factory: UnweightedAggregationFactory | None = None,
) -> AggregationFactory:
    """Replace by zeros each value that is not finite or has a norm above `zeroing_norm`.

    A zeroed client keeps its weight. The factory is weighted if the inner one is. Around a private
    factory the bound must be fixed, and `zeroed_count` is not measured. Around a secure one, that
    count is by default a secure sum.
    """
    if norm_order not in (1, 2, math.inf):
        raise ValueError(f"norm_order must be 1, 2 or infinity, but got {norm_order!r}.")
    rule = _Rule("zeroing", "zeroed_count", norm_order, _zeroed_by_norm)
    return _bounded(rule, zeroing_norm, inner_agg_factory, zeroed_count_sum_factory)


def _zeroed_by_norm(value: Any, norm: Any, bound: Any) -> tuple[Any, Any]:
    is_kept = (arrays.cast(norm, np.float32) <= bound) & arrays.isfinite(norm)
    return arrays.map_structure(lambda x: arrays.where(is_kept, x, 0), value), ~is_kept


@attrs.frozen
class _Rule:
    """`apply(value, norm, bound)` gives the value to aggregate, and whether it was changed."""

    name: str
    count_name: str
    norm_order: float
    apply: Callable[[Any, Any, Any], tuple[Any, Any]]


def _bounded(rule: _Rule, bound: Any, inner: Any, counts: Any) -> AggregationFactory:
    if not isinstance(inner, AggregationFactory):
        raise type_error(
            f"Expected an aggregation factory as inner_agg_factory, but got {type(inner).__name__}."
        )
    bound_name, counts_name = f"{rule.name}_norm", f"{rule.count_name}_sum_factory"
    if inner.privacy is not None and (isinstance(bound, EstimationProcess) or counts is not None):
        raise type_error(
            f"Around a private factory, {rule.name}_factory takes neither an adaptive {bound_name} "
            f"nor a {counts_name}: both would release a count with no noise.",
            "Give a fixed bound, or use gaussian_adaptive, whose count has noise.",
        )
    privacy = inner.privacy
    if isinstance(bound, EstimationProcess):
        check_estimator(bound, bound_name)
    else:
        if bound != math.inf:
            check_number(bound, bound_name, "positive", lambda x: x > 0)
        if privacy is not None:  # What fills the inner clipping norm must not pass this bound.
            room = min(privacy.clip, bound) if rule.norm_order > 1 else 0.0
            privacy = attrs.evolve(privacy, clip=room)
        bound = constant_estimate(np.float32(bound))
    kind = _WeightedBounded if isinstance(inner, WeightedAggregationFactory) else _UnweightedBounded
    counts = None if counts is None else checked_sum_factory(counts, counts_name)
    return kind(rule, bound, inner, counts, privacy)


class _SecureCount(UnweightedAggregationFactory):
    """A secure sum of zeros and ones, which counts the clients whose value was changed."""

    def create(self, value_type: Type) -> AggregationProcess:
        def count(state: Any, flag: Any) -> MeasuredProcessOutput:
            return MeasuredProcessOutput(state, federated_secure_sum(flag, 1), nothing())

        return aggregation_process(nothing, count, value_type)


@attrs.define(eq=False, slots=False)
class _Bounded:
    _rule: _Rule
    _bound: EstimationProcess
    _inner: Any
    _counts: UnweightedAggregationFactory | None
    privacy: GaussianMechanism | None

    def _create(self, value_type: Type, *weight_type: Type) -> AggregationProcess:
        rule, bounds = self._rule, self._bound
        value_type = checked_values(value_type, "floating-point", f"{rule.name}_factory")
        inner = self._inner.create(value_type, *weight_type)
        counter = self._counts or (_SecureCount() if is_secure(inner) else SumFactory())
        counts = counter.create(TensorType(np.int32))

        def initialize() -> Any:
            return record(
                bound=bounds.initialize(), inner=inner.initialize(), count=counts.initialize()
            )

        def on_client(value: Any, bound: Any) -> dict[str, Any]:
            # In float32, squares from 1e19 overflow, and such a value would be scaled to zero.
            norm = norms.global_norm(value, rule.norm_order, np.float64)
            value, was_changed = rule.apply(value, norm, bound)
            norm, count = arrays.cast(norm, np.float32), arrays.cast(was_changed, np.int32)
            # An audit calls each value after its field.
            return collections.OrderedDict({"value": value, "norm": norm, rule.count_name: count})

        def aggregate(state: Any, value: Any, weight: Any = None) -> MeasuredProcessOutput:
            bound = bounds.report(state.bound)
            value, norm, was_changed = federated_map(on_client, (value, federated_broadcast(bound)))
            given = [value] if weight is None else [value, weight]
            output = inner.next(state.inner, *given)
            measurements = {rule.name: output.measurements, f"{rule.name}_norm": bound}
            count_state = state.count
            if self.privacy is None:
                counted = counts.next(count_state, was_changed)
                count_state, measurements[rule.count_name] = counted.state, counted.result
            return MeasuredProcessOutput(
                record(bound=bounds.next(state.bound, norm), inner=output.state, count=count_state),
                output.result,
                record(**measurements),
            )

        return aggregation_process(initialize, aggregate, value_type, *weight_type)


class _UnweightedBounded(_Bounded, UnweightedAggregationFactory):
    def create(self, value_type: Type) -> AggregationProcess:
        return self._create(value_type)


class _WeightedBounded(_Bounded, WeightedAggregationFactory):
    def create(self, value_type: Type, weight_type: Type) -> AggregationProcess:
        return self._create(value_type, checked_weight(weight_type, f"{self._rule.name}_factory"))
