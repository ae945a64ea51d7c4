"""Federated averaging: McMahan, Moore, Ramage, Hampson and Agüera y Arcas, arXiv 1602.05629."""

from __future__ import annotations

from typing import Any

from fedcontract.learning.algorithms.assembly import assemble
from fedcontract.learning.models.loading import local_model
from fedcontract.learning.optimizers.base import to_optimizer
from fedcontract.learning.templates import DistributionProcess, LearningProcess
from fedcontract.learning.templates.client_work import (
    ClientWeighting,
    Options,
)
from fedcontract.learning.templates.model_delta import model_delta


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
    al., arXiv 2003.00295).
    """
    model, optimizer = local_model(model_fn), to_optimizer(client_optimizer_fn)
    algorithm = model_delta(model, optimizer, client_weighting, client_epochs)
    return assemble(
        model,
        algorithm,
        server_optimizer_fn,
        model_distributor,
        model_aggregator,
        Options.of(options),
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
