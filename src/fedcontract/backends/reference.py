"""Contexts that run on the reference executor."""

from __future__ import annotations

from fedcontract.executors.context import ExecutionContext
from fedcontract.executors.reference import ReferenceExecutor
from fedcontract.tracing.context import set_default_context

__all__ = ["create_reference_context", "set_reference_context"]


def create_reference_context(
    default_num_clients: int = 0, *, seed: int | None = None
) -> ExecutionContext:
    """A context on the reference executor."""
    return ExecutionContext(ReferenceExecutor(), default_num_clients=default_num_clients, seed=seed)


def set_reference_context(default_num_clients: int = 0, *, seed: int | None = None) -> None:
    """Make `create_reference_context(...)` the default."""
    set_default_context(create_reference_context(default_num_clients, seed=seed))
