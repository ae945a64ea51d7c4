"""A sum of values that travel as small integers (Suresh et al., 2017)."""

from __future__ import annotations

import collections
import math
from typing import Any, NamedTuple

import numpy as np

from fedcontract import arrays
from fedcontract.aggregators import norms
from fedcontract.aggregators.building import (
    aggregation_process,
    check_whole,
    checked_values,
    nothing,
    shape_of,
)
from fedcontract.aggregators.factory import UnweightedAggregationFactory
from fedcontract.ir import seeds
from fedcontract.templates import AggregationProcess, MeasuredProcessOutput
from fedcontract.tracing.intrinsics import (
    federated_aggregate,
    federated_client_seeds,
    federated_map,
    federated_sum,
    federated_value,
)
from fedcontract.types.algebra import SERVER, TensorType, Type
from fedcontract.types.dtypes import is_float
from fedcontract.types.parts import in_containers, tensor_types

# Training derives its seeds from a seed and a round too. Rounding must not repeat its numbers.
_STREAM = seeds.from_text("quantization")


class _Encoded(NamedTuple):
    """A tensor that is about `low + levels * step`."""

    levels: Any
    low: Any
    step: Any


class EncodedSumFactory(UnweightedAggregationFactory):
    """An unbiased sum in which each float tensor of more than `threshold` elements is quantised.

    A client spreads `2**quantization_bits` levels evenly over each tensor's own range, and rounds
    each element up or down at random. It gives uint8 levels, or uint16 above 8 bits, and two
    floats. Integer tensors and small ones are added exactly.
    """

    def __init__(self, *, quantization_bits: int = 8, threshold: int = 0, seed: int = 0) -> None:
        check_whole(quantization_bits, "quantization_bits", 1, 16)
        check_whole(threshold, "threshold", 0)
        check_whole(seed, "seed", -(2**63), 2**63 - 1)
        self._top_level = 2 ** int(quantization_bits) - 1
        self._threshold, self._seed = threshold, seeds.mix(seed, _STREAM)

    @classmethod
    def quantize_above_threshold(
        cls, quantization_bits: int = 8, threshold: int = 20000
    ) -> EncodedSumFactory:
        """The factory that quantises only large tensors, which hold most of a model."""
        return cls(quantization_bits=quantization_bits, threshold=threshold)

    def create(self, value_type: Type) -> AggregationProcess:
        value_type = checked_values(value_type, "numeric", "EncodedSumFactory")

        def initialize() -> Any:
            state = collections.OrderedDict(round_number=np.int32(0), seed=self._seed)
            return federated_value(state, SERVER)

        def finish(state: Any, totals: Any) -> tuple[Any, Any]:
            renewed = collections.OrderedDict(round_number=state.round_number + 1, seed=state.seed)
            return renewed, in_containers(value_type, totals)

        def aggregate(state: Any, value: Any) -> MeasuredProcessOutput:
            seed = federated_map(arrays.mix_seed, (state.seed, state.round_number))
            client_seeds = federated_client_seeds(seed)
            tensors = zip(arrays.flatten(value), tensor_types(value_type), strict=True)
            totals = [self._sum(*pair, client_seeds, index) for index, pair in enumerate(tensors)]
            state, result = federated_map(finish, (state, totals))
            return MeasuredProcessOutput(state, result, nothing())

        return aggregation_process(initialize, aggregate, value_type)

    def _sum(self, value: Any, tensor: TensorType, client_seeds: Any, salt: int) -> Any:
        shape = shape_of(tensor)
        if not is_float(tensor.dtype) or math.prod(shape) <= self._threshold:
            return federated_sum(value)
        dtype = np.promote_types(tensor.dtype, np.float32)

        def encode(x: Any, seed: Any) -> _Encoded:
            chance = arrays.random_uniform(arrays.mix_seed(seed, salt), shape)
            return _encoded(norms.widened(x), arrays.cast(chance, dtype), self._top_level)

        # The audit knows this formula for a plain sum. Any other needs a site's permission.
        return federated_aggregate(
            federated_map(encode, (value, client_seeds)),
            np.zeros(shape, dtype),
            lambda total, sent: total + (sent.low + sent.levels * sent.step),
            lambda left, right: left + right,
            lambda total: arrays.cast(total, tensor.dtype),
        )


def _encoded(x: Any, chance: Any, top_level: int) -> _Encoded:
    low = arrays.min(x)
    step = (arrays.max(x) - low) / top_level
    position = (x - low) / arrays.where(step > 0, step, 1.0)
    below = arrays.floor(position)
    levels = arrays.minimum(arrays.where(chance < position - below, below + 1, below), top_level)
    return _Encoded(arrays.cast(levels, np.min_scalar_type(top_level)), low, step)
