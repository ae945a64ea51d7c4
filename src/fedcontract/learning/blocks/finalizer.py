"""The last step of a round: the server's optimizer applies the aggregated update."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedcontract import arrays
from fedcontract.learning import trees
from fedcontract.learning.blocks.parts import FinalizerProcess
from fedcontract.learning.models.weights import ModelWeights
from fedcontract.learning.optimizers import base as optimizers
from fedcontract.templates import MeasuredProcessOutput
from fedcontract.tracing.federated import federated_computation
from fedcontract.tracing.intrinsics import federated_eval, federated_map
from fedcontract.tracing.value import unpacked
from fedcontract.types.algebra import SERVER, FederatedType, StructType, Type, to_type
from fedcontract.types.parts import in_containers, part_types


def build_apply_optimizer_finalizer(
    optimizer_fn: Any,
    model_weights_type: Any,
    *,
    positions: Sequence[int] | None = None,
    idle: Sequence[int] = (),
) -> FinalizerProcess:
    """The finalizer that gives the aggregated update to an optimizer, as its gradient.

    A step that is not finite is not taken, and is measured as `update_non_finite`. With
    `positions`, the update covers only those of the trainable weights. Those at `idle` have no
    gradient, and no weight decay or noise moves them.
    """
    optimizer, weights_type = optimizers.to_optimizer(optimizer_fn), to_type(model_weights_type)
    update_type = weights_type.children()[0]
    if positions is not None:
        update_type = StructType(trees.picked(update_type, positions), list)
    specs = in_containers(update_type, part_types(update_type))

    def first_state() -> Any:
        return collections.OrderedDict(
            round_number=np.int32(0), optimizer=optimizers.first_state(optimizer, specs)
        )

    def apply_update(state: Any, weights: Any, update: Any) -> MeasuredProcessOutput:
        trainable = unpacked(weights[0])
        before = (
            state.optimizer,
            trainable if positions is None else trees.picked(trainable, positions),
        )
        after = optimizers.step(optimizer, *before, update, state.round_number)
        is_finite = trees.is_finite(after)
        inner, stepped = trees.choose(is_finite, after, before)
        trainable = stepped if positions is None else trees.replaced(trainable, positions, stepped)
        if idle:
            trainable = trees.replaced(trainable, idle, trees.picked(weights[0], idle))
        return MeasuredProcessOutput(
            collections.OrderedDict(round_number=state.round_number + 1, optimizer=inner),
            ModelWeights(trainable, weights[1]),
            collections.OrderedDict(update_non_finite=arrays.where(is_finite, 0, 1)),
        )

    initialize = federated_computation(lambda: federated_eval(first_state, SERVER))

    state_type: Type = initialize.type_signature.result

    @federated_computation(
        state_type,
        FederatedType(weights_type, SERVER),
        FederatedType(update_type, SERVER),
    )
    def finalize(state: Any, weights: Any, update: Any) -> MeasuredProcessOutput:
        return MeasuredProcessOutput(*federated_map(apply_update, (state, weights, update)))

    return FinalizerProcess(initialize, finalize, settings={"server_optimizer": optimizer})
