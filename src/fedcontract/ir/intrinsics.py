"""The type rule of each intrinsic. The tracer and the loader of files both go through these."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from fedcontract.ir.mechanism import Mechanism
from fedcontract.types.algebra import (
    CLIENTS,
    SERVER,
    FederatedType,
    FunctionType,
    Placement,
    SequenceType,
    StructType,
    TensorType,
    Type,
    contains,
)
from fedcontract.types.dtypes import STRING, kind_of
from fedcontract.types.mismatch import expect, mismatch
from fedcontract.types.parts import is_static, part_types, tensor_types

Rule = TypeVar("Rule", bound=Callable[..., Type])
RULES: dict[str, Callable[..., Type]] = {}
SEED = TensorType(np.int64)
SECURE_SUMS = ("federated_secure_sum", "federated_secure_sum_bitwidth")
KEY_OUT_OF_RANGE = "A key of federated_select is negative or above max_key."
MAX_RANGE = 1_000_000

_KINDS = {
    "numeric": "iufc",
    "real": "iuf",
    "real or bool": "biuf",
    "floating-point": "fc",
    "float": "f",
    "integer": "iu",
}


def intrinsic(rule: Rule) -> Rule:
    """Declare an intrinsic by its type rule, which takes the name first, for its messages."""
    RULES[rule.__name__] = rule
    return rule


def member_at(placement: Placement, value: Type, name: str) -> Type:
    """The member of a value that must be at the given placement."""
    if isinstance(value, FederatedType) and value.placement is placement:
        return value.member
    member = value.member if isinstance(value, FederatedType) else value
    if contains(member, FederatedType, FunctionType):
        raise mismatch(f"T@{placement}", value, f"in {name}")
    raise mismatch(FederatedType(member, placement), value, f"in {name}")


def mapped_member(value: Type) -> Type:
    """The member of a value that `federated_map` is applied to."""
    if isinstance(value, FederatedType):
        return value.member
    way_out = "Call the function directly, or declare the value as FederatedType(..., CLIENTS)."
    if isinstance(value, SequenceType):
        way_out = (
            "To map over the elements of a sequence, use sequence_map. For one value on each "
            "client, declare FederatedType(..., CLIENTS)."
        )
    raise mismatch("{T}@CLIENTS or T@SERVER", value, "in federated_map", way_out)


def element_of(value: Type, name: str) -> Type:
    """The element of a value that must be a sequence."""
    if isinstance(value, SequenceType):
        return value.element
    way_out = "Declare a SequenceType. To work on each client's value, use federated_map."
    raise mismatch("T*", value, f"in {name}", way_out)


def _result(function: Type, argument: Type | None, name: str) -> Type:
    if not isinstance(function, FunctionType) or (function.parameter is None) != (argument is None):
        wanted = f"({'' if argument is None else argument} -> T)"
        raise mismatch(wanted, function, f"as the function of {name}")
    if function.parameter is not None and argument is not None:
        expect(function.parameter, argument, f"in {name}")
    if contains(function.result, FederatedType, FunctionType):
        way_out = "The function runs in one place, so it cannot use federated operators."
        raise mismatch("with no placement", function.result, f"from {name}'s function", way_out)
    return function.result


def accumulator(zero: Type, item: Type, step: Type, name: str) -> Type:
    """The type of a fold's running value: one that fits both `zero` and the result of `step`."""
    result = _result(step, StructType([zero, item]), name)
    assert isinstance(step, FunctionType) and isinstance(step.parameter, StructType)
    expect(step.parameter[0], result, f"as the result of {name}'s function")
    return result if result.is_assignable_from(zero) else step.parameter[0]


