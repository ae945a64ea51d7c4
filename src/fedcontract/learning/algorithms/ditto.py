"""Ditto: Li, Hu, Beirami and Smith, arXiv 2012.04221."""

from __future__ import annotations

import math
from typing import Any

from fedcontract.learning import blocks, optimizers
from fedcontract.learning.blocks import Client, ClientOutput, Update
from fedcontract.learning.templates import LearningProcess


def build_ditto(
    model_fn: Any,
    client_optimizer_fn: Any,
    server_optimizer_fn: Any = None,
    *,
    proximal_strength: float,
    personal_optimizer_fn: Any = None,
    client_epochs: int = 1,
    personal_epochs: int = 1,
    **options: Any,
) -> LearningProcess:
    """FedAvg, beside which each client trains a personal model that is pulled to the global one.

    `proximal_strength` is the paper's lambda. At 0 the personal models learn alone, and the higher
    it is, the nearer they stay to the global model. They use the clients' optimizer by default.

    A client's state is its personal model's `ModelWeights`, which start as those of `model_fn`.
    `build_fed_eval(model_fn, personal_models=True)` evaluates them. The training metrics are those
    of the global model.
    """
    if not 0 <= proximal_strength < math.inf:
        raise ValueError(f"proximal_strength must be finite and at least 0: {proximal_strength}.")
    model, optimizer = blocks.local_model(model_fn), optimizers.to_optimizer(client_optimizer_fn)
    personal_optimizer = optimizers.to_optimizer(personal_optimizer_fn or optimizer)

    def client_step(client: Client) -> ClientOutput:
        trained = blocks.train(model, optimizer, client, epochs=client_epochs)
        update = Update.between(before=client.weights, after=trained.weights)

        def pulled(gradient: Any, v: Any) -> Any:
            return gradient + proximal_strength * (v - client.weights.trainable)

        personal = blocks.train(
            model,
            personal_optimizer,
            client,
            epochs=personal_epochs,
            weights=client.state,
            adjust_gradient=pulled,
        )
        return ClientOutput(update, trained, state=personal.weights)

    settings = {
        "proximal_strength": proximal_strength,
        "client_optimizer": optimizer,
        "client_epochs": client_epochs,
        "personal_optimizer": personal_optimizer,
        "personal_epochs": personal_epochs,
    }
    algorithm = blocks.Algorithm(
        "Ditto", model, client_step, client_state=model.initial_weights, settings=settings
    )
    return blocks.build_process(algorithm, server_optimizer_fn, **options)
