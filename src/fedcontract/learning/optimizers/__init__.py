"""Optimizers for clients and for the server."""

from fedcontract.learning.optimizers.base import Optimizer
from fedcontract.learning.optimizers.sgdm import build_sgdm

__all__ = ["Optimizer", "build_sgdm"]
