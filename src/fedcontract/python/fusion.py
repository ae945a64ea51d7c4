"""Python leaves have no graph to join, so their clients always run one by one."""

from __future__ import annotations


def run_fused(*_: object) -> None:
    """Decline, as any kind of leaf may."""
