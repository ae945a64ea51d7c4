"""Moved."""

from fedcontract.fingerprints.functions import function_settings, plain

__all__ = ["function_settings", "plain"]
