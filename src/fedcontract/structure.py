"""Working with nested structs."""

from fedcontract.types.containers import (
    Struct,
    flatten,
    map_structure,
    pack_sequence_as,
    to_elements,
)

__all__ = ["Struct", "flatten", "map_structure", "pack_sequence_as", "to_elements"]
