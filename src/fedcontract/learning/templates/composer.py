"""A round from four processes, as TFF composes it, and FedAvg's client work to use in one."""

from __future__ import annotations

from typing import Any

from fedcontract.aggregators.mechanism import GaussianMechanism
from fedcontract.learning import blocks, optimizers
from fedcontract.learning.blocks.algorithm import ClientWeighting, Options
from fedcontract.learning.blocks.guards.client_work import AlgorithmWork
from fedcontract.learning.blocks.guards.protection import Guards
from fedcontract.learning.blocks.guards.whole_round import Parts, guarded_process
from fedcontract.learning.blocks.parts import (
    ClientWorkProcess,
    DistributionProcess,
    FinalizerProcess,
)
from fedcontract.learning.blocks.process import LearningProcess
from fedcontract.learning.blocks.round import run_round
from fedcontract.templates.processes import AggregationProcess
from fedcontract.tracing.computation import Computation


def compose_learning_process(
    initial_model_weights_fn: Computation,
    model_weights_distributor: DistributionProcess,
    client_work: ClientWorkProcess,
    model_update_aggregator: AggregationProcess,
    model_finalizer: FinalizerProcess,
    *,
    privacy: GaussianMechanism | None = None,
    release_statistics: bool = False,
) -> LearningProcess:
    """The process whose round runs the four parts in turn.

    Its metrics are their measurements, under `distributor`, `client_work`, `aggregator` and
    `finalizer`. A round in which no client has anything to add leaves the state as it was.
    `privacy` and `release_statistics` are those of `LearningProcess`.

    Beside an aggregator with a secure sum, the test for an empty round is a secure sum too, and so
    is all that `build_model_delta_client_work` measures.
    """
    parts = Parts(model_weights_distributor, client_work, model_update_aggregator, model_finalizer)
    return guarded_process(
        run_round,
        initial_model_weights_fn,
        parts,
        privacy=privacy,
        release_statistics=release_statistics,
    )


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
    return AlgorithmWork(algorithm, Options.of(client_weighting, options), Guards())
