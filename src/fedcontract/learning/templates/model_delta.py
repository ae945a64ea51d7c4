"""The client work of federated averaging, as a part for `compose_learning_process`."""

from __future__ import annotations

from typing import Any

from fedcontract.learning import trees
from fedcontract.learning.local_training import train
from fedcontract.learning.models.loading import local_model
from fedcontract.learning.models.local import LocalModel
from fedcontract.learning.optimizers.base import Optimizer, to_optimizer
from fedcontract.learning.templates.client_work import (
    AlgorithmWork,
    Client,
    ClientWeighting,
    LocalAlgorithm,
    Options,
    Work,
)
from fedcontract.learning.templates.guards import Guards
from fedcontract.learning.templates.parts import ClientWorkProcess


def build_model_delta_client_work(
    model_fn: Any,
    optimizer: Any,
    client_weighting: ClientWeighting = ClientWeighting.NUM_EXAMPLES,
    *,
    client_epochs: int = 1,
    **options: Any,
) -> ClientWorkProcess:
    """Each client trains the weights that it is sent. Its update is those minus the trained ones.

    It takes the keywords of the training algorithms. Composed with a private aggregator, it sends
    no metrics or statistics unless `release_statistics` is true. Composed with a secure one, it
    sends them by secure sums.
    """
    model = local_model(model_fn)
    algorithm = model_delta(model, to_optimizer(optimizer), client_weighting, client_epochs)
    return AlgorithmWork(model, algorithm, Options.of(options), Guards())


def model_delta(
    model: LocalModel, optimizer: Optimizer, weighting: ClientWeighting, epochs: int
) -> LocalAlgorithm:
    """FedAvg on a client: train the weights that came, and give those minus the trained ones."""

    def work(client: Client) -> Work:
        trained = train(model, optimizer, client.weights, client.data, client.turn, epochs)
        return Work(trees.subtract(client.weights.trainable, trained.weights.trainable), trained)

    settings = {"algorithm": "FedAvg", "client_optimizer": optimizer, "client_epochs": epochs}
    return LocalAlgorithm(work, weighting, settings)
