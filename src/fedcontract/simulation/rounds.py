"""Running one round of a simulation, and going on without the clients that fail in it."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs

from fedcontract.data.client_data import ClientData
from fedcontract.executors.lazy_data import LazyData, OpensData
from fedcontract.executors.remote import (
    Attendance,
    LoneClientError,
    PrivateRoundError,
    QuorumError,
    Remote,
    Roster,
    roster_covered_by,
)
from fedcontract.ir.failures import ClientError, ClientTypeError
from fedcontract.learning.templates import LearningProcess
from fedcontract.simulation.history import Failure
from fedcontract.tracing.context import current_context
from fedcontract.types.algebra import StructType
from fedcontract.types.parts import Batches, part_types
from fedcontract.types.source import explain, type_error

_log = logging.getLogger("fedcontract")


@attrs.frozen(eq=False, slots=False)
class Source:
    """Clients' data in any form that `train` takes, and how to cut it into batches."""

    data: ClientData | Mapping[str, Any]
    batch_size: int | None
    epochs: int = 1

    def __attrs_post_init__(self) -> None:
        if self.epochs < 1 or (self.epochs > 1 and self.batch_size is None):
            problem = f"epochs is {self.epochs}, but it must be at least 1, and needs a batch_size."
            raise ValueError(
                explain(problem, "For data in batches, use the algorithm's client_epochs.")
            )
        if isinstance(self.data, ClientData):
            return
        if not isinstance(self.data, Mapping) or not all(isinstance(key, str) for key in self.data):
            raise type_error(
                f"Expected ClientData or a mapping with str ids but got {self.data!r:.100}.",
                "For a list, pass {str(index): own for index, own in enumerate(data)}.",
            )
        if self.batch_size is not None:
            holder = (
                "A mapping holds each client's" if self.roster is None else "Clients cut their own"
            )
            raise ValueError(explain(f"{holder} batches, so leave out batch_size."))

    @property
    def roster(self) -> Roster | None:
        """The connected clients, if the data is a server's."""
        return self.data if isinstance(self.data, Roster) else None

    @property
    def server(self) -> Roster | None:
        """The same, but also if the data is only some of them, by name."""
        return _roster_of(self.data.values()) if isinstance(self.data, dict) else self.roster

    @functools.cached_property
    def whole(self) -> Roster | None:
        """The same, but only if the data stands for all of them, as `dict(server.clients)` does."""
        return roster_covered_by(self.data) if self.roster is None else self.roster

    @property
    def is_deployed(self) -> bool:
        """Whether the data is on clients' own machines."""
        return self.server is not None

    @property
    def client_ids(self) -> Sequence[str]:
        """The population."""
        return self.data.client_ids if isinstance(self.data, ClientData) else list(self.data)

    def check_known(self, cohort: Sequence[str]) -> None:
        """Refuse an id that the data lacks, which is a slip and no client's failure."""
        for client in cohort if self.roster is None else ():
            if client not in self._known:
                raise ValueError(explain(f"The data has no client {client!r}."))

    @functools.cached_property
    def _known(self) -> frozenset[str]:
        return frozenset(self.client_ids)

    @functools.cached_property
    def _can_travel(self) -> bool:
        if isinstance(self.data, dict):
            return all(isinstance(own, Batches) for own in self.data.values())
        return isinstance(self.data, ClientData)

    def open(self, client: str, shuffle_seed: int | None = None) -> Any:
        """One client's argument of a round. An executor that can is left to read it."""
        if isinstance(getattr(current_context(), "executor", None), OpensData) and self._can_travel:
            return LazyData(self, client, shuffle_seed)
        return self.read(client, shuffle_seed)

    def read(self, client: str, shuffle_seed: int | None) -> Any:
        """One client's sequence."""
        if not isinstance(self.data, ClientData):
            return self.data[client]
        if self.batch_size is None:
            return self.data.sequence_for_client(client)
        return self.data.batches_for_client(
            client, self.batch_size, epochs=self.epochs, shuffle_seed=shuffle_seed
        )


@attrs.frozen(eq=False)
class Outcome:
    """A round's output, or None if too many clients failed; who took part; and who failed.

    A deployed round has an `attendance`.
    """

    output: Any
    clients: list[str]
    failures: list[Failure]
    attendance: Attendance | None = None


def run_round(
    call: Callable[[dict[str, Any]], Any],
    open_data: Callable[[str], Any],
    cohort: Sequence[str],
    round_number: int,
    *,
    raise_if_all_fail: bool,
    roster: Roster | None,
    is_private: bool = False,
    name: str = "Round",
) -> Outcome:
    """Call a round on the cohort's data. If clients fail, call it again without them.

    The server of a `roster` goes on without them by itself. If the round `is_private`, no client
    decides whether another counts: there is no quorum to tip, unless missing it raises, and a
    failure that may be due to other clients raises too. The exception is a secure sum with one
    client left, which has no output.
    """
    data, errors = {}, dict[str, Exception]()
    for client in cohort:
        try:
            data[client] = open_data(client)
        except Exception as error:  # The user's loader may raise anything.
            errors[client] = error
    roster = _roster_of(data.values()) if roster is None else roster
    terms = {"is_private": is_private, "needs_quorum": raise_if_all_fail or not is_private}
    output = None
    while output is None and (data or not errors):
        try:
            with contextlib.nullcontext() if roster is None else roster.in_a_round(**terms):
                output = call(data)
        except LoneClientError as error:
            _log.warning("%s %d is empty. %s", name, round_number, error)
            return Outcome(None, [], [], Attendance())
        except QuorumError as error:
            if raise_if_all_fail or isinstance(error, PrivateRoundError):
                raise
            errors, data = dict(error.failures), {}
        except ClientError as error:
            if data.keys().isdisjoint(error.failures):
                raise
            if is_private and error.follows_an_aggregate:
                cause = "A client failed after it was sent an aggregate of the others' values."
                raise PrivateRoundError.of(error.failures, cause) from error.__cause__
            errors |= error.failures
            data = {client: own for client, own in data.items() if client not in errors}
    attendance = roster.attendance() if roster is not None and cohort else None
    errors |= attendance.failures if attendance else {}
    if output is None and raise_if_all_fail:
        is_misfit = all(isinstance(error, TypeError) for error in errors.values())
        everyone = (ClientTypeError if is_misfit else ClientError)(list(errors.items()))
        everyone.add_note(f"Every client of {name.lower()} {round_number} failed.")
        raise everyone
    for client, failure in errors.items():
        _log.warning(
            "%s %d goes on without client %r, which failed: %s", name, round_number, client, failure
        )
    failures = [Failure.of(client, round_number, failure) for client, failure in errors.items()]
    return Outcome(output, [x for x in data if x not in errors], failures, attendance)


def _roster_of(members: Iterable[Any]) -> Roster | None:
    """That of the server whose handles these are, as in `server.clients.of(...)`."""
    first = next(iter(members), None)
    return first.roster if isinstance(first, Remote) else None


def reported_parts(process: LearningProcess) -> int:
    """How many parts at the end of a round's result are the clients' reports."""
    result = process.next.type_signature.result
    has_reports = isinstance(result, StructType) and "client_reports" in result.field_names
    return len(part_types(result.children()[-1])) if has_reports else 0


def caller(
    process: LearningProcess, state: Any, client_states: Any
) -> Callable[[dict[str, Any]], Any]:
    """A process's round as a function of the clients' data alone."""
    if process.initialize_client is None:
        return lambda data: process.next(state, data)
    return lambda data: process.next(state, data, client_states.of(data))
