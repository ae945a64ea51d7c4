"""Mods that come with the library. A mod maps (message, context, call_next) to a reply."""

from fedcontract.flower.clientapp.mod.centraldp_mods import adaptiveclipping_mod, fixedclipping_mod
from fedcontract.flower.clientapp.mod.localdp_mod import LocalDpMod
from fedcontract.flower.clientapp.mod.sizes import arrays_size_mod, message_size_mod
from fedcontract.flower.missing import explain_missing

__all__ = [
    "LocalDpMod",
    "adaptiveclipping_mod",
    "arrays_size_mod",
    "fixedclipping_mod",
    "message_size_mod",
]

__getattr__ = explain_missing(__name__)
