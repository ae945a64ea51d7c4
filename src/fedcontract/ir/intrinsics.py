"""The type rule of each intrinsic. The tracer and the loader of files both go through these."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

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
from fedcontract.types.dtypes import STRING
from fedcontract.types.mismatch import expect, mismatch
from fedcontract.types.parts import is_static, part_types

Rule = TypeVar("Rule", bound=Callable[..., Type])
RULES: dict[str, Callable[..., Type]] = {}
SEED = TensorType(np.int64)
SECURE_SUMS = ("federated_secure_sum", "federated_secure_sum_bitwidth")
KEY_OUT_OF_RANGE = "A key of federated_select is negative or above max_key."

_KINDS = {"numeric": "iufc", "real": "iuf", "floating-point": "fc", "float": "f", "integer": "iu"}


def intrinsic(rule: Rule) -> Rule:
    """Declare an intrinsic by its type rule."""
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
        if not isinstance(part, TensorType) or part.dtype.kind not in _KINDS[kind]:
            way_out = f"{name} takes {kind} tensors, or structs of them; cast or reduce it first."
            raise mismatch(f"with {kind} tensors only", member, f"in {name}", way_out)
        if not is_static(part):
            way_out = "Fix the shape, for example with tf.ensure_shape."
            raise mismatch("with known shapes", member, f"in {name}", way_out)
    return member


def _aggregate(value: Type, kind: str, name: str) -> Type:
    return FederatedType(_numbers(member_at(CLIENTS, value, name), kind, name), SERVER)


def _secure_sum(value: Type, bound: Type, name: str) -> Type:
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
def federated_value(value: Type, *, placement: Placement) -> Type:
    if contains(value, FederatedType, FunctionType):
        way_out = "To move a placed value, use federated_broadcast or an aggregate."
        raise mismatch("with no placement", value, "in federated_value", way_out)
    return FederatedType(value, placement, all_equal=True)


@intrinsic
def federated_eval(function: Type, *, placement: Placement) -> Type:
    return FederatedType(_result(function, None, "federated_eval"), placement)


@intrinsic
def federated_broadcast(value: Type) -> Type:
    return FederatedType(member_at(SERVER, value, "federated_broadcast"), CLIENTS, all_equal=True)


@intrinsic
def federated_map(function: Type, value: Type) -> Type:
    result = _result(function, mapped_member(value), "federated_map")
    assert isinstance(value, FederatedType)
    return FederatedType(result, value.placement)


@intrinsic
def federated_zip(values: Type) -> Type:
    def first_placement(inner: Type) -> Placement | None:
        if isinstance(inner, FederatedType):
            return inner.placement
        return next(filter(None, map(first_placement, inner.children())), None)

    def placed(inner: Type, placement: Placement) -> Type:
        if isinstance(inner, StructType):
            fields = [(name, placed(member, placement)) for name, member in inner.items()]
            return StructType(fields, inner.python_container)
        return member_at(placement, inner, where)

    placement, where = first_placement(values), f"federated_zip of {values}"
    if placement is None:
        way_out = "Place the values first, with federated_value."
        raise mismatch("<{T}@CLIENTS,...> or <T@SERVER,...>", values, "in federated_zip", way_out)
    return FederatedType(placed(values, placement), placement)


@intrinsic
def federated_sum(value: Type) -> Type:
    return _aggregate(value, "numeric", "federated_sum")


@intrinsic
def federated_min(value: Type) -> Type:
    return _aggregate(value, "real", "federated_min")


@intrinsic
def federated_max(value: Type) -> Type:
    return _aggregate(value, "real", "federated_max")


@intrinsic
def federated_mean(value: Type, weight: Type | None = None) -> Type:
    result = _aggregate(value, "floating-point", "federated_mean")
    if weight is not None:
        member = member_at(CLIENTS, weight, "the weight of federated_mean")
        if not (
            isinstance(member, TensorType) and member.shape == () and member.dtype.kind in "iuf"
        ):
            way_out = "A weight is one integer or float on each client."
            raise mismatch("{float32}@CLIENTS", weight, "as federated_mean's weight", way_out)
    return result


@intrinsic
def federated_secure_sum(value: Type, max_input: Type) -> Type:
    return _secure_sum(value, max_input, "federated_secure_sum")


@intrinsic
def federated_secure_sum_bitwidth(value: Type, bitwidth: Type) -> Type:
    return _secure_sum(value, bitwidth, "federated_secure_sum_bitwidth")


@intrinsic
def federated_aggregate(
    value: Type, zero: Type, accumulate: Type, merge: Type, report: Type
) -> Type:
    name = "federated_aggregate"
    partial = accumulator(zero, member_at(CLIENTS, value, name), accumulate, name)
    merged = accumulator(partial, partial, merge, name)
    _result(merge, StructType([merged, merged]), name)
    return FederatedType(_result(report, merged, name), SERVER)


@intrinsic
def federated_collect(value: Type) -> Type:
    return FederatedType(SequenceType(member_at(CLIENTS, value, "federated_collect")), SERVER)


@intrinsic
def federated_which(flag: Type) -> Type:
    expect(FederatedType(np.bool_, CLIENTS), flag, "in federated_which")
    return FederatedType(TensorType(STRING, [None]), SERVER)


@intrinsic
def federated_noise(like: Type) -> Type:
    name = "federated_noise"
    return FederatedType(_numbers(member_at(SERVER, like, name), "float", name), SERVER)


@intrinsic
def federated_is_masked() -> Type:
    return FederatedType(np.bool_, SERVER)


@intrinsic
def federated_select(keys: Type, max_key: Type, value: Type, select: Type) -> Type:
    name, key = "federated_select", TensorType(np.int32)
    expect(TensorType(np.int32, [None]), member_at(CLIENTS, keys, name), f"as the keys of {name}")
    expect(key, member_at(SERVER, max_key, name), f"as the max_key of {name}")
    chosen = _result(select, StructType([member_at(SERVER, value, name), key]), name)
    return FederatedType(SequenceType(chosen), CLIENTS)


@intrinsic
def federated_client_seeds(seed: Type) -> Type:
    expect(FederatedType(SEED, SERVER), seed, "in federated_client_seeds")
    return FederatedType(SEED, CLIENTS)


@intrinsic
def federated_secret_seeds(seed: Type) -> Type:
    expect(FederatedType(SEED, SERVER), seed, "in federated_secret_seeds")
    return FederatedType(SEED, CLIENTS)


@intrinsic
def sequence_map(function: Type, value: Type) -> Type:
    return SequenceType(_result(function, element_of(value, "sequence_map"), "sequence_map"))


@intrinsic
def sequence_reduce(value: Type, zero: Type, step: Type) -> Type:
    return accumulator(zero, element_of(value, "sequence_reduce"), step, "sequence_reduce")


@intrinsic
def sequence_sum(value: Type) -> Type:
    return _numbers(element_of(value, "sequence_sum"), "numeric", "sequence_sum")


@intrinsic
def sequence_length(value: Type) -> Type:
    element_of(value, "sequence_length")
    return TensorType(np.int32)


@intrinsic
def sequence_stack(value: Type) -> Type:
    def stacked(element: Type) -> Type:
        if isinstance(element, StructType):
            fields = [(name, stacked(member)) for name, member in element.items()]
            return StructType(fields, element.python_container)
        if not isinstance(element, TensorType) or not is_static(element):
            way_out = "Fix the shape, for example with tf.ensure_shape."
            raise mismatch("with known shapes", value, "in sequence_stack", way_out)
        return TensorType(element.dtype, [None, *(element.shape or ())])

    return stacked(element_of(value, "sequence_stack"))
