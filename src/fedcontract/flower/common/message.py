"""Where Flower had its messages before it had the package `app`."""

from fedcontract.flower.app import DEFAULT_TTL, Error, Message, Metadata

__all__ = ["DEFAULT_TTL", "Error", "Message", "Metadata"]
