"""Why a client is left out of a round."""

from __future__ import annotations

from collections.abc import Sequence
from traceback import format_exception
from typing import Any

from fedcontract.executors.remote import UpdateRefused
from fedcontract.ir.failures import ClientError, RemoteTraceback, WorkerDied
from fedcontract.simulation.history import Failure


class Expired(Exception):
    """A message's time to live ended before its reply came."""


class LoadError(Exception):
    """A node could not load its app."""


class ClientFailure(Exception):
    """A failed client in a strategy's `failures`. `record` has the client, round and cause."""

    def __init__(self, record: Failure) -> None:
        super().__init__(
            f"Client {record.client_id!r} failed in round {record.round}. "
            f"{record.error_type}: {record.message}"
        )
        self.record = record
        if record.traceback:
            self.__cause__ = RemoteTraceback(f"\n{record.traceback}")

    @classmethod
    def of(cls, client_id: str, server_round: int, error: BaseException) -> ClientFailure:
        """The failure of a client, from an exception that was raised in this process."""
        if isinstance(error, ClientFailure):
            return error
        for kind in (UpdateRefused, Expired, WorkerDied):  # Their tracebacks are the server's own.
            if isinstance(error, kind):
                return cls(Failure(client_id, server_round, kind.__name__, str(error), ""))
        trace = "".join(format_exception(error))
        return cls(Failure(client_id, server_round, type(error).__name__, str(error), trace))

    @property
    def is_refusal(self) -> bool:
        """Whether the client did answer, but with a result that was refused."""
        return self.record.error_type == UpdateRefused.__name__

    def __reduce__(self) -> tuple[Any, ...]:
        return ClientFailure, (self.record,)


def error_of(failures: Sequence[ClientFailure], problem: str = "") -> ClientError:
    """The error that ends a run because of these failures."""
    error = ClientError([(x.record.client_id, x) for x in failures])
    # Each failure names its client already.
    error.args = (f"{problem} {str(error).partition(' failed. ')[2]}".lstrip(),)
    return error
