"""FedProx: Li, Sahu, Zaheer, Sanjabi, Talwalkar and Smith, arXiv 1812.06127."""

from __future__ import annotations

from typing import Any

from fedcontract.learning import blocks, optimizers
from fedcontract.learning.blocks import Client, ClientOutput, ClientWeighting, Update
from fedcontract.learning.templates import DistributionProcess, LearningProcess


def build_weighted_fed_prox(
    model_fn: Any,
    proximal_strength: float,
    client_optimizer_fn: Any,
    server_optimizer_fn: Any = None,
    client_weighting: ClientWeighting = ClientWeighting.NUM_EXAMPLES,
    model_distributor: DistributionProcess | None = None,
    model_aggregator: Any = None,
    *,
    client_epochs: int = 1,
    **options: Any,
) -> LearningProcess:
    """FedAvg with `proximal_strength / 2 * |w - w_server|²` added to each client's loss."""
    if not proximal_strength >= 0:
        raise ValueError(f"proximal_strength cannot be negative, but is {proximal_strength}.")
    model, optimizer = blocks.local_model(model_fn), optimizers.to_optimizer(client_optimizer_fn)

    def client_step(client: Client) -> ClientOutput:
        def pulled(gradient: Any, w: Any) -> Any:
            return gradient + proximal_strength * (w - client.weights.trainable)

        trained = blocks.train(
            model, optimizer, client, epochs=client_epochs, adjust_gradient=pulled
        )
        return ClientOutput(Update.between(before=client.weights, after=trained.weights), trained)

    settings = {
        "proximal_strength": proximal_strength,
        "client_optimizer": optimizer,
        "client_epochs": client_epochs,
    }
    algorithm = blocks.Algorithm("FedProx", model, client_step, settings=settings)
    parts = server_optimizer_fn, client_weighting, model_distributor, model_aggregator
    return blocks.build_process(algorithm, *parts, **options)


def build_unweighted_fed_prox(
    model_fn: Any,
    proximal_strength: float,
    client_optimizer_fn: Any,
    server_optimizer_fn: Any = None,
    model_distributor: DistributionProcess | None = None,
    model_aggregator: Any = None,
    **options: Any,
) -> LearningProcess:
    """FedProx in which every client counts the same."""
    return build_weighted_fed_prox(
        model_fn,
        proximal_strength,
        client_optimizer_fn,
        server_optimizer_fn,
        ClientWeighting.UNIFORM,
        model_distributor,
        model_aggregator,
        **options,
    )
