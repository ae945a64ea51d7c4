"""Secure sums of the clients' numbers that need no bounds from the user."""

from __future__ import annotations

import collections
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedcontract import arrays
from fedcontract.aggregators.building import cast_to, checked_values, shape_of
from fedcontract.ir.arithmetic import by_name
from fedcontract.ir.sums import WideSum
from fedcontract.tracing.intrinsics import (
    federated_broadcast,
    federated_is_masked,
    federated_map,
    federated_secure_sum,
    federated_value,
)
from fedcontract.tracing.value import apply, to_value
from fedcontract.types.algebra import CLIENTS, SERVER
from fedcontract.types.parts import in_containers, tensor_types

# A float is added as signed digits. Twice the largest leaves an int64 room for 500,000 clients.
_LARGEST_DIGIT = 2**43
FINEST_STEP = 2.0**-48
_STEPS_TO_BOUND = 2**32


def secure_total(value: Any) -> tuple[Any, collections.OrderedDict[str, Any]]:
    """The result of `federated_sum`, computed by secure sums, and measurements of those sums.

    Integers are exact, and a float is within 2**-49 for each client. A total is NaN if one of its
    terms was not finite. A client with a finite float beyond ±2**83 fails.
    """
    member = checked_values(
        value.type_signature.member, "integer or floating-point", "a secure sum"
    )
    tensors = tensor_types(member)
    # An integer goes as its partial sum, whose pieces are small enough to be exact as floats.
    ways = [WideSum(tensor.dtype) for tensor in tensors]

    def packed_values(own: Any) -> tuple[Any, Any]:
        pairs = zip(ways, arrays.flatten(own), strict=True)
        pieces = [piece for wide, x in pairs for piece in wide.widened(by_name(apply), x)]
        # As one vector, any number of tensors takes the same few sums.
        x = _joined([arrays.reshape(arrays.cast(piece, np.float64), [-1]) for piece in pieces])
        is_finite = arrays.isfinite(x)
        return arrays.where(is_finite, x, 0), arrays.cast(~is_finite, np.int32)

    def decode(vector: Any, non_finite: Any) -> Any:
        vector, start, totals = arrays.where(non_finite > 0, np.nan, vector), 0, []
        for tensor, wide in zip(tensors, ways, strict=True):
            size, pieces = math.prod(shape_of(tensor)), []
            for dtype in wide.dtypes:
                # Traced, so that the positions of a large tensor are no constant in the contract.
                piece = arrays.take(vector, arrays.arange(to_value(np.int32(size))) + start)
                pieces.append(arrays.cast(arrays.reshape(piece, shape_of(tensor)), dtype))
                start += size
            totals.append(wide.narrowed(by_name(apply), pieces))
        return in_containers(member, totals)

    vector, non_finite = federated_map(packed_values, value)
    total = secure_total_of_digits(vector, 3, "A number in a secure sum")
    return federated_map(decode, (total, federated_secure_sum(non_finite, 1))), (
        collections.OrderedDict(
            secure_clipped_elements=federated_value(np.int64(0), SERVER),
            secure_masking_is_simulated=masking_is_simulated(),
        )
    )


def secure_total_of_digits(value: Any, digits: int, subject: str) -> Any:
    """The sum of floats, each rounded to a multiple of `FINEST_STEP` and sent as `digits` integers.

    Nothing is clipped. A client with a number beyond `largest_with(digits)` fails, with a message
    about the `subject`.
    """
    member, largest = value.type_signature.member, largest_with(digits)
    units = [largest_with(place) / _LARGEST_DIGIT for place in range(digits, 0, -1)]
    message = f"{subject} is not finite, or is beyond ±{largest:.2g} and would overflow the sum."

    def encode(x: Any) -> list[Any]:
        x = arrays.cast(x, np.float64)
        rest, levels = arrays.require(arrays.all(arrays.abs(x) <= largest), x, message), []
        for unit in units:
            digit = arrays.round(rest / unit)
            rest = rest - digit * unit
            levels.append(arrays.cast(digit, np.int64) + _LARGEST_DIGIT)
        return levels

    def decode(totals: Any, count: Any) -> Any:
        def number(levels: Any) -> Any:
            signed = [arrays.cast(x - count * _LARGEST_DIGIT, np.float64) for x in levels]
            return sum(map(operator.mul, signed, units))

        return cast_to(member, map(number, totals))

    levels = federated_map(lambda own: list(map(encode, arrays.flatten(own))), value)
    totals = federated_secure_sum(levels, np.int64(2 * _LARGEST_DIGIT))
    return federated_map(decode, (totals, cohort_size()))


def largest_with(digits: int) -> float:
    """The largest number that the given number of digits can hold."""
    return FINEST_STEP * _LARGEST_DIGIT * (2.0 * _LARGEST_DIGIT) ** (digits - 1)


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
        floats = [arrays.cast(x - count * _STEPS_TO_BOUND, np.float64) * step for x in totals]
        return cast_to(value.type_signature.member, floats)

    step = federated_map(step_for, bound)
    levels = federated_map(encode, (value, federated_broadcast(step)))
    totals = federated_secure_sum(levels, np.int64(2 * _STEPS_TO_BOUND))
    return federated_map(decode, (totals, cohort_size(), step))


def cohort_size() -> Any:
    """The number of clients in the secure sums, which the server needs to remove their offsets."""
    return federated_secure_sum(federated_value(np.int64(1), CLIENTS), 1)


def masking_is_simulated() -> Any:
    """A bool at the server: whether this call adds the terms of its secure sums in the clear."""
    return federated_map(lambda is_masked: ~is_masked, federated_is_masked())


def _joined(vectors: Sequence[Any]) -> Any:
    """Concatenate vectors by halves, so that no element is copied once for each vector."""
    if len(vectors) <= 1:
        return vectors[0] if vectors else np.zeros(0)
    half = len(vectors) // 2
    return arrays.concatenate(_joined(vectors[:half]), _joined(vectors[half:]))
