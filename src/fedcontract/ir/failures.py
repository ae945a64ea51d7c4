"""Errors of a running computation, which name the step, the client and the user's line."""

from __future__ import annotations

import contextlib
import pickle
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import cloudpickle

from fedcontract.ir.walk import Origin
from fedcontract.types.parts import Array, Elements


class ComputationError(RuntimeError):
    """A step of a computation failed. The original exception is its `__cause__`."""

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle drops causes and tracebacks, and a user's exception may not pickle at all.
        cause = self.__cause__
        if cause is None:
            return ComputationError, self.args
        try:
            pickled = cloudpickle.dumps(cause)
        except Exception:
            pickled = b""
        trace = "".join(traceback.format_exception(cause))
        return _arrived, (str(self), pickled, type(cause).__name__, str(cause), trace)


class WorkerDied(ComputationError):
    """A worker process ended while it ran clients."""


class RemoteTraceback(Exception):
    """The traceback of an exception in another process, as text."""


def remote_error(message: str, cause: Exception, trace: str = "") -> ComputationError:
    """The error of a step that failed in another process."""
    cause.__cause__ = RemoteTraceback(f"\n{trace}") if trace else None
    error = ComputationError(message)
    error.__cause__ = cause
    return error


def stand_in(name: str, text: str) -> Exception:
    """An exception with this class name and text, in place of one whose class is not available."""
    error: Exception = type(name, (Exception,), {})(text)
    return error


def _arrived(message: str, pickled: bytes, name: str, text: str, trace: str) -> ComputationError:
    try:
        cause = pickle.loads(pickled)
    except Exception:
        cause = None
    is_faithful = cause is not None and str(cause) == text
    return remote_error(message, cause if is_faithful else stand_in(name, text), trace)


class ClientError(ComputationError):
    """One or more clients failed. `failures` has the error of each, by client id.

    `follows_an_aggregate` is true if they failed after they were sent an aggregate. Other clients'
    data may then be the cause.
    """

    follows_an_aggregate = False

    def __init__(self, failures: Sequence[tuple[str, Exception]]) -> None:
        self.failures = dict(failures)
        (client, error), *others = failures
        message = f"Client {client!r} failed. {error}"
        if others:
            shown = ", ".join(repr(other) for other, _ in others[:5]) + ", ..." * (len(others) > 5)
            message += f"\n  {len(others)} more failed: {shown}"
        super().__init__(message)
        self.__cause__ = error.__cause__ or error

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (list(self.failures.items()),)


class ClientTypeError(ClientError, TypeError):
    """The arguments of one or more clients do not have the declared type."""

    def __init__(self, failures: Sequence[tuple[str, Exception]]) -> None:
        super().__init__(failures)
        # The first error's message already names its client, so it is used as it is.
        self.args, self.__cause__ = failures[0][1].args, None


class LeafError(Exception):
    """A framework's error as a leaf reports it: briefly, with the line inside the leaf."""


@attrs.frozen
class BrokenElements(Elements):
    """A dataset that could not be read. It fails where it is used, so that its client is named."""

    problem: str

    def __iter__(self) -> Iterator[Sequence[Array]]:
        raise LeafError(self.problem)


@contextlib.contextmanager
def blaming(origin: Origin) -> Iterator[None]:
    """Turn what goes wrong in the block into a `ComputationError` for this step."""
    try:
        yield
    except ComputationError:
        raise
    except Exception as error:
        is_leaf = isinstance(error, LeafError)
        problem = str(error) if is_leaf else f"{type(error).__name__}: {error}"
        line = f"\n  {origin.source}" if origin.source and str(origin.source) not in problem else ""
        raise ComputationError(f"In {origin}: {problem}{line}") from (
            error.__cause__ if is_leaf else error
        )
