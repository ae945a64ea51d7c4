"""A sum of bounded values, as the integers that `federated_secure_sum` takes."""

from __future__ import annotations

import functools
import math
import numbers
from typing import Any, NamedTuple

import attrs
import numpy as np

from fedcontract import arrays
from fedcontract.aggregators.building import (
    aggregation_process,
    check_estimator,
    check_number,
    checked_values,
    record,
    shape_of,
)
from fedcontract.aggregators.factory import UnweightedAggregationFactory
from fedcontract.aggregators.fixed_point import cohort_size, masking_is_simulated
from fedcontract.aggregators.quantiles import constant_estimate
from fedcontract.templates import AggregationProcess, EstimationProcess, MeasuredProcessOutput
from fedcontract.tracing.intrinsics import federated_broadcast, federated_map, federated_secure_sum
from fedcontract.types.algebra import TensorType, Type
from fedcontract.types.dtypes import is_float
from fedcontract.types.mismatch import mismatch
from fedcontract.types.parts import in_containers, tensor_types

# A float's range is cut into this many steps, which leaves an int64 room for 500,000 clients.
_STEPS = 2**44
_LARGEST_INTEGER_BOUND = 2**43


class _Outside(NamedTuple):
    """What a client tells of its elements that lie outside the bounds."""

    is_above_bound: Any
    is_below_bound: Any
    clipped_elements: Any


class SecureSumFactory(UnweightedAggregationFactory):
    """The sum of values that each client first holds between two bounds, element by element.

    Everything that a client gives goes through `federated_secure_sum`. A deployment masks the
    integers and a simulation adds them in the clear, and the measurements say which it was.

    A float is rounded to one of 2**44 steps between the bounds. Integers need integer bounds, and
    are added exactly. Without a lower bound, it is the upper one negated. Estimation processes
    follow each client's greatest and least element, or one alone the greatest in absolute value.
    """

    def __init__(
        self,
        upper_bound_threshold: float | EstimationProcess,
        lower_bound_threshold: float | EstimationProcess | None = None,
    ) -> None:
        upper, lower = upper_bound_threshold, lower_bound_threshold
        self._is_symmetric = lower is None
        self._upper = _estimator(upper, "upper_bound_threshold")
        # A symmetric factory never reads its lower estimate.
        self._lower = _estimator(0 if lower is None else lower, "lower_bound_threshold")
        self._integer_range: int | None = None
        if isinstance(upper, EstimationProcess) or isinstance(lower, EstimationProcess):
            return
        lower = -upper if lower is None else lower
        if lower >= upper:
            raise ValueError(f"The upper bound {upper} must be above the lower bound {lower}.")
        if all(isinstance(bound, numbers.Integral) for bound in (lower, upper)):
            self._integer_range = int(upper) - int(lower)

    def create(self, value_type: Type) -> AggregationProcess:
        value_type = checked_values(value_type, "integer or floating-point", "SecureSumFactory")
        tensors = tensor_types(value_type)
        max_inputs = [np.int64(self._max_input(tensor)) for tensor in tensors]
        size = sum(math.prod(shape_of(tensor)) for tensor in tensors)

        def initialize() -> Any:
            return record(upper=self._upper.initialize(), lower=self._lower.initialize())

        def as_integers(value: Any, bounds: Any) -> tuple[Any, ...]:
            grid = _Grid.between(*bounds)
            wide = [arrays.cast(x, np.float64) for x in arrays.flatten(value)]
            above = _count([x > grid.upper for x in wide])
            below = _count([x < grid.lower for x in wide])
            is_above, is_below = (arrays.cast(count > 0, np.int32) for count in (above, below))
            outside = _Outside(is_above, is_below, above + below)
            return list(map(grid.encode, wide, tensors)), outside, self._peaks(wide)

        def decode(totals: Any, count: Any, bounds: Any) -> Any:
            grid, pairs = _Grid.between(*bounds), zip(totals, tensors, strict=True)
            return in_containers(value_type, [grid.decode(*pair, count) for pair in pairs])

        def aggregate(state: Any, value: Any) -> MeasuredProcessOutput:
            lower, upper = self._bounds(state)
            bounds = record(lower=lower, upper=upper)
            terms, (*flags, clipped), (least, greatest) = federated_map(
                as_integers, (value, federated_broadcast(bounds))
            )
            totals = [federated_secure_sum(*pair) for pair in zip(terms, max_inputs, strict=True)]
            above, below = federated_secure_sum(flags, 1)
            return MeasuredProcessOutput(
                record(
                    upper=self._upper.next(state.upper, greatest),
                    lower=self._lower.next(state.lower, least),
                ),
                federated_map(decode, (totals, cohort_size(), bounds)),
                record(
                    secure_upper_clipped_count=above,
                    secure_lower_clipped_count=below,
                    secure_upper_threshold=upper,
                    secure_lower_threshold=lower,
                    secure_clipped_elements=federated_secure_sum(clipped, np.int64(size)),
                    secure_masking_is_simulated=masking_is_simulated(),
                ),
            )

        return aggregation_process(initialize, aggregate, value_type)

    def _max_input(self, tensor: TensorType) -> int:
        if is_float(tensor.dtype):
            return _STEPS + 1  # Zero's place on the grid and the distance from it are both rounded.
        if self._integer_range is None:
            way_out = "To add integers, give both bounds as integers."
            raise mismatch("of a floating-point tensor", tensor, "in SecureSumFactory", way_out)
        return self._integer_range

    def _bounds(self, state: Any) -> tuple[Any, Any]:
        upper = self._upper.report(state.upper)
        if self._is_symmetric:
            return federated_map(lambda bound: -bound, upper), upper
        return self._lower.report(state.lower), upper

    def _peaks(self, tensors: list[Any]) -> tuple[Any, Any]:
        """A client's least and greatest element, from which the two estimates learn."""
        least = functools.reduce(arrays.minimum, map(arrays.min, tensors), np.float64(np.inf))
        greatest = functools.reduce(arrays.maximum, map(arrays.max, tensors), np.float64(-np.inf))
        if self._is_symmetric:
            greatest = arrays.maximum(greatest, -least)
        return arrays.cast(least, np.float32), arrays.cast(greatest, np.float32)


