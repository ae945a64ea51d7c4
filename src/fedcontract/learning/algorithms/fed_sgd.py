"""FedSGD: the baseline of McMahan et al., arXiv 1602.05629."""

from __future__ import annotations

from typing import Any

from fedcontract.learning.algorithms.assembly import assemble
from fedcontract.learning.local_training import mean_gradient
from fedcontract.learning.models.loading import local_model
from fedcontract.learning.optimizers import build_sgdm
from fedcontract.learning.templates import DistributionProcess, LearningProcess
from fedcontract.learning.templates.client_work import (
    Client,
    ClientWeighting,
    LocalAlgorithm,
    Options,
    Work,
)
from fedcontract.types.source import explain


def build_fed_sgd(
    model_fn: Any,
    server_optimizer_fn: Any = None,
    model_distributor: DistributionProcess | None = None,
    model_aggregator: Any = None,
    *,
    client_weighting: ClientWeighting = ClientWeighting.NUM_EXAMPLES,
    **options: Any,
) -> LearningProcess:
    """Each client sends the gradient of its mean loss, and the server takes one step.

    The server's optimizer is SGD at rate 0.1 by default.
    """
    model = local_model(model_fn)
    if model.constrain is not None:
        problem = "FedSGD takes no step on a client, so it cannot apply the model's constraints."
        raise ValueError(explain(problem, "Use FedAvg, with one batch for each client."))

    def work(client: Client) -> Work:
        return Work(*mean_gradient(model, client.weights, client.data, client.turn))

    optimizer = build_sgdm(0.1) if server_optimizer_fn is None else server_optimizer_fn
    algorithm = LocalAlgorithm(work, client_weighting, {"algorithm": "FedSGD"})
    return assemble(
        model, algorithm, optimizer, model_distributor, model_aggregator, Options.of(options)
    )
