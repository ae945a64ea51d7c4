"""Secure sums of numbers for which nobody has to choose bounds, as placed values."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedcontract import arrays
from fedcontract.aggregators.building import checked_values
from fedcontract.tracing.intrinsics import (
    federated_broadcast,
    federated_is_masked,
    federated_map,
    federated_secure_sum,
    federated_value,
)
from fedcontract.tracing.value import to_value
from fedcontract.types.algebra import CLIENTS, TensorType
from fedcontract.types.parts import in_containers, tensor_types

# Twice this leaves an int64 room for 500,000 clients.
_WHOLE_BOUND = 2**43
_FRACTION_STEPS = 2**40
_STEPS_TO_BOUND = 2**32


def secure_total(value: Any) -> tuple[Any, collections.OrderedDict[str, Any]]:
    """What `federated_sum` gives, from secure sums, and measurements of them.

    A loss or a variance may have any scale, so whole parts and fractions are added apart. Each
    element is clipped to ±2**43. Integers are then exact, and a float is within 2**-41 for each
    client. A total is NaN if one of its terms was not finite.
    """
    member = checked_values(
        value.type_signature.member, "integer or floating-point", "a secure sum"
    )
    tensors = tensor_types(member)
    sizes = [math.prod(_shape(tensor)) for tensor in tensors]

    def encode(own: Any) -> tuple[Any, ...]:
        # As one vector, any number of tensors takes the same few sums.
        pairs = zip(arrays.flatten(own), sizes, strict=True)
        x = _joined([arrays.reshape(arrays.cast(x, np.float64), [size]) for x, size in pairs])
        is_finite = arrays.isfinite(x)
        x = arrays.where(is_finite, x, 0)
        held = arrays.clip(x, -_WHOLE_BOUND, _WHOLE_BOUND)
        whole = nearest(held)
        fraction = nearest((held - arrays.cast(whole, np.float64)) * _FRACTION_STEPS)
        return (
            whole + _WHOLE_BOUND,
            fraction + _FRACTION_STEPS // 2,
            arrays.cast(~is_finite, np.int32),
            arrays.sum(arrays.cast(arrays.abs(x) > _WHOLE_BOUND, np.int64)),
        )

    def decode(wholes: Any, fractions: Any, non_finite: Any, count: Any) -> Any:
        wholes = wholes - count * _WHOLE_BOUND
        fractions = arrays.cast(fractions - count * (_FRACTION_STEPS // 2), np.float64)
        floats = arrays.cast(wholes, np.float64) + fractions / _FRACTION_STEPS
        floats = arrays.where(non_finite > 0, np.nan, floats)
        totals = []
        for tensor, size, stop in zip(tensors, sizes, itertools.accumulate(sizes), strict=True):
            source = floats if tensor.dtype.kind == "f" else wholes
            # Traced, so that the positions of a large tensor are no constant in the contract.
            positions = arrays.arange(to_value(np.int32(size))) + (stop - size)
            part = arrays.reshape(arrays.take(source, positions), _shape(tensor))
            totals.append(in_dtype(part, tensor.dtype))
        return in_containers(member, totals)

    bounds = tuple(map(np.int64, (2 * _WHOLE_BOUND, _FRACTION_STEPS, 1, sum(sizes))))
    *totals, clipped = federated_secure_sum(federated_map(encode, value), bounds)
    return federated_map(decode, (*totals, cohort_size())), collections.OrderedDict(
        secure_clipped_elements=clipped, secure_masking_is_simulated=masking_is_simulated()
    )


def secure_total_within(value: Any, bound: Any) -> Any:
    """The sum of floats that are known to be no larger than a bound at the server.

    Each is rounded towards zero, by less than `bound * 2**-32`. So no client's norm grows, and
    noise that hides a client in the exact sum hides it in this one.
    """

    def step_for(bound: Any) -> Any:
        return arrays.cast(bound, np.float64) / _STEPS_TO_BOUND

    def encode(own: Any, step: Any) -> list[Any]:
        levels = [
            arrays.cast(arrays.cast(x, np.float64) / step, np.int64) for x in arrays.flatten(own)
        ]
        return [arrays.clip(x + _STEPS_TO_BOUND, 0, 2 * _STEPS_TO_BOUND) for x in levels]

    def decode(totals: Any, count: Any, step: Any) -> Any:
        member = value.type_signature.member
        floats = [arrays.cast(x - count * _STEPS_TO_BOUND, np.float64) * step for x in totals]
        dtypes = [tensor.dtype for tensor in tensor_types(member)]
        return in_containers(member, map(arrays.cast, floats, dtypes))

    step = federated_map(step_for, bound)
    levels = federated_map(encode, (value, federated_broadcast(step)))
    totals = federated_secure_sum(levels, np.int64(2 * _STEPS_TO_BOUND))
    return federated_map(decode, (totals, cohort_size(), step))


def cohort_size() -> Any:
    """The number of clients in the secure sums, by which the server takes their offsets off."""
    return federated_secure_sum(federated_value(np.int64(1), CLIENTS), 1)


def masking_is_simulated() -> Any:
    """A bool at the server: whether this call adds the terms of its secure sums in the clear."""
    return federated_map(lambda is_masked: ~is_masked, federated_is_masked())


def nearest(x: Any) -> Any:
    """The int64 nearest to a float."""
    return arrays.cast(arrays.round(x), np.int64)


def in_dtype(total: Any, dtype: np.dtype[Any]) -> Any:
    """A wide total in its declared dtype. An integer that does not fit fails the step."""
    if dtype.kind != "f" and dtype != np.int64:
        limits = np.iinfo(dtype)
        fits = arrays.all((total >= limits.min) & (total <= min(limits.max, 2**63 - 1)))
        total = arrays.require(fits, total, f"The total of a secure sum does not fit in {dtype}.")
    return arrays.cast(total, dtype)


def _shape(tensor: TensorType) -> list[int]:
    return [size or 0 for size in tensor.shape or ()]


def _joined(vectors: Sequence[Any]) -> Any:
    """By halves, so that no element is copied once for each vector."""
    if len(vectors) <= 1:
        return vectors[0] if vectors else np.zeros(0)
    half = len(vectors) // 2
    return arrays.concatenate(_joined(vectors[:half]), _joined(vectors[half:]))
