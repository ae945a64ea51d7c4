"""Saying how two types differ, and what to do about it."""

from __future__ import annotations

from collections.abc import Iterator

from fedcontract.types.algebra import (
    CLIENTS,
    FederatedType,
    SequenceType,
    StructType,
    TensorType,
    Type,
)
from fedcontract.types.source import type_error


def expect(expected: Type, got: Type, where: str = "") -> None:
    """Raise a `TypeError` unless a value of type `got` can be used as `expected`."""
    if not expected.is_assignable_from(got):
        raise mismatch(expected, got, where)


def mismatch(
    expected: Type | str, got: Type | str, where: str = "", way_out: str = ""
) -> TypeError:
    """The error for a value of the wrong type, with the path to the field that differs."""
    problem = f"Expected type {expected} but got {got}" + (f" {where}." if where else ".")
    if isinstance(expected, Type) and isinstance(got, Type):
        path, wanted, found = _first_difference(expected, got)
        if path:
            problem += f"\n  At {path.lstrip('.')}: expected {wanted} but got {found}."
        way_out = way_out or _way_out(wanted, found)
    return type_error(problem, way_out)


def field_path(name: str | None, index: int) -> str:
    """One step of the path to a field."""
    return f"[{index}]" if name is None else f".{name}"


def fields_by_path(whole: Type, path: str) -> Iterator[tuple[str, Type]]:
    """Each member of nested structs that is no struct itself, in order, with its path."""
    if isinstance(whole, StructType):
        for index, (name, member) in enumerate(whole.items()):
            yield from fields_by_path(member, path + field_path(name, index))
    else:
        yield path, whole


def _first_difference(expected: Type, got: Type, path: str = "") -> tuple[str, Type, Type]:
    if isinstance(expected, StructType) and isinstance(got, StructType):
        pairs = zip(expected.items(), got.items(), strict=False)
        for index, ((name, wanted), (given, found)) in enumerate(pairs):
            if given not in (None, name) or len(expected) != len(got):
                break
            if not wanted.is_assignable_from(found):
                return _first_difference(wanted, found, path + field_path(name, index))
    elif isinstance(expected, SequenceType) and isinstance(got, SequenceType):
        return _first_difference(expected.element, got.element, path)
    elif isinstance(expected, FederatedType) and isinstance(got, FederatedType):
        if expected.placement is got.placement and not expected.member.is_assignable_from(
            got.member
        ):
            return _first_difference(expected.member, got.member, path)
    return path, expected, got


def _way_out(expected: Type, got: Type) -> str:
    match expected, got:
        case FederatedType(), FederatedType() if expected.placement is got.placement:
            return "Only federated_broadcast and federated_value give all-equal values."
        case FederatedType(), FederatedType() if expected.placement is CLIENTS:
            return "To send a server value to the clients, use federated_broadcast."
        case FederatedType(), FederatedType():
            return "To bring clients' values to the server, use federated_sum or another aggregate."
        case FederatedType(), _:
            return (
                f"Declare the parameter as FederatedType(..., {expected.placement}), "
                f"or place the value with federated_value(value, {expected.placement})."
            )
        case _, FederatedType():
            return "To apply a local computation to a placed value, use federated_map."
        case _, SequenceType():
            return "To work on the elements of a sequence, use sequence_map or sequence_reduce."
        case TensorType(), TensorType() if expected.dtype != got.dtype:
            return "Cast the value, or declare the type that it has."
        case TensorType(), TensorType():
            return "Reshape the value, or declare the dimensions that vary as None."
        case StructType(), StructType():
            return "Give the struct the expected fields, with the same names."
    return "Pass a value of the expected type, or change the declared type."
