"""Helpers for a strategy of your own."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Iterator, Sequence

from fedcontract.executors.remote import UpdateRefused
from fedcontract.flower.aggregation.models import model_in, record_of
from fedcontract.flower.aggregation.pool import Pool
from fedcontract.flower.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from fedcontract.flower.common.logger import logger
from fedcontract.flower.grid import Grid
from fedcontract.flower.serverapp.exception import AggregationError, InconsistentMessageReplies
from fedcontract.flower.serverapp.strategy.replies import (
    all_arrays,
    all_metrics,
    arrays_in,
    check_form,
    mean_of_metrics,
    metrics_in,
    weight_in,
)

__all__ = [
    "aggregate_arrayrecords",
    "aggregate_metricrecords",
    "config_to_str",
    "log_strategy_start_info",
    "sample_nodes",
    "validate_message_reply_consistency",
]


def aggregate_arrayrecords(
    records: Sequence[RecordDict], weighting_metric_name: str
) -> ArrayRecord:
    """The weighted mean of the replies' arrays, by key. A reply that FedAvg refuses is an error.

    >>> import numpy as np
    >>> def reply(x, n):
    ...     return RecordDict({"a": ArrayRecord([np.array([x])]), "m": MetricRecord({"n": n})})
    >>> aggregate_arrayrecords([reply(100, 1), reply(200, 3)], "n").to_numpy_ndarrays()
    [array([175])]
    """
    pool = Pool[int](None)
    for position, content in enumerate(records):
        with _naming(position):
            weight = weight_in(all_metrics(content), weighting_metric_name)
            arrays = all_arrays(content)
        pool.add(position, weight, functools.partial(model_in, arrays))
    verdict = pool.close()
    if verdict.refused:
        raise _inconsistent(*verdict.refused[0])
    if verdict.mean is None and records:
        raise AggregationError(f"There is no mean: {weighting_metric_name!r} is 0 in every reply.")
    if verdict.mean and not verdict.admits(verdict.mean):
        raise AggregationError("The mean of the replies' arrays is not finite.")
    return record_of(verdict.mean or {})


def aggregate_metricrecords(
    records: Sequence[RecordDict], weighting_metric_name: str
) -> MetricRecord:
    """The weighted mean of each metric, over the replies in which it is there and is not NaN."""
    named = []
    for position, content in enumerate(records):
        with _naming(position):
            weight_in(metrics := all_metrics(content), weighting_metric_name)
        named.append((f"reply {position}", metrics))
    return mean_of_metrics(named, weighting_metric_name)


def validate_message_reply_consistency(
    replies: Sequence[RecordDict], weighted_by_key: str, check_arrayrecord: bool
) -> None:
    """Raise `InconsistentMessageReplies` unless all replies have a weight and the same keys."""
    for position, content in enumerate(replies):
        with _naming(position):
            check_form(content, has_arrays=check_arrayrecord)
            weight_in(metrics_in(content), weighted_by_key)
        for record_in in (arrays_in, metrics_in) if check_arrayrecord else (metrics_in,):
            if odd := set(record_in(content)) ^ set(record_in(replies[0])):
                raise _inconsistent(position, f"Either it or reply 0 lacks the key {min(odd)!r}.")


def sample_nodes(
    grid: Grid, min_available_nodes: int, sample_size: int
) -> tuple[list[int], list[int]]:
    """A sample of the nodes, drawn with the module `random` once enough are there, and them all."""
    nodes = present_nodes(grid, max(min_available_nodes, sample_size))
    return random.sample(nodes, sample_size), nodes


def present_nodes(grid: Grid, least: int) -> list[int]:
    """The ids of the nodes that are there, once there are at least so many."""
    nodes = list(grid.get_node_ids())
    return nodes if len(nodes) >= least else list(grid.wait_for_nodes(least))


def config_to_str(config: ConfigRecord) -> str:
    """A config as text for a log, without its bytes."""
    entries = (f"{key!r}: {'<bytes>' if isinstance(x, bytes) else x}" for key, x in config.items())
    return f"{{{', '.join(entries)}}}"


def log_strategy_start_info(
    num_rounds: int,
    arrays: ArrayRecord,
    train_config: ConfigRecord | None,
    evaluate_config: ConfigRecord | None,
) -> None:
    """Log what a `start` of your own was given."""
    logger.info("%d rounds, on a model of %.2f MB.", num_rounds, arrays.count_bytes() / 1e6)
    for name, config in (("training", train_config), ("evaluation", evaluate_config)):
        logger.info("The config for %s is %s.", name, config_to_str(config or ConfigRecord()))


@contextlib.contextmanager
def _naming(position: int) -> Iterator[None]:
    try:
        yield
    except UpdateRefused as error:
        raise _inconsistent(position, str(error)) from None


def _inconsistent(position: int, reason: str) -> InconsistentMessageReplies:
    return InconsistentMessageReplies(f"Reply {position} cannot be aggregated. {reason}")
