"""The model, the metrics and the weight in a node's reply."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Mapping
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


def in_memory_if_small(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """The same arrays, read at once if that is cheaper than reading each of them several times."""
    pairs = zip(arrays.items(), fetched([x.blob for x in arrays.values()]), strict=True)
    return {key: x if blob is x.blob else _with_blob(x, blob) for (key, x), blob in pairs}


def metrics_in(content: RecordDict) -> MetricRecord:
    """A reply's only `MetricRecord`, whatever its name."""
    metrics: MetricRecord = _only(content, MetricRecord)
    return metrics


def weight_in(metrics: Mapping[str, Any], key: str) -> float:
    """The metric that gives a reply's weight."""
    if key not in metrics:
        raise Malformed(
            f"Its MetricRecord lacks {key!r}, the strategy's weighted_by_key. "
            f"It has {list(metrics)!s:.200}."
        )
    if isinstance(metrics[key], list):
        raise Malformed(f"Its metric {key!r} must be one number, but is a list.")
    return check_weight(metrics[key], f"Its metric {key!r}")


def check_form(content: RecordDict, *, has_arrays: bool) -> None:
    """Refuse a reply unless it has one `MetricRecord` and, if asked, one `ArrayRecord`."""
    if has_arrays:
        arrays_in(content)
    metrics_in(content)


def all_arrays(content: RecordDict) -> dict[str, Array]:
    """The arrays of all of a reply's records, which must differ in their keys."""
    arrays: dict[str, Array] = {}
    for record in content.array_records.values():
        if twice := arrays.keys() & record.keys():
            raise Malformed(f"Two of its ArrayRecords have the key {min(twice)!r:.100}.")
        arrays.update(record.items())
    return arrays


def all_metrics(content: RecordDict) -> dict[str, Any]:
    """The metrics of all of a reply's records. Of two with one key, the first counts."""
    metrics: dict[str, Any] = {}
    for record in content.metric_records.values():
        metrics |= {key: x for key, x in record.items() if key not in metrics}
    return metrics


def mean_of_metrics(named: Iterable[tuple[str, Mapping[str, Any]]], key: str) -> MetricRecord:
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
