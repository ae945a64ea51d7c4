"""The round of every learning algorithm: broadcast, train, aggregate, update.

The checks for bad clients, the metrics, secure sums and privacy wrap it from `guards/`. What a
client does in it is in `training.py`.
"""

from __future__ import annotations

from typing import Any

from fedcontract.aggregators import MeanFactory
from fedcontract.learning.blocks.algorithm import Algorithm, ClientWeighting, Options
from fedcontract.learning.blocks.finalizer import build_apply_optimizer_finalizer
from fedcontract.learning.blocks.guards.client_work import AlgorithmWork
from fedcontract.learning.blocks.guards.protection import Guards, aggregation_of
from fedcontract.learning.blocks.guards.whole_round import Parts, guarded_process
from fedcontract.learning.blocks.parts import DistributionProcess
from fedcontract.learning.blocks.process import LearningAlgorithmState, LearningProcess
from fedcontract.learning.optimizers import build_sgdm
from fedcontract.templates import MeasuredProcessOutput
from fedcontract.tracing.federated import federated_computation
from fedcontract.tracing.intrinsics import federated_broadcast, federated_value
from fedcontract.types.algebra import SERVER, FederatedType
from fedcontract.types.values import infer_type


def run_round(parts: Parts, state: Any, client_data: Any, *client_states: Any) -> tuple[Any, ...]:
    """One round: the new state, and the output of each part. Each part has a state of its own."""
    distributor, client_work, aggregator, finalizer = parts
    weights = state.global_model_weights
    # 1. Broadcast: the server sends its weights to the clients.
    sent = distributor.next(state.distributor, weights)
    # 2. Train: each client runs the algorithm's `client_step`, which gives an update and a weight.
    work = client_work.next(state.client_work, sent.result, client_data, *client_states)
    # 3. Aggregate: the server gets the weighted mean of the updates, or another aggregate.
    weight = [work.result.update_weight] if aggregator.is_weighted else []
    mean = aggregator.next(state.aggregator, work.result.update, *weight)
    # 4. Update: the algorithm's `server_step` may change that mean, and an optimizer applies it.
    update = mean.result
    if isinstance(client_work, AlgorithmWork):
        update, work = client_work.server_step(weights, update, work)
    final = finalizer.next(state.finalizer, weights, update)
    renewed = LearningAlgorithmState(final.result, sent.state, work.state, mean.state, final.state)
    return renewed, sent, work, mean, final


def build_broadcast_process(value_type: Any) -> DistributionProcess:
    """The distributor that sends every client the server's weights."""
    initialize = federated_computation(lambda: federated_value((), SERVER))

    @federated_computation(FederatedType((), SERVER), FederatedType(value_type, SERVER))
    def distribute(state: Any, value: Any) -> MeasuredProcessOutput:
        return MeasuredProcessOutput(state, federated_broadcast(value), state)

    return DistributionProcess(initialize, distribute)


def build_process(
    algorithm: Algorithm,
    server_optimizer_fn: Any = None,
    client_weighting: ClientWeighting = ClientWeighting.NUM_EXAMPLES,
    model_distributor: DistributionProcess | None = None,
    model_aggregator: Any = None,
    **options: Any,
) -> LearningProcess:
    """The process whose rounds run an algorithm. It takes the keywords of the ready-made ones.

    By default the server broadcasts its weights, takes the mean of the updates, and applies that
    with SGD at rate 1, which gives the mean of the clients' models.
    """
    model, shared = algorithm.model, algorithm.shared_positions
    factory = MeanFactory() if model_aggregator is None else model_aggregator
    optimizer = build_sgdm(1.0) if server_optimizer_fn is None else server_optimizer_fn
    update_type = infer_type([model.initial_weights.trainable[at] for at in shared])
    aggregation = aggregation_of(factory, update_type, client_weighting)
    guards = Guards.of(aggregation, factory.privacy)
    parts = Parts(
        model_distributor or build_broadcast_process(model.weights_type),
        AlgorithmWork(algorithm, Options.of(client_weighting, options), guards),
        aggregation,
        build_apply_optimizer_finalizer(
            optimizer, model.weights_type, positions=shared, idle=model.idle
        ),
    )

    def initial_weights() -> Any:
        return model.initial_weights

    first = federated_computation(initial_weights)
    process = guarded_process(run_round, first, parts, privacy=factory.privacy)
    process.settings["model_aggregator"] = factory
    return process