@attrs.frozen(eq=False)
class _Grid:
    """The float64 numbers between two bounds that integers stand for.

    `origin`, the number nearest to zero, is among them, so a client of zeros adds exactly nothing.
    """

    lower: Any
    upper: Any
    step: Any
    origin: Any
    origin_level: Any

    @classmethod
    def between(cls, lower: Any, upper: Any) -> _Grid:
        lower, upper = arrays.cast(lower, np.float64), arrays.cast(upper, np.float64)
        is_range = (lower <= upper) & arrays.isfinite(upper - lower)
        message = "The bounds of SecureSumFactory have crossed, or are not finite."
        lower = arrays.require(is_range, lower, message)
        step = arrays.where(lower < upper, (upper - lower) / _STEPS, 1.0)
        origin = arrays.minimum(arrays.maximum(lower, 0.0), upper)
        return cls(lower, upper, step, origin, _nearest((origin - lower) / step))

    def encode(self, x: Any, declared: TensorType) -> Any:
        message = "SecureSumFactory cannot add NaN. Put zeroing_factory around it."
        x = arrays.require(arrays.all(arrays.equal(x, x)), x, message)
        x = arrays.clip(x, self.lower, self.upper)
        if not is_float(declared.dtype):
            return _nearest(x - self.lower)
        return _nearest((x - self.origin) / self.step) + self.origin_level

    def decode(self, total: Any, declared: TensorType, count: Any) -> Any:
        if is_float(declared.dtype):
            steps = total - count * self.origin_level
            return arrays.cast(steps * self.step + count * self.origin, declared.dtype)
        limits = np.iinfo(declared.dtype)
        exact = total + count * _nearest(self.lower)
        # With a million clients, that may have wrapped around. Floats do not.
        rough = arrays.cast(total, np.float64) + count * self.lower
        fits = (arrays.abs(rough - exact) < 2.0**62) & (exact >= limits.min)
        fits &= exact <= min(limits.max, 2**63 - 1)
        message = f"The secure sum overflows: its total does not fit in {declared.dtype}."
        return arrays.cast(arrays.require(arrays.all(fits), exact, message), declared.dtype)


def _estimator(bound: Any, name: str) -> EstimationProcess:
    if isinstance(bound, EstimationProcess):
        check_estimator(bound, name)
        return bound
    check_number(bound, name)
    if not isinstance(bound, numbers.Integral):
        return constant_estimate(np.float64(bound))
    wanted = "from -2**43 to 2**43 if it is an integer"
    check_number(bound, name, wanted, lambda x: abs(int(x)) <= _LARGEST_INTEGER_BOUND)
    return constant_estimate(np.int64(bound))


def _nearest(x: Any) -> Any:
    """The int64 nearest to a float."""
    return arrays.cast(arrays.round(x), np.int64)


def _count(conditions: list[Any]) -> Any:
    return sum((arrays.sum(arrays.cast(each, np.int64)) for each in conditions), np.int64(0))
