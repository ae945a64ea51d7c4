"""FedNova: Wang, Liu, Liang, Joshi and Poor, arXiv 2007.07481."""

from __future__ import annotations

from typing import Any

import numpy as np

from fedcontract import arrays
from fedcontract.learning import blocks, optimizers
from fedcontract.learning.blocks import Client, ClientOutput, Server, ServerOutput, Update
from fedcontract.learning.templates import LearningProcess


def build_fed_nova(
    model_fn: Any,
    client_optimizer_fn: Any,
    server_optimizer_fn: Any = None,
    *,
    client_epochs: int = 1,
    **options: Any,
) -> LearningProcess:
    """FedAvg with normalised updates, so that a client with more steps has no greater pull.

    A client's update adds up its gradients with some weights `a`, and the client divides it by
    their sum. The server multiplies the mean update by the mean of those sums. The clients'
    optimizer must be SGD, with momentum or without, since `a` is not known for any other.
    """
    model, optimizer = blocks.local_model(model_fn), optimizers.to_optimizer(client_optimizer_fn)
    rho = optimizers.momentum(optimizer)

    def client_step(client: Client) -> ClientOutput:
        trained = blocks.train(model, optimizer, client, epochs=client_epochs)
        update = Update.between(before=client.weights, after=trained.weights)
        tau = arrays.cast(trained.tally.num_batches, np.float64)
        # The paper's |a|₁, which is tau if there is no momentum, and at least 1 after any step.
        a = (tau - rho * (1 - rho**tau) / (1 - rho)) / (1 - rho) if rho else tau
        a = arrays.cast(a, np.float32)
        return ClientOutput(update / arrays.maximum(a, 1), trained, extra_mean={"local_steps": a})

    def server_step(server: Server) -> ServerOutput:
        tau_effective = server.extra_mean.local_steps
        return ServerOutput(server.update * tau_effective)

    settings = {"client_optimizer": optimizer, "client_epochs": client_epochs}
    algorithm = blocks.Algorithm("FedNova", model, client_step, server_step, settings=settings)
    return blocks.build_process(algorithm, server_optimizer_fn, **options)
