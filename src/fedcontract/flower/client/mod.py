"""The mods of `clientapp.mod`, under the path that classic programs use."""

from fedcontract.flower.clientapp.mod import (
    LocalDpMod,
    adaptiveclipping_mod,
    arrays_size_mod,
    fixedclipping_mod,
    message_size_mod,
)
from fedcontract.flower.missing import explain_missing

__all__ = [
    "LocalDpMod",
    "adaptiveclipping_mod",
    "arrays_size_mod",
    "fixedclipping_mod",
    "message_size_mod",
]

__getattr__ = explain_missing(__name__)
