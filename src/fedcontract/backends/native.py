"""Contexts that run on the local executor, which is the default."""

from __future__ import annotations

from fedcontract.compat.missing import explain_missing
from fedcontract.executors.context import ExecutionContext
from fedcontract.executors.local import LocalExecutor
from fedcontract.tracing.context import set_default_context

__all__ = [
    "create_local_execution_context",
    "create_sync_local_cpp_execution_context",
    "set_local_execution_context",
    "set_sync_local_cpp_execution_context",
]


def create_local_execution_context(
    default_num_clients: int = 0,
    max_concurrent_computation_calls: int = -1,
    *,
    seed: int | None = None,
) -> ExecutionContext:
    """A context on the local executor. The second argument limits its workers: one a core if -1."""
    workers = max_concurrent_computation_calls if max_concurrent_computation_calls > 0 else None
    return ExecutionContext(
        LocalExecutor(workers=workers), default_num_clients=default_num_clients, seed=seed
    )


def set_local_execution_context(
    default_num_clients: int = 0,
    max_concurrent_computation_calls: int = -1,
    *,
    seed: int | None = None,
) -> None:
    """Make `create_local_execution_context(...)` the default."""
    context = create_local_execution_context(
        default_num_clients, max_concurrent_computation_calls, seed=seed
    )
    set_default_context(context)


create_sync_local_cpp_execution_context = create_local_execution_context
set_sync_local_cpp_execution_context = set_local_execution_context

__getattr__ = explain_missing(__name__)
