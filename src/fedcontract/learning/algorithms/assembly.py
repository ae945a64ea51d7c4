"""An algorithm's local work, with the usual other parts of a round around it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedcontract.aggregators import (
    MeanFactory,
    UnweightedAggregationFactory,
    WeightedAggregationFactory,
)
from fedcontract.learning import trees
from fedcontract.learning.models.local import LocalModel
from fedcontract.learning.optimizers import build_sgdm
from fedcontract.learning.templates import (
    DistributionProcess,
    LearningProcess,
    build_apply_optimizer_finalizer,
    build_broadcast_process,
    compose_learning_process,
)
from fedcontract.learning.templates.client_work import (
    AlgorithmWork,
    ClientWeighting,
    LocalAlgorithm,
    Options,
)
from fedcontract.learning.templates.guards import Guards
from fedcontract.templates import AggregationProcess
from fedcontract.tracing.federated import federated_computation
from fedcontract.types import TensorType, Type
from fedcontract.types.source import type_error
from fedcontract.types.values import infer_type


def assemble(
    model: LocalModel,
    algorithm: LocalAlgorithm,
    server_optimizer_fn: Any,
    distributor: DistributionProcess | None,
    aggregator: Any,
    options: Options,
    positions: Sequence[int] | None = None,
) -> LearningProcess:
    """An algorithm's process. Its updates cover all trainable weights, or those at `positions`."""
    trainable = model.initial_weights.trainable
    update_type = infer_type(trainable if positions is None else trees.picked(trainable, positions))
    optimizer = build_sgdm(1.0) if server_optimizer_fn is None else server_optimizer_fn
    factory = MeanFactory() if aggregator is None else aggregator
    aggregation = _aggregation(factory, update_type, algorithm.weighting)

    def initial_weights() -> Any:
        return model.initial_weights

    process = compose_learning_process(
        federated_computation(initial_weights),
        distributor or build_broadcast_process(model.weights_type),
        AlgorithmWork(model, algorithm, options, Guards.of(aggregation, factory.privacy)),
        aggregation,
        build_apply_optimizer_finalizer(
            optimizer, model.weights_type, positions=positions, idle=model.idle
        ),
        privacy=factory.privacy,
    )
    process.settings["model_aggregator"] = factory
    return process


def _aggregation(factory: Any, update_type: Type, weighting: ClientWeighting) -> AggregationProcess:
    """The process of a weighted factory, or of an unweighted one if all clients count the same."""
    if isinstance(factory, WeightedAggregationFactory):
        return factory.create(update_type, TensorType(np.float32))
    if not isinstance(factory, UnweightedAggregationFactory):
        raise type_error(f"Expected an aggregation factory but got {type(factory).__name__}.")
    if weighting is not ClientWeighting.UNIFORM:
        raise type_error(
            "The aggregator is unweighted, so it cannot weigh clients by their examples.",
            "Use the unweighted builder, or pass client_weighting=ClientWeighting.UNIFORM.",
        )
    return factory.create(update_type)
