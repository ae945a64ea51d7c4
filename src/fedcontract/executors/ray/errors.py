"""What it means to lose part of a cluster, and how often that is put up with."""

from __future__ import annotations

ATTEMPTS = 4


class LostError(RuntimeError):
    """An actor or a stored value is gone. Doing the work again gives the same result."""
