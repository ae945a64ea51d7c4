"""Federated evaluation."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from fedcontract.learning import blocks
from fedcontract.learning.templates import DistributionProcess, LearningProcess


def build_fed_eval(
    model_fn: Any,
    model_distributor: DistributionProcess | None = None,
    *,
    local_layers: str | Iterable[str] | None = None,
    personal_models: bool = False,
    report_client_metrics: bool = False,
    metrics_aggregator: Any = None,
) -> LearningProcess:
    """A process that evaluates the weights given to `set_model_weights` on the clients' batches.

    `metrics["client_work"]["eval"]` has `current_round_metrics`, and `total_rounds_metrics` for all
    rounds since `initialize`. With `local_layers`, it takes the client states of
    `build_personalized_fed_avg`, and with `personal_models` those of `build_ditto`. Each client
    then evaluates its own model.

    With `metrics_aggregator=learning.metrics.secure_sum_then_finalize`, totals leave the clients
    only through secure sums, whose measurements are beside the metrics.

    A client whose totals are not finite counts for nothing. As in training, `client_work` names it
    in `non_finite_clients` or, with secure sums, counts it in `non_finite_count`.
    """
    if personal_models and local_layers is not None:
        raise ValueError("A personal model has all the layers, so leave out local_layers.")
    model = blocks.local_model(model_fn)
    local = None if local_layers is None else blocks.LocalLayers.of(model, local_layers)

    def client_step(client: blocks.Client) -> blocks.Tally:
        if local:
            return blocks.evaluate(
                model, client, weights=local.put_into(client.weights, client.state)
            )
        return blocks.evaluate(model, client, weights=client.state if personal_models else None)

    first_state = model.initial_weights if personal_models else None
    return blocks.build_evaluation(
        model,
        client_step,
        model_distributor,
        client_state=local.picked_from(model.initial_weights) if local else first_state,
        report_client_metrics=report_client_metrics,
        metrics_aggregator=metrics_aggregator,
    )
