"""What an aggregator protects, which the rest of a round must not give away or get round."""

from __future__ import annotations

import enum
from typing import Any

import attrs
import numpy as np

from fedcontract.aggregators import UnweightedAggregationFactory, WeightedAggregationFactory
from fedcontract.aggregators.building import is_secure
from fedcontract.aggregators.mechanism import GaussianMechanism, has_noise, mechanism_in
from fedcontract.ir.nodes import intrinsics_in
from fedcontract.learning.blocks.algorithm import ClientWeighting
from fedcontract.templates.processes import AggregationProcess, IterativeProcess
from fedcontract.tracing.computation import Computation
from fedcontract.types.algebra import StructType, TensorType, Type
from fedcontract.types.source import type_error

_PLAIN_AGGREGATES = frozenset(
    f"federated_{name}" for name in ("sum", "mean", "min", "max", "aggregate", "collect", "which")
)


class Defence(enum.Enum):
    """How an aggregate withstands bad clients."""

    NONE = enum.auto()
    BOUNDS = enum.auto()  # By zeroing or clipping.
    COHORT = enum.auto()  # By comparing all the values, as a median does.

    @classmethod
    def of(cls, process: IterativeProcess) -> Defence:
        """The defence that shows in a process's IR, or in the names of its measurements."""
        if "federated_collect" in intrinsics_in(process.next.body):
            return cls.COHORT
        return cls.BOUNDS if _measures_a_bound(process.next.type_signature.result) else cls.NONE


@attrs.frozen(kw_only=True)
class Guards:
    """Whether the updates get noise, go through secure sums, or are defended from bad clients.

    `clip` is a private aggregator's fixed clipping norm, or 0.
    """

    is_private: bool = False
    clip: float = 0.0
    is_secure: bool = False
    defence: Defence = Defence.NONE

    @classmethod
    def of(cls, aggregation: AggregationProcess, privacy: GaussianMechanism | None) -> Guards:
        """The guards of an aggregator. They are read from its IR, so no wrapper hides them."""
        is_private = privacy is not None or has_noise(aggregation.next)
        known = getattr(aggregation.factory, "privacy", privacy) or mechanism_in(aggregation.next)
        clip = known.clip if known else 0.0
        guards = cls(is_private=is_private, clip=clip, is_secure=is_secure(aggregation))
        defence = Defence.of(aggregation)
        # Noise and masks are there to hide what the search for outliers would have to show.
        is_hidden = defence is Defence.BOUNDS and (guards.is_private or guards.is_secure)
        return guards if is_hidden else attrs.evolve(guards, defence=defence)


def aggregation_of(factory: Any, member: Type, weighting: ClientWeighting) -> AggregationProcess:
    """The process of a weighted factory, or of an unweighted one if all clients count the same."""
    if isinstance(factory, WeightedAggregationFactory):
        return factory.create(member, TensorType(np.float32))
    if not isinstance(factory, UnweightedAggregationFactory):
        raise type_error(f"Expected an aggregation factory but got {type(factory).__name__}.")
    if weighting is not ClientWeighting.UNIFORM:
        raise type_error(
            "The aggregator is unweighted, so it cannot weigh clients by their examples.",
            "Use the unweighted builder, or pass client_weighting=ClientWeighting.UNIFORM.",
        )
    return factory.create(member)


def plain_aggregates_in(computation: Computation) -> str:
    """The names of a computation's aggregates that are not secure, as text for a message."""
    return ", ".join(sorted(intrinsics_in(computation.body) & _PLAIN_AGGREGATES))


def _measures_a_bound(result: Type) -> bool:
    names = result.field_names if isinstance(result, StructType) else ()
    is_here = "zeroing_norm" in names or "clipping_norm" in names
    return is_here or any(map(_measures_a_bound, result.children()))
