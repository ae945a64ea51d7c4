"""FedProx: Li, Sahu, Zaheer, Sanjabi, Talwalkar and Smith, arXiv 1812.06127."""

from __future__ import annotations

from typing import Any

from fedcontract.learning import trees
from fedcontract.learning.algorithms.assembly import assemble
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
    model, optimizer = local_model(model_fn), to_optimizer(client_optimizer_fn)

    def work(client: Client) -> Work:
        start = client.weights.trainable

        def pull_back(gradients: Any, weights: Any) -> Any:
            terms = zip(gradients, weights, start, strict=True)
            return [gradient + proximal_strength * (w - w0) for gradient, w, w0 in terms]

        trained = train(
            model, optimizer, client.weights, client.data, client.turn, client_epochs, pull_back
        )
        return Work(trees.subtract(start, trained.weights.trainable), trained)

    settings = {
        "algorithm": "FedProx",
        "proximal_strength": proximal_strength,
        "client_optimizer": optimizer,
        "client_epochs": client_epochs,
    }
    algorithm = LocalAlgorithm(work, client_weighting, settings)
    return assemble(
        model,
        algorithm,
        server_optimizer_fn,
        model_distributor,
        model_aggregator,
        Options.of(options),
    )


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
