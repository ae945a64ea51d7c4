"""What the server learns from the clients beside their updates, by plain sums or secure ones."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedcontract import arrays
from fedcontract.aggregators.building import nothing, record
from fedcontract.aggregators.byzantine import MedianFactory
from fedcontract.aggregators.fixed_point import secure_total
from fedcontract.learning.blocks import tallies
from fedcontract.learning.blocks.guards.protection import Guards, plain_aggregates_in
from fedcontract.learning.blocks.guards.refusals import refuse
from fedcontract.learning.models.local import LocalModel
from fedcontract.templates import AggregationProcess
from fedcontract.tracing.federated import federated_computation
from fedcontract.tracing.intrinsics import (
    federated_map,
    federated_mean,
    federated_sum,
    federated_which,
    federated_zip,
)
from fedcontract.types.dtypes import is_float


def sums_and_means(
    summed: Any, averaged: Any, weight: Any, is_excluded: Any, *, is_secure: bool
) -> tuple[Any, Any, collections.OrderedDict[str, Any]]:
    """`sums_and_exclusions`, with a weighted mean between its two results.

    A mean by secure sums is in float64.
    """
    if not is_secure:
        sums, measurements = sums_and_exclusions(summed, is_excluded, is_secure=False)
        return sums, federated_mean(averaged, weight), measurements

    def weighted(value: Any, weight: Any) -> tuple[Any, Any]:
        weight = arrays.cast(weight, np.float64)
        return arrays.map_structure(lambda x: arrays.cast(x, np.float64) * weight, value), weight

    def divide(total: Any, weight: Any) -> Any:
        return arrays.map_structure(lambda x: x / weight, total)

    weighed = federated_map(weighted, (averaged, weight))
    (sums, weighed), measurements = sums_and_exclusions(
        (summed, weighed), is_excluded, is_secure=True
    )
    return sums, federated_map(divide, weighed), measurements


def measure_beside(aggregation: AggregationProcess, is_not_finite: Any, **values: Any) -> Any:
    """Measurements for a client work of your own, which show nothing that its aggregator hides.

    They are the sum of each of the clients' `values`, and the ids of the clients whose flag
    `is_not_finite` is set. Beside a secure aggregator the sums are secure, and those clients are
    only counted. Beside a private one there are no measurements.
    """
    guards = Guards.of(aggregation, getattr(aggregation.factory, "privacy", None))
    if guards.is_private:
        return nothing()
    sums, measured = sums_and_exclusions(
        record(**values), is_not_finite, is_secure=guards.is_secure
    )
    return record(**{name: sums[name] for name in values}, **measured)


def sums_and_exclusions(
    value: Any, is_excluded: Any, *, is_secure: bool
) -> tuple[Any, collections.OrderedDict[str, Any]]:
    """A sum and its measurements: who was left out or, for a secure sum, how many."""
    if not is_secure:
        return federated_sum(value), collections.OrderedDict(
            non_finite_clients=federated_which(is_excluded)
        )
    flag = federated_map(lambda flag: arrays.cast(flag, np.int32), is_excluded)
    (total, count), measurements = secure_total(federated_zip((value, flag)))
    return total, collections.OrderedDict(non_finite_count=count, **measurements)


def median(changes: Any, weight: Any) -> Any:
    """The median of each element of the clients' values."""
    process = MedianFactory().create(changes.type_signature.member, weight.type_signature.member)
    return process.next(process.initialize(), changes, weight).result


def unless_all_left_out(metrics: Any, total: Any, measurements: Mapping[str, Any]) -> Any:
    """The metrics, with NaN for each float if only clients that were left out had examples.

    A model that has diverged would otherwise have a loss of zero.
    """
    count = measurements.get("non_finite_count")
    if count is None:
        count = federated_map(arrays.length, measurements["non_finite_clients"])

    def voided(metrics: Any, examples: Any, count: Any) -> Any:
        is_void = (examples == 0) & (count > 0)
        return arrays.map_structure(
            lambda x: arrays.where(is_void, np.nan, x) if is_float(arrays.type_of(x).dtype) else x,
            metrics,
        )

    return federated_map(voided, (metrics, total.num_examples, count))


def metrics(model: LocalModel, reports: Any, total: Any, *, is_secure: bool) -> Any:
    """The metrics at the server, from the clients' reported totals and their sum."""
    aggregate = model.aggregate
    if aggregate is None:
        return federated_map(lambda tally: tallies.finalized(model, tally), total)
    if is_secure:
        traced = federated_computation(lambda x: aggregate(x), reports.totals.type_signature)
        if plain := plain_aggregates_in(traced):
            refuse(
                f"The model's federated_output_computation uses {plain}, which "
                "would show the server each client's metrics beside the secure sums.",
                "Give the model metric_finalizers in its place, or make it with "
                "learning.metrics.secure_sum_then_finalize.",
            )
    return federated_map(tallies.metrics_of, (total, aggregate(reports.totals)))
