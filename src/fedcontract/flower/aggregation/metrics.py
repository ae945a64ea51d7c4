"""The weighted mean of the nodes' metrics."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fedcontract.flower.aggregation.mean import unit_of
from fedcontract.flower.common.logger import logger


class Report(NamedTuple):
    """One node's metrics, each a number or a list of them, and their weight."""

    sender: str
    metrics: Mapping[str, Any]
    weight: float


def mean_metrics(reports: Sequence[Report]) -> dict[str, Any]:
    """Each metric's mean over the reports that have a value for it, which a NaN is not.

    Lists are averaged entry by entry. A metric whose lengths differ has no mean, and is left out.
    """
    counted, means = [report for report in reports if report.weight], {}
    for key in dict.fromkeys(key for report in counted for key in report.metrics):
        given = [report for report in counted if key in report.metrics]
        try:
            values = np.array([report.metrics[key] for report in given], np.float64)
        except (OverflowError, ValueError):
            logger.warning(
                "The metric %r has no mean: its lengths differ between nodes, or it is too large.",
                key,
            )
            continue
        rows = values.reshape(len(given), values[0].size)
        absent = [report.sender for report in counted if key not in report.metrics]
        absent += [given[at].sender for at in np.flatnonzero(np.isnan(rows).any(axis=1))]
        if absent:
            logger.warning(
                "The mean of the metric %r leaves out %d of %d replies, in which it is missing or "
                "NaN. The first is from %s.",
                *(key, len(absent), len(counted), absent[0]),
            )
        weights = np.array([[report.weight] for report in given])
        weights = weights / unit_of(weights.max())
        means[key] = _mean(rows, weights).reshape(values.shape[1:]).tolist()
    return means


def _mean(rows: Any, weights: Any) -> Any:
    weights = np.where(np.isnan(rows), 0, weights)
    with np.errstate(all="ignore"):
        mean = np.sum(rows * weights, axis=0, where=weights > 0) / weights.sum(axis=0)
    # Rounding must not move the mean of equal numbers.
    return np.clip(mean, np.fmin.reduce(rows), np.fmax.reduce(rows))
