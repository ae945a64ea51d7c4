"""Refusing whatever clients would send beside their updates that gets round their protection."""

from __future__ import annotations

from typing import NoReturn

from fedcontract.aggregators.mechanism import has_noise
from fedcontract.learning.blocks.algorithm import Algorithm, ClientWeighting, Options
from fedcontract.learning.blocks.guards.protection import Defence, Guards, plain_aggregates_in
from fedcontract.templates import AggregationProcess
from fedcontract.types.algebra import StructType
from fedcontract.types.parts import part_types
from fedcontract.types.source import explain

_AGGREGATOR = "extra_mean_aggregator (for Mime Lite, full_gradient_aggregator)"


def check(
    algorithm: Algorithm,
    options: Options,
    guards: Guards,
    outcome: StructType,
    aggregation: AggregationProcess | None,
) -> None:
    """Check the type of a client's `Outcome`. `aggregation` is the `extra_mean`'s own."""
    if guards.is_secure:
        check_no_reports(
            report_client_metrics=options.report_client_metrics,
            report_client_updates=options.report_client_updates,
        )
        if guards.defence is Defence.COHORT and part_types(outcome["non_trainable_change"]):
            refuse(
                "The non-trainable weights need a median, as the updates have, which no secure "
                "sum can give.",
                "Leave out metrics_aggregator, or make layers such as BatchNorm local.",
            )
    name = algorithm.name
    if algorithm.on_examples:
        _check_nothing_counted(name, options)
    has_sum, has_mean = (bool(part_types(outcome[x])) for x in ("extra_sum", "extra_mean"))
    if (has_sum or has_mean) and algorithm.server_step is None:
        refuse(
            f"The clients of {name} send an extra value, but no server_step reads it.",
            "Give the Algorithm a server_step, or leave the value out.",
        )
    if has_sum and guards.is_private and not options.release_statistics:
        refuse(
            f"{name} sends the server an exact sum beside the updates, "
            "which the noise does not cover.",
            "Use FedAvg or FedProx. In an algorithm of your own, send the value as extra_mean.",
        )
    if has_sum and guards.defence is Defence.COHORT:
        refuse(
            f"{name} needs an exact sum over the clients, as of SCAFFOLD's control variates, "
            "through which one bad client would get round a median, a trimmed mean or Krum.",
            "Use FedAvg or FedProx, or learning.robust_aggregator().",
        )
    if has_mean:
        _check_mean(name, guards, aggregation)


def _check_nothing_counted(name: str, options: Options) -> None:
    if options.client_weighting is not ClientWeighting.UNIFORM:
        refuse(
            f"The clients of {name} do not count their examples, so they cannot be weighted.",
            "Pass client_weighting=ClientWeighting.UNIFORM.",
        )
    for option in ("report_client_metrics", "release_statistics"):
        if getattr(options, option):
            refuse(
                f"The clients of {name} keep no metrics, so {option} has nothing to show.",
                "Leave it out, and measure the model with train's central_evaluation.",
            )


def _check_mean(name: str, guards: Guards, aggregation: AggregationProcess | None) -> None:
    if guards.is_private and not (aggregation and has_noise(aggregation.next)):
        # The updates' clipping norm would not do, since the value has a scale of its own.
        refuse(
            f"{name} sends the server a mean beside the updates, which the noise does not cover.",
            f"Pass a private {_AGGREGATOR}, with a clipping norm that suits that value. Epsilon "
            "then accounts for both aggregators.",
        )
    # One secure sum in it is not enough: it might be only that of the weights, or of a count.
    if guards.is_secure and aggregation and (plain := plain_aggregates_in(aggregation.next)):
        refuse(
            f"The round has secure sums, but the extra mean of {name} or its weight would leave "
            f"without one, through {plain}.",
            f"Pass an {_AGGREGATOR} that has only secure sums, such as "
            "learning.secure_aggregator().",
        )
    if guards.is_secure and not aggregation and guards.defence is Defence.COHORT:
        refuse(
            f"The extra mean of {name} needs a median, as the updates have, which no secure sum "
            "can give.",
            "Leave out metrics_aggregator.",
        )


def check_no_reports(**options: bool) -> None:
    """Refuse each option that is set, since it would undo secure sums."""
    for name in (name for name, is_set in options.items() if is_set):
        refuse(
            f"{name} would show the server each client's values, which the secure sums hide.",
            "Leave it out, or use plain aggregators while you look at single clients.",
        )


def refuse(problem: str, way_out: str) -> NoReturn:
    """Raise a `ValueError` that points at the user's line."""
    raise ValueError(explain(problem, way_out))
