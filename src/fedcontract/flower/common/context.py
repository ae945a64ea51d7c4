"""Where Flower had `Context` before it had the package `app`."""

from fedcontract.flower.app import Context

__all__ = ["Context"]
