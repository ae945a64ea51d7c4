"""Federated k-means: the mini-batch form of Sculley (2010), with a round as the mini-batch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedcontract import arrays
from fedcontract.aggregators import SumFactory, UnweightedAggregationFactory
from fedcontract.learning import blocks, trees
from fedcontract.learning.models.files import WeightNames
from fedcontract.learning.templates import (
    ClientResult,
    ClientWorkProcess,
    DistributionProcess,
    FinalizerProcess,
    LearningProcess,
    build_broadcast_process,
    compose_learning_process,
)
from fedcontract.templates import AggregationProcess, MeasuredProcessOutput
from fedcontract.tracing.federated import federated_computation
from fedcontract.tracing.intrinsics import (
    federated_map,
    federated_value,
    sequence_length,
    sequence_reduce,
)
from fedcontract.types import FederatedType, SequenceType, TensorType, Type, to_type
from fedcontract.types.algebra import CLIENTS, SERVER


def build_fed_kmeans(
    num_clusters: int,
    data_shape: Sequence[int],
    random_seed: int | Sequence[int] | None = None,
    distributor: DistributionProcess | None = None,
    sum_aggregator: UnweightedAggregationFactory | None = None,
) -> LearningProcess:
    """Cluster the clients' points: sequences of float32 tensors of `data_shape`, not batched.

    The model's weights are the centroids, which start standard normal. Each is the mean of its
    starting value and of all the points that were nearest to it, in any round so far. A client
    with a point that is not finite counts for nothing. A private `sum_aggregator` divides by its
    `clients_per_round`, so that the starting value then counts as that many points.
    """
    if num_clusters < 1:
        raise ValueError(f"num_clusters must be at least 1, but is {num_clusters}.")
    start = np.random.default_rng(random_seed).normal(size=(num_clusters, *data_shape))
    centroids_type = TensorType(np.float32, start.shape)
    update_type = to_type((centroids_type, (np.float32, [num_clusters])))
    factory = sum_aggregator or SumFactory()
    aggregation = factory.create(update_type)
    process = compose_learning_process(
        federated_computation(lambda: start.astype(np.float32)),
        distributor or build_broadcast_process(centroids_type),
        _assignment(start.shape, aggregation),
        aggregation,
        _running_means(start.shape, update_type),
        privacy=factory.privacy,
    )
    process.settings |= {"algorithm": "k-means", "random_seed": random_seed, "aggregator": factory}
    process.weight_names = WeightNames.by_paths(["centroids"])
    return process


def _assignment(shape: tuple[int, ...], aggregation: AggregationProcess) -> ClientWorkProcess:
    clusters, size = shape[0], math.prod(shape[1:])

    def sum_by_cluster(centroids: Any, points: Any) -> dict[str, Any]:
        def add_point(so_far: Any, point: Any) -> Any:
            offsets = arrays.reshape(centroids - point, [clusters, size])
            nearest = arrays.argmin(arrays.sum(offsets * offsets, axis=1))
            chosen = arrays.cast(
                arrays.equal(np.arange(clusters, dtype=np.int32), nearest), np.float64
            )
            term = _as_rows(chosen, shape) * arrays.cast(point, np.float64)
            return so_far[0] + term, so_far[1] + chosen

        # In float32, a sum would stop growing after some millions of points.
        wide = sequence_reduce(points, (np.zeros(shape), np.zeros(clusters)), add_point)
        sums = arrays.map_structure(lambda x: arrays.cast(x, np.float32), wide)
        is_finite = trees.is_finite(sums)
        sums, count = trees.zero_unless(
            is_finite, (sums, arrays.cast(sequence_length(points), np.int64))
        )
        return {
            "by_cluster": ClientResult(sums, ()),
            "num_examples": count,
            "is_not_finite": ~is_finite,
        }

    def assign(state: Any, centroids: Any, points: Any) -> MeasuredProcessOutput:
        own = federated_map(sum_by_cluster, (centroids, points))
        measured = blocks.measure_beside(
            aggregation, own.is_not_finite, num_examples=own.num_examples
        )
        return MeasuredProcessOutput(state, own.by_cluster, measured)

    members = TensorType(np.float32, shape), SequenceType(TensorType(np.float32, shape[1:]))
    initialize = federated_computation(lambda: federated_value((), SERVER))
    parameters = [FederatedType(member, CLIENTS) for member in members]
    return ClientWorkProcess(
        initialize, federated_computation(assign, initialize.type_signature.result, *parameters)
    )


def _running_means(shape: tuple[int, ...], update_type: Type) -> FinalizerProcess:
    def move(seen: Any, centroids: Any, update: Any) -> MeasuredProcessOutput:
        sums, counts = update
        total = seen + arrays.maximum(counts, 0)  # Noise can make a count negative.
        moved = (_as_rows(seen, shape) * centroids + sums) / _as_rows(total, shape)
        after = total, moved
        total, moved = trees.choose(trees.is_finite(after), after, (seen, centroids))
        return MeasuredProcessOutput(total, moved, ())

    def finalize(seen: Any, centroids: Any, update: Any) -> MeasuredProcessOutput:
        return MeasuredProcessOutput(*federated_map(move, (seen, centroids, update)))

    initialize = federated_computation(
        lambda: federated_value(np.ones(shape[0], np.float32), SERVER)
    )
    parameters = [FederatedType(x, SERVER) for x in (TensorType(np.float32, shape), update_type)]
    return FinalizerProcess(
        initialize, federated_computation(finalize, initialize.type_signature.result, *parameters)
    )


def _as_rows(vector: Any, shape: tuple[int, ...]) -> Any:
    """A value for each cluster, shaped to multiply the centroids."""
    return arrays.reshape(vector, [shape[0], *[1] * (len(shape) - 1)])
