"""Federated averaging: McMahan, Moore, Ramage, Hampson and Agüera y Arcas, arXiv 1602.05629."""

from __future__ import annotations

from typing import Any

from fedcontract.learning import blocks, optimizers
from fedcontract.learning.blocks import Client, ClientOutput, ClientWeighting, Update
from fedcontract.learning.templates import DistributionProcess, LearningProcess


def build_weighted_fed_avg(
    model_fn: Any,
    client_optimizer_fn: Any,
    server_optimizer_fn: Any = None,
    client_weighting: ClientWeighting = ClientWeighting.NUM_EXAMPLES,
    model_distributor: DistributionProcess | None = None,
    model_aggregator: Any = None,
    *,
    client_epochs: int = 1,
    **options: Any,
) -> LearningProcess:
    """FedAvg. Each client trains the server's model on its batches, and sends back the change.

    The server's optimizer takes the mean change as its gradient. The default, SGD at rate 1, gives
    the mean of the clients' models; others give FedAvgM, FedAdam, FedYogi and FedAdagrad (Reddi et
    al., arXiv 2003.00295). The round itself is `run_round` in `learning/blocks/round.py`.
    """
    model, optimizer = blocks.local_model(model_fn), optimizers.to_optimizer(client_optimizer_fn)

    def client_step(client: Client) -> ClientOutput:
        trained = blocks.train(model, optimizer, client, epochs=client_epochs)
        return ClientOutput(Update.between(before=client.weights, after=trained.weights), trained)

    settings = {"client_optimizer": optimizer, "client_epochs": client_epochs}
    return blocks.build_process(
        blocks.Algorithm("FedAvg", model, client_step, settings=settings),
        model_distributor=model_distributor,  # By default, a broadcast.
        model_aggregator=model_aggregator,  # By default, the weighted mean.
        server_optimizer_fn=server_optimizer_fn,  # By default, SGD at rate 1.
        client_weighting=client_weighting,
        **options,
    )


def build_unweighted_fed_avg(
    model_fn: Any,
    client_optimizer_fn: Any,
    server_optimizer_fn: Any = None,
    model_distributor: DistributionProcess | None = None,
    model_aggregator: Any = None,
    **options: Any,
) -> LearningProcess:
    """FedAvg in which every client counts the same, as differential privacy needs."""
    return build_weighted_fed_avg(
        model_fn,
        client_optimizer_fn,
        server_optimizer_fn,
        ClientWeighting.UNIFORM,
        model_distributor,
        model_aggregator,
        **options,
    )
