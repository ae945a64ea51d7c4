"""Working with nested structs, and with their types."""

from __future__ import annotations

from typing import Any

from fedcontract.compat.missing import explain_missing
from fedcontract.types import containers
from fedcontract.types.algebra import StructType
from fedcontract.types.containers import Struct, map_structure, pack_sequence_as

__all__ = ["Struct", "flatten", "map_structure", "pack_sequence_as", "to_elements"]


def to_elements(struct: object) -> list[containers.Field]:
    """The `(name, member)` pairs of a container or a struct type. An unnamed one's name is None."""
    if isinstance(struct, StructType):
        return list(struct.items())
    return containers.to_elements(struct)


def flatten(struct: object) -> list[Any]:
    """The leaves of nested containers or of a struct type, in order.

    >>> flatten(fc.to_type({"x": np.float32, "y": [np.int32]}))
    [TensorType('float32'), TensorType('int32')]
    """
    if isinstance(struct, StructType):
        return [leaf for member in struct for leaf in flatten(member)]
    return containers.flatten(struct)


__getattr__ = explain_missing(__name__)
