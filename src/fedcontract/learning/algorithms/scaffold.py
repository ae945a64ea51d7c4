"""SCAFFOLD: Karimireddy, Kale, Mohri, Reddi, Stich and Suresh, arXiv 1910.06378, option II."""

from __future__ import annotations

from typing import Any

import numpy as np

from fedcontract import arrays
from fedcontract.learning import trees
from fedcontract.learning.algorithms.assembly import assemble
from fedcontract.learning.local_training import train
from fedcontract.learning.models.loading import local_model
from fedcontract.learning.optimizers.base import learning_rate, to_optimizer
from fedcontract.learning.templates import DistributionProcess, LearningProcess
from fedcontract.learning.templates.client_work import (
    Client,
    ClientWeighting,
    LocalAlgorithm,
    Options,
    Work,
)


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
    model, optimizer = local_model(model_fn), to_optimizer(client_optimizer_fn)

    def work(client: Client) -> Work:
        correction = trees.subtract(client.shared, client.own)

        def corrected(gradients: Any, _: Any) -> Any:
            return trees.add(gradients, correction)

        trained = train(
            model, optimizer, client.weights, client.data, client.turn, client_epochs, corrected
        )
        update = trees.subtract(client.weights.trainable, trained.weights.trainable)
        distance = trained.tally.num_batches * arrays.cast(
            learning_rate(optimizer, client.turn.round_number), np.float32
        )
        change = [
            x / arrays.cast(distance, arrays.type_of(x).dtype) - c
            for x, c in zip(update, client.shared, strict=True)
        ]
        change = trees.zero_unless(distance > 0, change)
        return Work(update, trained, own=trees.add(client.own, change), contribution=change)

    def renew(control: Any, changes: Any) -> Any:
        return [c + change / num_clients for c, change in zip(control, changes, strict=True)]

    zeros = [arrays.full_like(weight, 0) for weight in model.initial_weights.trainable]
    settings = {
        "algorithm": "SCAFFOLD",
        "num_clients": num_clients,
        "client_optimizer": optimizer,
        "client_epochs": client_epochs,
    }
    algorithm = LocalAlgorithm(
        work, client_weighting, settings, shared=zeros, renew=renew, own=zeros
    )
    return assemble(
        model,
        algorithm,
        server_optimizer_fn,
        model_distributor,
        model_aggregator,
        Options.of(options),
    )
