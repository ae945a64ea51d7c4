"""What the server learns from the clients beside their updates, by plain sums or secure ones."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fedcontract import arrays
from fedcontract.aggregators.byzantine import MedianFactory
from fedcontract.aggregators.fixed_point import secure_total
from fedcontract.ir.nodes import intrinsics_in
from fedcontract.learning import local_training
from fedcontract.learning.models.local import LocalModel
from fedcontract.tracing.federated import federated_computation
from fedcontract.tracing.intrinsics import (
    federated_map,
    federated_mean,
    federated_sum,
    federated_which,
    federated_zip,
)
from fedcontract.types.source import explain

_PLAIN_AGGREGATES = frozenset(
    f"federated_{name}" for name in ("sum", "mean", "min", "max", "aggregate", "collect", "which")
)


class Statistics(NamedTuple):
    """Sums over the clients, the weighted mean of their `changes`, and what there is to report."""

    tally: Any
    contribution: Any
    changes: Any
    measurements: collections.OrderedDict[str, Any]


def plain(outcome: Any) -> Statistics:
    """The statistics of the clients' outcomes. Those who were left out are named."""
    tally, measurements = sums_and_exclusions(outcome.tally, outcome.is_excluded, is_secure=False)
    has_changes = arrays.flatten(outcome.changes)
    changes = federated_mean(outcome.changes, outcome.share) if has_changes else ()
    return Statistics(tally, federated_sum(outcome.contribution), changes, measurements)


def secure(outcome: Any) -> Statistics:
    """The same from secure sums, in which those who were left out can only be counted."""

    def weigh(changes: Any, weight: Any) -> tuple[Any, Any]:
        weight = arrays.cast(weight, np.float64)
        return [arrays.cast(change, np.float64) * weight for change in changes], weight

    def divide(changes: Any, weight: Any) -> list[Any]:
        return [change / weight for change in changes]

    weighed = federated_map(weigh, (outcome.changes, outcome.share))
    (tally, contribution, changes), measurements = sums_and_exclusions(
        (outcome.tally, outcome.contribution, weighed), outcome.is_excluded, is_secure=True
    )
    return Statistics(tally, contribution, federated_map(divide, changes), measurements)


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
    """The median of each element of the clients' changes."""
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
            lambda x: (
                arrays.where(is_void, np.nan, x) if arrays.type_of(x).dtype.kind == "f" else x
            ),
            metrics,
        )

    return federated_map(voided, (metrics, total.num_examples, count))


def metrics(model: LocalModel, tallies: Any, total: Any, *, is_secure: bool) -> Any:
    """The metrics at the server, from the clients' reported totals and their sum."""
    aggregate = model.aggregate
    if aggregate is None:
        return federated_map(lambda tally: local_training.finalized(model, tally), total)
    if is_secure:
        traced = federated_computation(lambda x: aggregate(x), tallies.totals.type_signature)
        if plain := sorted(intrinsics_in(traced.body) & _PLAIN_AGGREGATES):
            raise ValueError(
                explain(
                    f"The model's federated_output_computation uses {', '.join(plain)}, which "
                    "would show the server each client's metrics beside the secure sums.",
                    "Give the model metric_finalizers in its place, or make it with "
                    "learning.metrics.secure_sum_then_finalize.",
                )
            )
    return federated_map(local_training.metrics_of, (total, aggregate(tallies.totals)))


def refuse_reports(**options: bool) -> None:
    """Refuse each option that is set, since it would undo secure sums."""
    for name in (name for name, is_set in options.items() if is_set):
        raise ValueError(
            explain(
                f"{name} would show the server each client's values, which the secure sums hide.",
                "Leave it out, or use plain aggregators while you look at single clients.",
            )
        )
