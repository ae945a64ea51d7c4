"""Aggregates that a minority of clients cannot steer, whatever they send.

None of them is a sum, so the server sees and holds every client's value.
"""

from __future__ import annotations

import abc
import functools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from fedcontract import arrays
from fedcontract.aggregators import norms
from fedcontract.aggregators.building import (
    aggregation_process,
    cast_to,
    check_number,
    check_whole,
    checked_values,
    checked_weight,
    nothing,
    record,
    shape_of,
)
from fedcontract.aggregators.factory import WeightedAggregationFactory
from fedcontract.templates import AggregationProcess, MeasuredProcessOutput
from fedcontract.tracing.intrinsics import (
    federated_collect,
    federated_map,
    sequence_length,
    sequence_stack,
)
from fedcontract.types.algebra import Type
from fedcontract.types.parts import tensor_types


class _CohortFactory(WeightedAggregationFactory):
    """An aggregate that the server computes from all the clients' values at once.

    A client with weight 0, or with a value that is not finite, is absent. Any other counts once,
    since a weight is only the client's own claim. With nobody present the result is zero.
    """

    @abc.abstractmethod
    def _combine(self, matrices: list[Any], count: Any) -> list[Any]:
        """Reduce each matrix to a vector. A matrix has one row for each of `count` clients."""

    def create(self, value_type: Type, weight_type: Type) -> AggregationProcess:
        name = type(self).__name__
        value_type = checked_values(value_type, "floating-point", name)
        shapes = list(map(shape_of, tensor_types(value_type)))

        def on_client(value: Any, weight: Any) -> tuple[Any, Any]:
            checks = [arrays.all(arrays.isfinite(x)) for x in arrays.flatten(value)]
            is_present = functools.reduce(operator.and_, checks, weight != 0)
            vectors = [arrays.reshape(x, [-1]) for x in arrays.flatten(value)]
            return vectors, {"is_present": arrays.cast(is_present, np.int32)}

        def on_server(cohort: Any) -> tuple[Any, Any, Any]:
            vectors, (is_present,) = sequence_stack(cohort)
            count = arrays.sum(is_present)
            rows = _positions(is_present, count)
            matrices = [arrays.take(matrix, rows) for matrix in vectors]
            results = map(arrays.reshape, self._combine(matrices, count), shapes)
            return cast_to(value_type, results), sequence_length(cohort), count

        def aggregate(state: Any, value: Any, weight: Any) -> MeasuredProcessOutput:
            cohort = federated_collect(federated_map(on_client, (value, weight)))
            result, held, present = federated_map(on_server, cohort)
            measurements = record(held_count=held, present_count=present)
            return MeasuredProcessOutput(state, result, measurements)

        return aggregation_process(
            nothing, aggregate, value_type, checked_weight(weight_type, name)
        )


class MedianFactory(_CohortFactory):
    """The median of each coordinate (Yin et al., 2018). The server holds every client's value.

    Fewer than half of the clients may be bad. A weight of 0 means absent; any other counts once.
    """

    def _combine(self, matrices: list[Any], count: Any) -> list[Any]:
        trimmed = arrays.maximum(count - 1, 0) // 2
        return [middle_mean(matrix, count, trimmed) for matrix in matrices]


class TrimmedMeanFactory(_CohortFactory):
    """The mean of each coordinate without its extremes (Yin et al., 2018).

    `floor(trim_fraction * clients)` numbers are dropped at each end, and as many clients may be
    bad. The server holds every client's value. A weight of 0 means absent; any other counts once.
    """

    def __init__(self, trim_fraction: float = 0.2) -> None:
        check_number(trim_fraction, "trim_fraction", "from 0 to under 0.5", lambda x: 0 <= x < 0.5)
        self._trim_fraction = float(trim_fraction)

    def _combine(self, matrices: list[Any], count: Any) -> list[Any]:
        trimmed = arrays.cast(arrays.cast(count, np.float64) * self._trim_fraction, np.int32)
        return [middle_mean(matrix, count, trimmed) for matrix in matrices]


class KrumFactory(_CohortFactory):
    """The value that lies closest to its neighbours (Blanchard et al., 2017).

    A client's score is the sum of its squared distances to the nearest `clients - num_byzantine -
    2` others, and at least one. The result is the mean of the `num_selected` best. The paper's
    guarantee needs more than `2 * num_byzantine + 2` clients. The server holds every client's
    value. A weight of 0 means absent; any other counts once.
    """

    def __init__(self, num_byzantine: int, num_selected: int = 1) -> None:
        check_whole(num_byzantine, "num_byzantine", 0)
        check_whole(num_selected, "num_selected", 1)
        self._num_byzantine, self._num_selected = int(num_byzantine), int(num_selected)

    def _combine(self, matrices: list[Any], count: Any) -> list[Any]:
        if not matrices:
            return []
        wide = [arrays.cast(matrix, np.float64) for matrix in matrices]
        ranks = krum_ranks(wide, count, self._num_byzantine)
        is_chosen = _row(arrays.cast(ranks < self._num_selected, np.float64))
        return [is_chosen @ matrix / arrays.clip(count, 1, self._num_selected) for matrix in wide]


def krum_ranks(matrices: Iterable[Any], count: Any, num_byzantine: int) -> Any:
    """For each of `count` clients, how many have a better score. A client is a row of a matrix."""
    distances = functools.reduce(operator.add, map(_squared_distances, matrices))
    # Rounding leaves noise on the diagonal, which would decide between two equal scores.
    order = arrays.arange(count)
    distances = arrays.where(arrays.equal(_column(order), _row(order)), 0.0, distances)
    neighbours = arrays.maximum(count - num_byzantine - 2, 1)
    # The nearest of all is the client itself, which adds nothing.
    nearest = arrays.arange(arrays.minimum(neighbours + 1, count))
    return _ranks(arrays.sum(arrays.take(arrays.sort(distances), nearest), 0))


def _positions(is_present: Any, count: Any) -> Any:
    """The positions of the ones in a vector of zeros and ones, given their `count`."""
    size = arrays.length(is_present)
    absent_last = arrays.sort(arrays.where(is_present == 1, arrays.arange(size), size))
    return arrays.take(absent_last, arrays.arange(count))


def middle_mean(matrix: Any, count: Any, trimmed: Any) -> Any:
    """The mean of each column of `count` numbers, without the `trimmed` at each end."""
    kept = count - 2 * trimmed
    middle = arrays.take(arrays.sort(norms.widened(matrix)), arrays.arange(kept) + trimmed)
    return arrays.sum(middle, 0) / arrays.maximum(kept, 1)


def _squared_distances(matrix: Any) -> Any:
    """The squared distance between each pair of rows. An overflow gives infinity, never NaN."""
    squares = arrays.sum(matrix * matrix, 1)
    distances = _column(squares) + _row(squares) - 2 * (matrix @ arrays.transpose(matrix))
    return arrays.where(arrays.isfinite(distances), arrays.maximum(distances, 0), np.inf)


def _ranks(scores: Any) -> Any:
    """How many others come before each score. Of two equal ones, the earlier comes first."""
    order = arrays.arange(arrays.length(scores))
    is_tied = arrays.equal(_column(scores), _row(scores)) & (_column(order) < _row(order))
    return arrays.sum(arrays.cast((_column(scores) < _row(scores)) | is_tied, np.int32), 0)


def _row(vector: Any) -> Any:
    return arrays.reshape(vector, [1, -1])


def _column(vector: Any) -> Any:
    return arrays.reshape(vector, [-1, 1])
