"""The model, the metrics and the weight in a node's reply."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable
from typing import Any

from fedcontract.executors.remote import UpdateRefused
from fedcontract.flower.aggregation.mean import check_weight
from fedcontract.flower.aggregation.metrics import Report, mean_metrics
from fedcontract.flower.aggregation.models import Store, fetched
from fedcontract.flower.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from fedcontract.flower.blobs import Blob


class Malformed(UpdateRefused):
    """A reply lacks a record or a weight. If all replies do, the fault is in the app."""


def arrays_in(content: RecordDict) -> ArrayRecord:
    """A reply's only `ArrayRecord`, whatever its name."""
    arrays: ArrayRecord = _only(content, ArrayRecord)
    return arrays


def in_memory_if_small(arrays: ArrayRecord) -> dict[str, Array]:
    """The same arrays, read at once if that is cheaper than reading each of them several times."""
    pairs = zip(arrays.items(), fetched([x.blob for x in arrays.values()]), strict=True)
    return {key: x if blob is x.blob else _with_blob(x, blob) for (key, x), blob in pairs}


def metrics_in(content: RecordDict) -> MetricRecord:
    """A reply's only `MetricRecord`, whatever its name."""
    metrics: MetricRecord = _only(content, MetricRecord)
    return metrics


def weight_in(metrics: MetricRecord, key: str) -> float:
    """The metric that gives a reply's weight."""
    if key not in metrics:
        raise Malformed(
            f"Its MetricRecord lacks {key!r}, the strategy's weighted_by_key. "
            f"It has {list(metrics)!s:.200}."
        )
    if isinstance(metrics[key], list):
        raise Malformed(f"Its metric {key!r} must be one number, but is a list.")
    return check_weight(metrics[key], f"Its metric {key!r}")


def checked_weight(content: RecordDict, key: str, *, has_arrays: bool) -> float:
    """The weight of a reply that has one `MetricRecord` and, if asked, one `ArrayRecord`."""
    if has_arrays:
        arrays_in(content)
    return weight_in(metrics_in(content), key)


def mean_of_metrics(named: Iterable[tuple[str, MetricRecord]], key: str) -> MetricRecord:
    """The weighted mean of each sender's metrics, without the weight itself."""
    reports = [
        Report(sender, {name: x for name, x in metrics.items() if name != key}, weight)
        for sender, metrics in named
        if (weight := weight_in(metrics, key))
    ]
    return MetricRecord(mean_metrics(reports))


class Shelf:
    """Makes copies of replies that take little memory. Their arrays are dropped or put on disk."""

    def __init__(self, *, keeps_arrays: bool) -> None:
        self._store = Store(math.inf) if keeps_arrays else None

    def lightened(self, reply: Message) -> Message:
        """A copy of the reply, which is itself left as it is."""
        light = copy.copy(reply)
        light.content = reply.content.copy()
        for name, arrays in reply.content.array_records.items():
            kept = light.content[name] = ArrayRecord()
            if self._store is not None:
                for key, x in arrays.items():
                    kept[key] = _with_blob(x, self._store.keep(x.blob))
        return light


def _with_blob(array: Array, blob: Blob) -> Array:
    return Array(array.dtype, array.shape, array.stype, blob)


def _only(content: RecordDict, kind: type) -> Any:
    found = [record for record in content.values() if isinstance(record, kind)]
    if len(found) != 1:
        raise Malformed(f"It must have exactly one {kind.__name__}, but has {len(found)}.")
    return found[0]
