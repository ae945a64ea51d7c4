"""Moved."""

from fedcontract.data.matching import matched

__all__ = ["matched"]
