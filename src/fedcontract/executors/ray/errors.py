"""The error for a lost actor or stored value, and how many times the work is tried."""

from __future__ import annotations

ATTEMPTS = 4


class LostError(RuntimeError):
    """An actor or a stored value is gone. Doing the work again gives the same result."""
