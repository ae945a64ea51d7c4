"""FedSGD: the baseline of McMahan et al., arXiv 1602.05629."""

from __future__ import annotations

from typing import Any

from fedcontract.learning import blocks, optimizers
from fedcontract.learning.blocks import Client, ClientOutput, ClientWeighting, Update
from fedcontract.learning.templates import DistributionProcess, LearningProcess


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
    model = blocks.local_model(model_fn)
    if model.constrain is not None:
        raise ValueError(
            "FedSGD takes no step on a client, so it cannot apply the model's constraints. "
            "Use FedAvg, with one batch for each client."
        )

    def client_step(client: Client) -> ClientOutput:
        gradient, trained = blocks.mean_gradient(model, client)
        return ClientOutput(Update(gradient=gradient), trained)

    algorithm = blocks.Algorithm("FedSGD", model, client_step)
    optimizer = optimizers.build_sgdm(0.1) if server_optimizer_fn is None else server_optimizer_fn
    return blocks.build_process(
        algorithm, optimizer, client_weighting, model_distributor, model_aggregator, **options
    )
