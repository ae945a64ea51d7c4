"""Mime Lite: Karimireddy, Jaggi, Kale, Mohri, Reddi, Stich and Suresh, arXiv 2008.03606."""

from __future__ import annotations

from typing import Any

from fedcontract.learning import blocks, optimizers
from fedcontract.learning.blocks import Client, ClientOutput, ClientWeighting, Server, Update
from fedcontract.learning.templates import DistributionProcess, LearningProcess


def build_weighted_mime_lite(
    model_fn: Any,
    base_optimizer: Any,
    server_optimizer: Any = None,
    client_weighting: ClientWeighting = ClientWeighting.NUM_EXAMPLES,
    model_distributor: DistributionProcess | None = None,
    model_aggregator: Any = None,
    full_gradient_aggregator: Any = None,
    *,
    client_epochs: int = 1,
    **options: Any,
) -> LearningProcess:
    """Local training with the server's state of `base_optimizer`, such as its momentum, held fixed.

    Each client also sends the gradient of its whole loss at the server's weights. The server
    advances the optimizer's state with the mean of those, from `full_gradient_aggregator` if given.
    """
    model, base = blocks.local_model(model_fn), optimizers.to_optimizer(base_optimizer)

    def client_step(client: Client) -> ClientOutput:
        s = client.server_state
        trained = blocks.train(model, base, client, epochs=client_epochs, fixed_optimizer_state=s)
        full_gradient, _ = blocks.mean_gradient(model, client)
        update = Update.between(before=client.weights, after=trained.weights)
        return ClientOutput(update, trained, extra_mean={"full_gradient": full_gradient})

    def server_step(server: Server) -> blocks.ServerOutput:
        x, gradient = server.weights.trainable, server.extra_mean.full_gradient
        s, _ = optimizers.step(base, server.state, x, gradient, server.round_number)
        return blocks.ServerOutput(server.update, state=s)

    first = optimizers.first_state(base, model.initial_weights.trainable)
    settings = {"base_optimizer": base, "client_epochs": client_epochs}
    algorithm = blocks.Algorithm(
        "Mime Lite", model, client_step, server_step, server_state=first, settings=settings
    )
    options.setdefault("extra_mean_aggregator", full_gradient_aggregator)
    parts = server_optimizer, client_weighting, model_distributor, model_aggregator
    return blocks.build_process(algorithm, *parts, **options)


def build_unweighted_mime_lite(
    model_fn: Any,
    base_optimizer: Any,
    server_optimizer: Any = None,
    model_distributor: DistributionProcess | None = None,
    model_aggregator: Any = None,
    full_gradient_aggregator: Any = None,
    **options: Any,
) -> LearningProcess:
    """Mime Lite in which every client counts the same, as differential privacy needs."""
    parts = model_distributor, model_aggregator, full_gradient_aggregator
    return build_weighted_mime_lite(
        model_fn, base_optimizer, server_optimizer, ClientWeighting.UNIFORM, *parts, **options
    )
