"""Federated averaging: McMahan, Moore, Ramage, Hampson and Agüera y Arcas, arXiv 1602.05629."""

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
    Settings,
    Work,
)


def build_weighted_fed_avg(
    model_fn: Any,
    client_optimizer_fn: Any,
    server_optimizer_fn: Any = None,
    client_weighting: ClientWeighting = ClientWeighting.NUM_EXAMPLES,
    model_distributor: DistributionProcess | None = None,
    model_aggregator: Any = None,
) -> LearningProcess:
    """FedAvg. Each client trains the server's model on its batches, and sends back the change.

    The server gives the mean change to its optimizer, by default SGD at rate 1.
    """
    model, optimizer = local_model(model_fn), to_optimizer(client_optimizer_fn)

    def work(client: Client) -> Work:
        trained = train(model, optimizer, client.weights, client.data, client.turn)
        return Work(trees.subtract(client.weights.trainable, trained.weights.trainable), trained)

    settings = Settings(weighting=client_weighting)
    return assemble(
        model,
        LocalAlgorithm(work),
        settings,
        server_optimizer_fn,
        model_distributor,
        model_aggregator,
    )
