"""Simulating a federation on one machine."""

from fedcontract.compat.missing import explain_missing
from fedcontract.simulation.batching import batches

__all__ = ["batches"]

__getattr__ = explain_missing(__name__)
