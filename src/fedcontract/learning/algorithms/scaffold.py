"""SCAFFOLD: Karimireddy, Kale, Mohri, Reddi, Stich and Suresh, arXiv 1910.06378, option II."""

from __future__ import annotations

from typing import Any

import numpy as np

from fedcontract import arrays
from fedcontract.learning import blocks, optimizers, trees
from fedcontract.learning.blocks import (
    Client,
    ClientOutput,
    ClientWeighting,
    Server,
    ServerOutput,
    Update,
)
from fedcontract.learning.templates import DistributionProcess, LearningProcess


def build_scaffold(
    model_fn: Any,
    client_optimizer_fn: Any,
    server_optimizer_fn: Any = None,
    *,
    num_clients: int,
    client_weighting: ClientWeighting = ClientWeighting.UNIFORM,
    model_distributor: DistributionProcess | None = None,
    model_aggregator: Any = None,
    client_epochs: int = 1,
    **options: Any,
) -> LearningProcess:
    """Local SGD, with each gradient corrected by `c - c_i` for the drift of the client.

    The server keeps the control variate `c`, and each client its own `c_i` as its state.
    `num_clients` is the size of the whole population. The clients' optimizer must be plain SGD.
    """
    if num_clients < 1:
        raise ValueError(f"num_clients must be at least 1, but is {num_clients}.")
    model, optimizer = blocks.local_model(model_fn), optimizers.to_optimizer(client_optimizer_fn)

    def client_step(client: Client) -> ClientOutput:
        c, c_i = client.server_state, client.state
        correction = c - c_i

        def corrected(gradient: Any, _: Any) -> Any:
            return gradient + correction

        trained = blocks.train(
            model, optimizer, client, epochs=client_epochs, adjust_gradient=corrected
        )
        update = Update.between(before=client.weights, after=trained.weights)
        rate = optimizers.learning_rate(optimizer, client.round.number)
        distance = trained.tally.num_batches * arrays.cast(rate, np.float32)
        change = trees.zero_unless(distance > 0, (update / distance).gradient - c)
        extra = {"control_variate_change": change}
        return ClientOutput(update, trained, state=c_i + change, extra_sum=extra)

    def server_step(server: Server) -> ServerOutput:
        c = server.state + server.extra_sum.control_variate_change / num_clients
        return ServerOutput(server.update, state=c)

    zeros = trees.zeros_like(model.initial_weights.trainable)
    settings = {
        "num_clients": num_clients,
        "client_optimizer": optimizer,
        "client_epochs": client_epochs,
    }
    algorithm = blocks.Algorithm(
        "SCAFFOLD",
        model,
        client_step,
        server_step,
        client_state=zeros,
        server_state=zeros,
        settings=settings,
    )
    parts = server_optimizer_fn, client_weighting, model_distributor, model_aggregator
    return blocks.build_process(algorithm, *parts, **options)
