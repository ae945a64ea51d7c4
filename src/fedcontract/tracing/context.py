"""Contexts, which decide whether calling a computation records the call or runs it."""

from __future__ import annotations

import abc
import contextlib
import contextvars
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedcontract.tracing.computation import Computation


class Context(abc.ABC):
    """Receives the calls of computations."""

    @abc.abstractmethod
    def invoke(self, computation: Computation, argument: Any) -> Any:
        """Apply a computation. `argument` is None if it takes none."""


_current: contextvars.ContextVar[Context] = contextvars.ContextVar("fedcontract_context")
_default: Context


def current_context() -> Context:
    """The context of the innermost `use_context` block, or else the process's default."""
    return _current.get(_default)


def set_default_context(context: Context) -> None:
    """Run computations in this context from now on, in every thread."""
    global _default
    _default = _checked(context, "use set_default_executor")


@contextlib.contextmanager
def use_context(context: Context) -> Iterator[None]:
    """Run computations in this context within a `with` block, in this thread or task alone."""
    token = _current.set(_checked(context, "pass ExecutionContext(executor)"))
    try:
        yield
    finally:
        _current.reset(token)


def _checked(context: Context, way_out: str) -> Context:
    if not isinstance(context, Context):
        raise TypeError(
            f"Expected an ExecutionContext but got {type(context).__name__}. "
            f"For an executor, {way_out}."
        )
    return context
