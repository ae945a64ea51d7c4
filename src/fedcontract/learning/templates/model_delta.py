"""The client work of federated averaging, as a part for `compose_learning_process`."""

from __future__ import annotations

from typing import Any

from fedcontract.learning import blocks, optimizers
from fedcontract.learning.blocks import ClientWeighting
from fedcontract.learning.blocks.guards.client_work import AlgorithmWork, Options
from fedcontract.learning.blocks.guards.protection import Guards
from fedcontract.learning.blocks.parts import ClientWorkProcess
from fedcontract.learning.blocks.round import train_clients


def build_model_delta_client_work(
    model_fn: Any,
    optimizer: Any,
    client_weighting: ClientWeighting = ClientWeighting.NUM_EXAMPLES,
    *,
    client_epochs: int = 1,
    **options: Any,
) -> ClientWorkProcess:
    """FedAvg's client work. A client's update is the weights it got minus its trained weights.

    It takes the keywords of the training algorithms. Composed with a private aggregator, it sends
    no metrics or statistics unless `release_statistics` is true. Composed with a secure one, it
    sends them by secure sums.
    """
    model, optimizer = blocks.local_model(model_fn), optimizers.to_optimizer(optimizer)

    def client_step(client: blocks.Client) -> blocks.ClientOutput:
        trained = blocks.train(model, optimizer, client, epochs=client_epochs)
        update = blocks.Update.between(before=client.weights, after=trained.weights)
        return blocks.ClientOutput(update, trained)

    settings = {"client_optimizer": optimizer, "client_epochs": client_epochs}
    algorithm = blocks.Algorithm("FedAvg", model, client_step, settings=settings)
    return AlgorithmWork(train_clients, algorithm, Options.of(client_weighting, options), Guards())
