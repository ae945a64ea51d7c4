"""FedAvg with layers that stay on each client.

With the last layers it is FedPer (Arivazhagan et al., arXiv 1912.00818), and with the batch
normalisation layers FedBN (Li et al., arXiv 2102.07623).
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from fedcontract.learning import trees
from fedcontract.learning.algorithms.assembly import assemble
from fedcontract.learning.local_layers import LocalLayers
from fedcontract.learning.local_training import train
from fedcontract.learning.models.loading import local_model
from fedcontract.learning.optimizers.base import to_optimizer
from fedcontract.learning.templates import DistributionProcess, LearningProcess
from fedcontract.learning.templates.client_work import (
    Client,
    ClientWeighting,
    LocalAlgorithm,
    Options,
    Work,
)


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
    model, optimizer = local_model(model_fn), to_optimizer(client_optimizer_fn)
    local = LocalLayers.of(model, local_layers)
    everything = range(len(model.initial_weights.trainable))
    shared = [position for position in everything if position not in local.positions.trainable]

    def work(client: Client) -> Work:
        weights = local.put_into(client.weights, client.own)
        trained = train(model, optimizer, weights, client.data, client.turn, client_epochs)
        update = trees.subtract(weights.trainable, trained.weights.trainable)
        return Work(trees.picked(update, shared), trained, own=local.picked_from(trained.weights))

    own, kept = local.picked_from(model.initial_weights), tuple(local.positions.non_trainable)
    settings = {
        "algorithm": "personalized FedAvg",
        "local_weights": str([*map(list, local.positions)]),
        "client_optimizer": optimizer,
        "client_epochs": client_epochs,
    }
    algorithm = LocalAlgorithm(work, client_weighting, settings, own=own, kept=kept)
    return assemble(
        model,
        algorithm,
        server_optimizer_fn,
        model_distributor,
        model_aggregator,
        Options.of(options),
        shared,
    )
