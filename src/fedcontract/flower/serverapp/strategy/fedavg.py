"""Federated averaging, and the sampling and checks that every built-in strategy shares."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import attrs

from fedcontract.executors.remote import UpdateRefused
from fedcontract.flower.aggregation.layouts import Reference
from fedcontract.flower.aggregation.models import Model, is_numeric, model_in, record_of
from fedcontract.flower.aggregation.pool import Pool, Verdict
from fedcontract.flower.app import (
    ArrayRecord,
    ConfigRecord,
    Message,
    MessageType,
    MetricRecord,
    RecordDict,
)
from fedcontract.flower.common.logger import logger
from fedcontract.flower.grid import Grid
from fedcontract.flower.overriding import is_built_in
from fedcontract.flower.serverapp.exception import InconsistentMessageReplies
from fedcontract.flower.serverapp.strategy.exchange import note_no_replies, sender_of
from fedcontract.flower.serverapp.strategy.replies import (
    Malformed,
    Shelf,
    all_arrays,
    all_metrics,
    arrays_in,
    check_form,
    in_memory_if_small,
    mean_of_metrics,
    weight_in,
)
from fedcontract.flower.serverapp.strategy.strategy import Strategy
from fedcontract.flower.serverapp.strategy.strategy_utils import (  # noqa: F401 - as in Flower
    aggregate_arrayrecords,
    aggregate_metricrecords,
    present_nodes,
    sample_nodes,
    validate_message_reply_consistency,
)
from fedcontract.flower.training import Training

MetricsFn = Callable[[list[RecordDict], str], MetricRecord]
# The model that a rule has made, if any, and the replies whose metrics count.
Merged = tuple[Model | None, list[Message]]
Aggregated = tuple[ArrayRecord | None, MetricRecord | None]
NOT_FINITE = "the new one would not be finite"


@attrs.frozen
class _Sent:
    """What the last training round sent, to how many nodes, and of how many."""

    server_round: int = 0
    model: Model | None = None
    sampled: int = 0
    available: int = 0


class FedAvg(Strategy):
    """The mean of the nodes' models, weighted by a metric of theirs (McMahan et al., 2017).

    A reply that has diverged, has other keys or shapes than the rest, or has no valid weight is
    refused, and the round goes on without it. Models are summed as they arrive.
    """

    _last_sent = _Sent()
    # Whether the strategy's rule needs each node's model, and not just their mean.
    _keeps_models = False

    def __init__(
        self,
        fraction_train: float = 1.0,
        fraction_evaluate: float = 1.0,
        min_train_nodes: int = 2,
        min_evaluate_nodes: int = 2,
        min_available_nodes: int = 2,
        weighted_by_key: str = "num-examples",
        arrayrecord_key: str = "arrays",
        configrecord_key: str = "config",
        train_metrics_aggr_fn: MetricsFn | None = None,
        evaluate_metrics_aggr_fn: MetricsFn | None = None,
    ) -> None:
        self.fraction_train, self.fraction_evaluate = fraction_train, fraction_evaluate
        self.min_train_nodes = min_train_nodes if fraction_train else 0
        self.min_evaluate_nodes = min_evaluate_nodes if fraction_evaluate else 0
        self.min_available_nodes, self.weighted_by_key = min_available_nodes, weighted_by_key
        self.arrayrecord_key, self.configrecord_key = arrayrecord_key, configrecord_key
        self.train_metrics_aggr_fn = train_metrics_aggr_fn or aggregate_metricrecords
        self.evaluate_metrics_aggr_fn = evaluate_metrics_aggr_fn or aggregate_metricrecords

    def summary(self) -> None:
        built_in = next(x for x in type(self).__mro__ if x.__module__.startswith(__package__))
        names = inspect.signature(built_in).parameters
        settings = {name: getattr(self, name, None) for name in names}
        shown = (f"{name}={x!r}" for name, x in settings.items() if not callable(x))
        logger.info("Settings: %s.", ", ".join(shown))

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if not self.fraction_train:
            return []
        nodes, available = self._draw_nodes(grid, self.fraction_train, self.min_train_nodes)
        try:
            model = model_in(arrays)
        except UpdateRefused:  # It is in a format of the app's own.
            model = None
        self._last_sent = _Sent(server_round, model, len(nodes), available)
        content = self._instruction(server_round, arrays, config)
        return self._construct_messages(content, nodes, MessageType.TRAIN)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if not self.fraction_evaluate:
            return []
        nodes, _ = self._draw_nodes(grid, self.fraction_evaluate, self.min_evaluate_nodes)
        content = self._instruction(server_round, arrays, config)
        return self._construct_messages(content, nodes, MessageType.EVALUATE)

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregated:
        verdict = self._judge_replies(server_round, replies, keeps_models=False)
        return self._conclude(server_round, verdict, lambda _, x: (x.mean, x.senders))

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        replies = self._own_choice(replies, is_train=False)
        weighed = list(self._with_weights(server_round, replies, is_train=False))
        if not any(weight for _, weight in weighed):
            if weighed:
                key = self.weighted_by_key
                logger.warning("Round %d has no evaluation: %r is 0 in all.", server_round, key)
            return None
        return self._merge_metrics(self.evaluate_metrics_aggr_fn, [x for x, _ in weighed])

    # Flower's own subclasses and examples call and override the next two.

    def _construct_messages(
        self, record: RecordDict, node_ids: list[int], message_type: str
    ) -> Iterable[Message]:
        return [Message(record, node_id, message_type) for node_id in node_ids]

    def _check_and_log_replies(
        self, replies: Iterable[Message], is_train: bool, validate: bool = True
    ) -> tuple[list[Message], list[Message]]:
        """The usable replies and the errors. Shapes and formats are for the caller to judge."""
        replies, sent = list(replies), self._last_sent
        errors = [reply for reply in replies if reply._peek_error()]
        if not validate:
            return [reply for reply in replies if not reply._peek_error()], errors
        weighed = self._with_weights(sent.server_round, replies, is_train=is_train, is_strict=True)
        formed = [reply for reply, _ in weighed]
        if not is_train:
            return formed, errors
        usable, records = [], [arrays_in(reply.content) for reply in formed]
        for reply, reason in zip(formed, _plain_faults(records, sent.model), strict=True):
            if reason:
                self._refuse(sent.server_round, reply, reason)
            else:
                usable.append(reply)
        return usable, errors

    def _read_model(self, content: RecordDict) -> Model:
        return model_in(all_arrays(content))

    def _conclude(
        self,
        server_round: int,
        verdict: Verdict[Message],
        merge: Callable[[int, Verdict[Message]], Merged],
    ) -> Aggregated:
        """The round's aggregates. If `merge` gives no model, it says why with `_lose_round`."""
        if not verdict.accepted:
            note_no_replies()
            return None, None
        if not any(update.weight for update in verdict.accepted):
            self._lose_round(server_round, f"{self.weighted_by_key!r} is 0 in every usable reply")
            return None, None
        model, counted = merge(server_round, verdict)
        if model is None:
            return None, None
        if not verdict.admits(model):
            self._lose_round(server_round, NOT_FINITE)
            return None, None
        Training.current().has_counted = True
        return record_of(model), self._merge_metrics(self.train_metrics_aggr_fn, counted)

    def _takes_a_stream(self) -> bool:
        return is_built_in(self, "aggregate_train") and not self._keeps_models

    def _draw_nodes(self, grid: Grid, fraction: float, least: int) -> tuple[list[int], int]:
        nodes = present_nodes(grid, max(self.min_available_nodes, least))
        if (size := max(int(len(nodes) * fraction), least)) > len(nodes):
            raise ValueError(f"A fraction of the nodes must be at most 1, but is {fraction}.")
        return random.sample(nodes, size), len(nodes)

    def _instruction(self, number: int, arrays: ArrayRecord, config: ConfigRecord) -> RecordDict:
        config["server-round"] = number
        return RecordDict({self.arrayrecord_key: arrays, self.configrecord_key: config})

    def _own_choice(self, replies: Iterable[Message], *, is_train: bool) -> Iterable[Message]:
        """The replies that a subclass's `_check_and_log_replies` keeps, if it has one."""
        if is_built_in(self, "_check_and_log_replies"):
            return replies
        return self._check_and_log_replies(list(replies), is_train=is_train)[0]

    def _with_weights(
        self,
        server_round: int,
        replies: Iterable[Message],
        *,
        is_train: bool,
        is_strict: bool = False,
    ) -> Iterator[tuple[Message, float]]:
        """Each reply that has the right records and a valid weight. The others are refused."""
        first_fault, has_form = "", False
        # A subclass that checks the replies itself may allow any number of records.
        is_strict |= is_built_in(self, "_check_and_log_replies")
        for reply in itertools.filterfalse(Message._peek_error, replies):
            try:
                if is_strict:
                    check_form(reply.content, has_arrays=is_train)
                weight = weight_in(all_metrics(reply.content), self.weighted_by_key)
            except UpdateRefused as error:
                self._refuse(server_round, reply, str(error))
                has_form |= not isinstance(error, Malformed)
                first_fault = first_fault or str(error)
            else:
                has_form = True
                yield reply, weight
        if first_fault and not has_form:
            raise InconsistentMessageReplies(
                f"No reply to the {'training' if is_train else 'evaluation'} of round "
                f"{server_round} has the form that {type(self).__name__} needs. "
                f"This is the fault of the first. {first_fault}"
            )

    def _judge_replies(
        self, server_round: int, replies: Iterable[Message], *, keeps_models: bool
    ) -> Verdict[Message]:
        sent, replies = self._last_sent, self._own_choice(replies, is_train=True)
        pool, shelf = Pool[Message](sent.model, keeps_models=keeps_models), None
        if isinstance(replies, Iterator) and not keeps_models:
            # A function of the user's is given whole replies, and may read their arrays.
            shelf = Shelf(keeps_arrays=self.train_metrics_aggr_fn is not aggregate_metricrecords)
        for reply, weight in self._with_weights(server_round, replies, is_train=True):
            read = functools.partial(self._read_model if keeps_models else _to_add, reply.content)
            pool.add(reply if shelf is None else shelf.lightened(reply), weight, read)
        verdict = pool.close(sent.sampled, sent.available)
        for reply, reason in verdict.refused:
            self._refuse(server_round, reply, reason)
        if verdict.layout is None:
            raise InconsistentMessageReplies(
                "The replies' arrays differ in their keys or shapes, and no majority has the same."
            )
        if sent.model and verdict.layout.shapes != verdict.reference.layout.shapes:
            logger.info("The nodes agree on other arrays than they were sent, and those are used.")
        return verdict

    def _merge_metrics(self, function: MetricsFn, replies: list[Message]) -> MetricRecord:
        if function is not aggregate_metricrecords:
            return function([reply.content for reply in replies], self.weighted_by_key)
        named = ((f"node {sender_of(x)}", all_metrics(x.content)) for x in replies)
        return mean_of_metrics(named, self.weighted_by_key)


_ARGUMENTS = tuple(inspect.signature(FedAvg.__init__).parameters)[1:]


def fedavg_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a subclass's arguments that are FedAvg's."""
    return {name: given[name] for name in _ARGUMENTS}


def _to_add(content: RecordDict) -> Model:
    return model_in(in_memory_if_small(all_arrays(content)))


def _plain_faults(records: list[ArrayRecord], known: Model | None) -> Iterator[str]:
    """For each record, why no rule could use it: it has unusual keys, or has diverged."""
    reference, counts = Reference(known), collections.Counter(map(frozenset, records))
    usual = max(counts, key=lambda keys: (counts[keys], keys == set(known or ())), default=None)
    for arrays in records:
        model: Model = {}
        with contextlib.suppress(UpdateRefused):
            model = {key: x for key, x in model_in(arrays).items() if is_numeric(x)}
        is_usual = frozenset(arrays) == usual
        yield reference.layout_of(model).fault if is_usual else "Most replies have other arrays."
