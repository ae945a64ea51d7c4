"""FedDyn: Acar, Zhao, Matas Navarro, Mattina, Whatmough and Saligrama, arXiv 2111.04263."""

from __future__ import annotations

import math
from typing import Any

from fedcontract.learning import blocks, optimizers, trees
from fedcontract.learning.blocks import Client, ClientOutput, Server, ServerOutput, Update
from fedcontract.learning.templates import LearningProcess


def build_fed_dyn(
    model_fn: Any,
    client_optimizer_fn: Any,
    server_optimizer_fn: Any = None,
    *,
    alpha: float,
    num_clients: int,
    client_epochs: int = 1,
    **options: Any,
) -> LearningProcess:
    """Local training with a regulariser that moves each client's optimum to the global one.

    Each client keeps `g`, the gradient of its loss at its last model, and the server keeps their
    mean `h`. `num_clients` is the size of the whole population. Every client counts the same.
    """
    if not 0 < alpha < math.inf:
        raise ValueError(f"alpha must be positive and finite, but is {alpha}.")
    if num_clients < 1:
        raise ValueError(f"num_clients must be at least 1, but is {num_clients}.")
    uniform = blocks.ClientWeighting.UNIFORM
    if options.setdefault("client_weighting", uniform) is not uniform:
        raise ValueError("FedDyn counts every client the same, so leave out client_weighting.")
    model, optimizer = blocks.local_model(model_fn), optimizers.to_optimizer(client_optimizer_fn)
    # `h` needs the exact sum of the changes, which is their plain mean times their number. Another
    # aggregator may clip them, so beside one the clients send their changes a second time.
    is_plain_mean = options.get("model_aggregator") is None

    def client_step(client: Client) -> ClientOutput:
        theta, g = client.weights.trainable, client.state

        def regulariser(w: Any) -> Any:
            return -trees.dot(g, w) + alpha / 2 * trees.squared_norm(w - theta)

        trained = blocks.train(
            model, optimizer, client, epochs=client_epochs, loss_term=regulariser
        )
        update = Update.between(before=theta, after=trained.weights)
        extra = {"clients": 1} if is_plain_mean else {"model_change": update.change}
        return ClientOutput(update, trained, state=g - alpha * update.change, extra_sum=extra)

    def server_step(server: Server) -> ServerOutput:
        theta, mean_change, sums = server.weights.trainable, server.update.change, server.extra_sum
        total_change = mean_change * sums.clients if is_plain_mean else sums.model_change
        h = server.state - alpha / num_clients * total_change
        after = theta + mean_change - h / alpha
        return ServerOutput(Update.between(before=theta, after=after), state=h)

    zeros = trees.zeros_like(model.initial_weights.trainable)
    settings = {"client_optimizer": optimizer, "client_epochs": client_epochs}
    algorithm = blocks.Algorithm(
        "FedDyn",
        model,
        client_step,
        server_step,
        client_state=zeros,
        server_state=zeros,
        settings={"alpha": alpha, "num_clients": num_clients, **settings},
    )
    return blocks.build_process(algorithm, server_optimizer_fn, **options)
