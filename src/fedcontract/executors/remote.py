"""Handles to the data and states on clients' own machines, and the errors of calls on them."""

from __future__ import annotations

import abc
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import attrs
import numpy as np

from fedcontract.executors.interface import Executor
from fedcontract.executors.terms import SIMULATED, Terms
from fedcontract.ir.failures import ClientError

_MOST_LISTED = 10


class ReachesClients:
    """An executor that takes a `Remote` as an argument. It goes on without clients on `terms`."""

    terms: Terms
    # Whether the key of a call's noise is drawn on another machine, whatever the invocation has.
    draws_noise_key = False


def terms_of(executor: Executor) -> Terms:
    """The terms on which a call on this executor goes on without failed clients."""
    return executor.terms if isinstance(executor, ReachesClients) else SIMULATED


@attrs.frozen
class Remote:
    """A client's own data or, with a `token`, the state that it has stored under that name.

    If the call is on a whole roster, `absent` has the clients that it should cover and cannot.
    A handle `is_chosen` if it was picked on purpose, with no claim to cover the others.
    """

    # A walk over containers would go from a handle to its roster, and from there to more handles.
    _is_opaque: ClassVar[bool] = True
    token: str | None = None
    roster: Roster | None = attrs.field(default=None, eq=False, repr=False)
    absent: Mapping[str, Exception] = attrs.field(factory=dict, eq=False, repr=False)
    is_chosen: bool = attrs.field(default=False, eq=False, repr=False)

    def __deepcopy__(self, memo: Any) -> Remote:
        return self  # A client keeps a state for as long as this very handle is held.


@attrs.frozen(eq=False)
class Attendance:
    """Who was left out of a call and why, and the bytes that it moved."""

    failures: Mapping[str, Exception] = attrs.field(factory=dict)
    bytes_down: int = 0
    bytes_up: int = 0


class Refusal(Exception):
    """A client will not do what it was asked, because of this `rule` of its policy."""

    rule: str


class Disconnected(Exception):
    """A client that owed an answer was away for too long."""


class Revoked(Disconnected):
    """A client that owed an answer is no longer enrolled."""


class UpdateRefused(ValueError):
    """A client's answer is not what it was asked for, or would spoil the aggregate."""


class QuorumError(ClientError):
    """A call has no result, because too many clients failed. `failures` says why each did."""

    def __init__(self, failures: Sequence[tuple[str, Exception]], reason: str) -> None:
        self.failures, self.reason = {}, reason
        if failures:
            super().__init__(failures)
        self.args = (f"{reason} {self}" if failures else reason,)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (list(self.failures.items()), self.reason)


class LoneClientError(QuorumError):
    """A secure sum was asked of a single client. Nothing was sent to it."""


class PrivateRoundError(QuorumError):
    """A private round can neither give a result nor be left empty."""


class Roster(Mapping[str, Remote]):
    """The clients that are connected to a server now, each with a handle to its data.

    A call that is given a handle runs on that server. A client that is away has a handle too, since
    it may be back in time.
    """

    executor: Executor
    # The `Schema` by which the clients read their data, if the study has one.
    schema: Any = None
    # The name of the data set that the clients read, or empty for their default one.
    data_set = ""
    # Whether the clients can be told how to cut their data, with `in_batches`.
    cuts_batches = False

    def __getitem__(self, client_id: str) -> Remote:
        return Remote(roster=self)

    def __contains__(self, client_id: object) -> bool:
        return client_id in list(self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"<{len(self)} connected clients>"

    def of(self, client_ids: Iterable[str]) -> dict[str, Remote]:
        """The handles of these clients."""
        if isinstance(client_ids, str):
            raise TypeError(f"Expected a list of client ids but got {client_ids!r}.")
        return dict.fromkeys(client_ids, Remote(roster=self, is_chosen=True))

    def sample(self, count: int, *, seed: int | None = None) -> dict[str, Remote]:
        """The handles of `count` connected clients, drawn uniformly at random.

        If fewer are connected, the result has them all, and stands for the whole roster.
        """
        connected = list(self)
        if count > len(connected):
            if not connected:
                raise QuorumError([], "No client is connected. Wait for them with wait_for.")
            return {client: self[client] for client in connected}
        drawn = np.random.default_rng(seed).permutation(len(connected))[: max(count, 0)]
        return self.of(connected[position] for position in sorted(drawn))

    def in_batches(self, batch_size: int, *, shuffle: bool) -> Roster:
        """The roster whose clients read this data in such batches. It is the same each time."""
        raise NotImplementedError

    @abc.abstractmethod
    def whole(self, present: Collection[str] | None = None) -> dict[str, Remote]:
        """The handles for a call on all the clients, or a `QuorumError` if too many are absent.

        A caller that has read the roster already passes the ids that it found as `present`.
        """

    @abc.abstractmethod
    def absent(self, present: Collection[str] | None = None) -> Mapping[str, str]:
        """For each client that is enrolled or was seen once, but is not `present`, the reason.

        By default, the clients that are connected at this moment are present.
        """

    @abc.abstractmethod
    def columns(self) -> Mapping[str, Sequence[str]]:
        """The lists x, y and classes that all clients must share, each as a digest and a text."""

    @abc.abstractmethod
    def hold_to(self, columns: Mapping[str, Sequence[str]]) -> None:
        """Turn away every client whose lists differ from these `columns` of an earlier server."""

    @abc.abstractmethod
    def expect(self, client_ids: Iterable[str]) -> None:
        """Also expect these clients of an earlier server, unless credentials list the sites."""

    @abc.abstractmethod
    def ready(self) -> list[str]:
        """Wait until enough clients are connected for a round, and return their ids."""

    @abc.abstractmethod
    def attendance(self) -> Attendance:
        """Who was left out of this thread's last call on the server, and the bytes it moved."""

    def min_cohort(self) -> int:
        """The fewest clients that a server on another machine lets a result cover."""
        return 1

    def note_progress(self, done: int, target: int, metrics: Mapping[str, Any]) -> None:
        """Tell the server how far a training has come, for its status."""

    def conclude(self, process: Any, history: Any) -> None:
        """Tell the server that a training has ended with this history."""


def roster_covered_by(handles: object) -> Roster | None:
    """The roster, if the handles are a copy of a whole one, such as `dict(server.clients)`."""
    if not isinstance(handles, dict) or not handles:
        return None
    if any(not isinstance(x, Remote) or x.is_chosen for x in handles.values()):
        return None
    roster: Roster | None = next(iter(handles.values())).roster
    if roster is None or any(x.roster is not roster for x in handles.values()):
        return None
    return roster if handles.keys() >= set(roster) else None


def rule_of(error: Exception) -> str | None:
    """The rule by which a client refused, if that is why it failed."""
    return error.__cause__.rule if isinstance(error.__cause__, Refusal) else None


def listed(reasons: Mapping[str, str]) -> str:
    """Clients with the reason for each, as part of a sentence."""
    named = [f"{client!r} ({why})" for client, why in list(reasons.items())[:_MOST_LISTED]]
    more = len(reasons) - len(named)
    return ", ".join(named) + (f" and {more:,} more" if more else "")
