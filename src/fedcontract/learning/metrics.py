"""Aggregating metrics in an algorithm of your own. The ready-made ones do it themselves."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping
from typing import Any

from fedcontract.compat.missing import explain_missing
from fedcontract.tensorflow import computation as tf_computation
from fedcontract.tracing.computation import Computation
from fedcontract.tracing.federated import federated_computation
from fedcontract.tracing.intrinsics import federated_map, federated_sum
from fedcontract.types import containers
from fedcontract.types.algebra import CLIENTS, FederatedType
from fedcontract.types.source import explain

__all__ = ["sum_then_finalize"]


def sum_then_finalize(
    metric_finalizers: Mapping[str, Callable[[Any], Any]] | Callable[[Any], Any],
    local_unfinalized_metrics_type: Any = None,
) -> Computation:
    """The computation that adds up the clients' totals, and makes metrics of them at the server.

    Give a `VariableModel`'s `metric_finalizers()`, or a `FunctionalModel`'s `finalize_metrics`. A
    total with no finalizer stays a sum. With no type, that of each call's argument is taken.

    >>> mean = fc.learning.metrics.sum_then_finalize({"loss": lambda sums: sums[0] / sums[1]})
    >>> totals = fc.FederatedType({"loss": [np.float32, np.float32]}, fc.CLIENTS)
    >>> loss = fc.federated_computation(lambda reports: mean(reports).loss, totals)
    >>> print(loss([{"loss": [3.0, 1.0]}, {"loss": [5.0, 3.0]}]))
    2.0
    """

    def finalize(totals: Any) -> Any:
        if callable(metric_finalizers):
            return metric_finalizers(totals)
        metrics = collections.OrderedDict(containers.to_elements(totals))
        for name, finalizer in metric_finalizers.items():
            if name not in metrics:
                problem = f"There is a finalizer for {name!r}, but clients report {list(metrics)}."
                raise ValueError(explain(problem))
            metrics[name] = finalizer(metrics[name])
        return metrics

    def aggregate_metrics(totals: Any) -> Any:
        return federated_map(tf_computation(finalize), federated_sum(totals))

    member = local_unfinalized_metrics_type
    types = [] if member is None else [FederatedType(member, CLIENTS)]
    aggregation: Computation = federated_computation(aggregate_metrics, *types)
    return aggregation


__getattr__ = explain_missing(__name__)
