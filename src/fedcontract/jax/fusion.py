"""A client stage of JAX leaves runs client by client."""

from __future__ import annotations


def run_fused(*_: object) -> None:
    """Decline, as any kind of leaf may."""
