"""Stands where Flower has a package of its message API, to say that it is not offered."""

from fedcontract.flower.missing import MESSAGE_API

raise ImportError(f"{__name__} {MESSAGE_API}.")
