"""A round from four processes, as TFF composes it."""

from __future__ import annotations

from fedcontract.aggregators.mechanism import GaussianMechanism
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
