"""FedAvg with layers that stay on each client.

With the last layers it is FedPer (Arivazhagan et al., arXiv 1912.00818), and with the batch
normalisation layers FedBN (Li et al., arXiv 2102.07623).
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from fedcontract.learning import blocks, optimizers
from fedcontract.learning.blocks import Client, ClientOutput, ClientWeighting, Update
from fedcontract.learning.templates import DistributionProcess, LearningProcess


def build_personalized_fed_avg(
    model_fn: Any,
    client_optimizer_fn: Any,
    server_optimizer_fn: Any = None,
    *,
    local_layers: str | Iterable[str],
    client_weighting: ClientWeighting = ClientWeighting.NUM_EXAMPLES,
    model_distributor: DistributionProcess | None = None,
    model_aggregator: Any = None,
    client_epochs: int = 1,
    **options: Any,
) -> LearningProcess:
    """FedAvg in which the weights of `local_layers` are each client's state, and are never sent.

    Give the layers' names, or their classes' names such as `"BatchNormalization"`. A new client
    starts from the weights that `model_fn` gives those layers.
    """
    model, optimizer = blocks.local_model(model_fn), optimizers.to_optimizer(client_optimizer_fn)
    local = blocks.LocalLayers.of(model, local_layers)

    def client_step(client: Client) -> ClientOutput:
        weights = local.put_into(client.weights, client.state)
        trained = blocks.train(model, optimizer, client, epochs=client_epochs, weights=weights)
        update = Update.between(before=weights, after=trained.weights)
        return ClientOutput(update, trained, state=local.picked_from(trained.weights))

    algorithm = blocks.Algorithm(
        "personalized FedAvg",
        model,
        client_step,
        client_state=local.picked_from(model.initial_weights),
        local_layers=local,
        settings={
            "local_weights": str([*map(list, local.positions)]),
            "client_optimizer": optimizer,
            "client_epochs": client_epochs,
        },
    )
    parts = server_optimizer_fn, client_weighting, model_distributor, model_aggregator
    return blocks.build_process(algorithm, *parts, **options)