def mean_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype in which a mean is added up. In float16, a few clients would overflow it."""
    return np.promote_types(dtype, np.float32)


def _numbers(member: Type, kind: str, name: str) -> Type:
    for part in part_types(member):
        if not isinstance(part, TensorType) or kind_of(part.dtype) not in _KINDS[kind]:
            way_out = f"{name} takes {kind} tensors, or structs of them; cast or reduce it first."
            raise mismatch(f"with {kind} tensors only", member, f"in {name}", way_out)
        if not is_static(part):
            way_out = "Fix the shape, for example with tf.ensure_shape."
            raise mismatch("with known shapes", member, f"in {name}", way_out)
    return member


def _aggregate(value: Type, kind: str, name: str) -> Type:
    return FederatedType(_numbers(member_at(CLIENTS, value, name), kind, name), SERVER)


def _map_fields(function: Callable[[Type], Type], whole: Type) -> Type:
    """Nested structs like `whole`, with the function applied to each member that is no struct."""
    if not isinstance(whole, StructType):
        return function(whole)
    fields = [(field, _map_fields(function, member)) for field, member in whole.items()]
    return StructType(fields, whole.python_container)


@intrinsic
def federated_value(name: str, value: Type, *, placement: Placement) -> Type:
    if contains(value, FederatedType, FunctionType):
        way_out = "To move a placed value, use federated_broadcast or an aggregate."
        raise mismatch("with no placement", value, f"in {name}", way_out)
    return FederatedType(value, placement, all_equal=True)


@intrinsic
def federated_eval(name: str, function: Type, *, placement: Placement) -> Type:
    return FederatedType(_result(function, None, name), placement)


@intrinsic
def federated_broadcast(name: str, value: Type) -> Type:
    return FederatedType(member_at(SERVER, value, name), CLIENTS, all_equal=True)


@intrinsic
def federated_map(name: str, function: Type, value: Type) -> Type:
    result = _result(function, mapped_member(value), name)
    assert isinstance(value, FederatedType)
    return FederatedType(result, value.placement)


@intrinsic
def federated_zip(name: str, values: Type) -> Type:
    def first_placement(inner: Type) -> Placement | None:
        if isinstance(inner, FederatedType):
            return inner.placement
        return next(filter(None, map(first_placement, inner.children())), None)

    placement, where = first_placement(values), f"{name} of {values}"
    if placement is None:
        way_out = "Place the values first, with federated_value."
        raise mismatch("<{T}@CLIENTS,...> or <T@SERVER,...>", values, f"in {name}", way_out)
    members = _map_fields(lambda value: member_at(placement, value, where), values)
    return FederatedType(members, placement)


@intrinsic
def federated_sum(name: str, value: Type) -> Type:
    return _aggregate(value, "numeric", name)


@intrinsic
def federated_min(name: str, value: Type) -> Type:
    return _aggregate(value, "real", name)


@intrinsic
def federated_mean(name: str, value: Type, weight: Type | None = None) -> Type:
    result = _aggregate(value, "floating-point", name)
    if weight is not None:
        member = member_at(CLIENTS, weight, f"the weight of {name}")
        if not (
            isinstance(member, TensorType) and member.shape == () and kind_of(member.dtype) in "iuf"
        ):
            way_out = "A weight is one integer or float on each client."
            raise mismatch("{float32}@CLIENTS", weight, f"as {name}'s weight", way_out)
    return result


@intrinsic
def federated_secure_sum(name: str, value: Type, bound: Type) -> Type:
    result = _aggregate(value, "integer", name)
    bounds = part_types(_numbers(bound, "integer", name))
    if (
        contains(bound, FederatedType)
        or any(isinstance(part, TensorType) and part.shape for part in bounds)
        or (isinstance(bound, StructType) and len(bounds) != len(part_types(value)))
    ):
        way_out = "Give one unplaced integer, or one for each tensor of the value."
        raise mismatch("int32", bound, f"as the bound of {name}", way_out)
    return result


@intrinsic
def federated_aggregate(
    name: str, value: Type, zero: Type, accumulate: Type, merge: Type, report: Type
) -> Type:
    partial = accumulator(zero, member_at(CLIENTS, value, name), accumulate, name)
    merged = accumulator(partial, partial, merge, name)
    _result(merge, StructType([merged, merged]), name)
    return FederatedType(_result(report, merged, name), SERVER)


@intrinsic
def federated_collect(name: str, value: Type) -> Type:
    return FederatedType(SequenceType(member_at(CLIENTS, value, name)), SERVER)


@intrinsic
def federated_which(name: str, flag: Type) -> Type:
    expect(FederatedType(np.bool_, CLIENTS), flag, f"in {name}")
    return FederatedType(TensorType(STRING, [None]), SERVER)


@intrinsic
def federated_noise(name: str, like: Type) -> Type:
    return FederatedType(_numbers(member_at(SERVER, like, name), "float", name), SERVER)


@intrinsic
def federated_is_masked(name: str) -> Type:
    return FederatedType(np.bool_, SERVER)


@intrinsic
def federated_select(name: str, keys: Type, max_key: Type, value: Type, select: Type) -> Type:
    key = TensorType(np.int32)
    expect(TensorType(np.int32, [None]), member_at(CLIENTS, keys, name), f"as the keys of {name}")
    expect(key, member_at(SERVER, max_key, name), f"as the max_key of {name}")
    chosen = _result(select, StructType([member_at(SERVER, value, name), key]), name)
    return FederatedType(SequenceType(chosen), CLIENTS)


@intrinsic
def federated_client_seeds(name: str, seed: Type) -> Type:
    expect(FederatedType(SEED, SERVER), seed, f"in {name}")
    return FederatedType(SEED, CLIENTS)


@intrinsic
def sequence_map(name: str, function: Type, value: Type) -> Type:
    return SequenceType(_result(function, element_of(value, name), name))


@intrinsic
def sequence_reduce(name: str, value: Type, zero: Type, step: Type) -> Type:
    return accumulator(zero, element_of(value, name), step, name)


@intrinsic
def sequence_sum(name: str, value: Type) -> Type:
    return _numbers(element_of(value, name), "numeric", name)


@intrinsic
def sequence_record_sum(
    name: str, value: Type, function: Type, *, numbers: Sequence[float]
) -> Type:
    def total(share: Type) -> Type:
        assert isinstance(share, TensorType)
        is_narrow_float = kind_of(share.dtype) == "f" and share.dtype.itemsize <= 4
        return TensorType(np.float32 if is_narrow_float else np.float64, share.shape)

    shares = _numbers(_result(function, element_of(value, name), name), "real or bool", name)
    if not (tensors := tensor_types(shares)):
        raise mismatch("with a tensor", shares, f"from {name}'s function")
    if (mechanism := Mechanism.of(numbers)).is_noisy:
        mechanism.grid(sum(math.prod(size or 0 for size in x.shape or ()) for x in tensors))
    return _map_fields(total, shares)


@intrinsic
def sequence_range(name: str, *, numbers: Sequence[float]) -> Type:
    if len(numbers) != 1 or not 0 <= numbers[0] <= MAX_RANGE or numbers[0] % 1:
        raise ValueError(f"{name} takes one whole number from 0 to {MAX_RANGE:,}.")
    return SequenceType(np.int32)


@intrinsic
def local_seed(name: str) -> Type:
    return SEED


@intrinsic
def sequence_length(name: str, value: Type) -> Type:
    element_of(value, name)
    return TensorType(np.int32)


@intrinsic
def sequence_stack(name: str, value: Type) -> Type:
    def stacked(element: Type) -> Type:
        if not isinstance(element, TensorType) or not is_static(element):
            way_out = "Fix the shape, for example with tf.ensure_shape."
            raise mismatch("with known shapes", value, f"in {name}", way_out)
        return TensorType(element.dtype, [None, *(element.shape or ())])

    return _map_fields(stacked, element_of(value, name))


# Each of these has the type of another intrinsic.
RULES["federated_max"] = federated_min
RULES["federated_secure_sum_bitwidth"] = federated_secure_sum
RULES["federated_secret_seeds"] = federated_client_seeds
