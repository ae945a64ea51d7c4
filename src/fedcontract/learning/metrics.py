"""Aggregating metrics in an algorithm of your own. The ready-made ones do it themselves."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping
from typing import Any

from fedcontract.aggregators.building import record
from fedcontract.aggregators.fixed_point import secure_total
from fedcontract.compat.missing import explain_missing
from fedcontract.tracing.computation import Computation
from fedcontract.tracing.federated import federated_computation
from fedcontract.tracing.intrinsics import federated_map, federated_sum, federated_zip
from fedcontract.tracing.undecorated import local_computation
from fedcontract.tracing.value import unpacked
from fedcontract.types import containers
from fedcontract.types.algebra import CLIENTS, FederatedType
from fedcontract.types.source import explain, type_error

__all__ = ["secure_sum_then_finalize", "sum_then_finalize"]

_Finalizers = Mapping[str, Callable[[Any], Any]] | Callable[[Any], Any]


def sum_then_finalize(
    metric_finalizers: _Finalizers, local_unfinalized_metrics_type: Any = None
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

    def aggregate_metrics(totals: Any) -> Any:
        return _finalized(metric_finalizers, federated_sum(totals))

    return _computation(aggregate_metrics, local_unfinalized_metrics_type)


def secure_sum_then_finalize(
    metric_finalizers: _Finalizers, local_unfinalized_metrics_type: Any = None
) -> Computation:
    """Like `sum_then_finalize`, but with secure sums. Pass it as a `metrics_aggregator`.

    Integers are exact, and a float is within 2**-49 for each client. A client with a finite total
    beyond ±2**83 fails. The further metric `secure_sum_measurements` says whether masking was
    simulated.
    """

    def aggregate_metrics(totals: Any) -> Any:
        is_placed = isinstance(totals.type_signature, FederatedType)
        total, measurements = secure_total(totals if is_placed else federated_zip(totals))
        metrics = containers.to_elements(unpacked(_finalized(metric_finalizers, total)))
        named = {str(name): metric for name, metric in metrics}
        return record(**named, secure_sum_measurements=measurements)

    return _computation(aggregate_metrics, local_unfinalized_metrics_type)


def asks_for_secure_sums(metrics_aggregator: Any) -> bool:
    """Whether a `metrics_aggregator` is the secure one. Refuses all but this module's two."""
    if metrics_aggregator not in (None, sum_then_finalize, secure_sum_then_finalize):
        raise type_error(
            "metrics_aggregator can only be learning.metrics.sum_then_finalize or "
            "secure_sum_then_finalize.",
            "To aggregate in another way, give the model a federated_output_computation.",
        )
    return metrics_aggregator is secure_sum_then_finalize


def _finalized(metric_finalizers: _Finalizers, total: Any) -> Any:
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

    functions = [metric_finalizers] if callable(metric_finalizers) else metric_finalizers.values()
    return federated_map(local_computation(finalize, functions), total)


def _computation(aggregate_metrics: Callable[[Any], Any], member: Any) -> Computation:
    types = [] if member is None else [FederatedType(member, CLIENTS)]
    aggregation: Computation = federated_computation(aggregate_metrics, *types)
    return aggregation


__getattr__ = explain_missing(__name__)
