"""Stand-ins for what stays on clients' own machines, and what a call on them can end in."""

from __future__ import annotations

import abc
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import attrs
import numpy as np

from fedcontract.executors.interface import Executor
from fedcontract.ir.failures import ClientError

_MOST_LISTED = 10


class ReachesClients:
    """Marks an executor that takes a `Remote`."""


@attrs.frozen
class Remote:
    """A client's own data or, with a `token`, the state that it has stored under that name.

    If the call is on a whole roster, `absent` has the clients that it should cover and cannot.
    A handle `is_chosen` if it was picked on purpose, with no claim to cover the others.
    """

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


class UpdateRefused(ValueError):
    """A client's answer is not what it was asked for, or would spoil the aggregate."""


class QuorumError(ClientError):
    """A call has no result, because too many clients failed. `failures` says why each did."""

    def __init__(self, failures: Sequence[tuple[str, Exception]], reason: str) -> None:
        self.failures, self._reason = {}, reason
        if failures:
            super().__init__(failures)
        self.args = (f"{reason} {self}" if failures else reason,)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (list(self.failures.items()), self._reason)


class LoneClientError(QuorumError):
    """A secure sum was asked of a single client. Nothing was sent to it."""


class PrivateRoundError(QuorumError):
    """A private round can neither give a result nor be left empty."""

    @classmethod
    def of(cls, failures: Mapping[str, Exception], cause: str) -> PrivateRoundError:
        """The error, with the reason why the run cannot go on."""
        why = (
            "The private run cannot go on: one client could then decide whether others count, "
            "and so move the result by more than its epsilon allows for."
        )
        return cls(list(failures.items()), f"{cause} {why}")


class Roster(Mapping[str, Remote]):
    """The clients that are connected to a server now, each with a handle to its data.

    A call that is given a handle runs on that server. A client that is away has a handle too, since
    it may be back in time.
    """

    executor: Executor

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
        """The handles of so many connected clients, drawn evenly.

        If there are fewer, it has them all, and a call on them is one on the whole roster.
        """
        connected = list(self)
        if count > len(connected):
            if not connected:
                raise QuorumError([], "No client is connected. Wait for them with server.wait_for.")
            return {client: self[client] for client in connected}
        drawn = np.random.default_rng(seed).permutation(len(connected))[: max(count, 0)]
        return self.of(connected[position] for position in sorted(drawn))

    @abc.abstractmethod
    def whole(self, present: Collection[str] | None = None) -> dict[str, Remote]:
        """The handles for a call on all the clients, or a `QuorumError` if too many are absent.

        If the caller has read the roster already, those that it found are `present`.
        """

    @abc.abstractmethod
    def absent(self, present: Collection[str] | None = None) -> Mapping[str, str]:
        """Why each client that is enrolled, or was seen once, is not among those `present`.

        By default those are the clients that are connected now.
        """

    @abc.abstractmethod
    def in_a_round(self, *, is_private: bool, needs_quorum: bool) -> AbstractContextManager[None]:
        """Within the block, this thread's calls are rounds, which go on without failed clients."""

    @abc.abstractmethod
    def columns(self) -> Mapping[str, Sequence[str]]:
        """The lists x, y and classes that the clients are held to, each as a digest and a text."""

    @abc.abstractmethod
    def hold_to(self, columns: Mapping[str, Sequence[str]]) -> None:
        """Turn away every client whose lists differ from these `columns` of an earlier server."""

    @abc.abstractmethod
    def expect(self, client_ids: Iterable[str]) -> None:
        """Expect these clients of an earlier server too, unless credentials list the enrolled."""

    @abc.abstractmethod
    def ready(self) -> list[str]:
        """The ids of the connected clients, once there are enough for a round."""

    @abc.abstractmethod
    def attendance(self) -> Attendance:
        """That of this thread's last call on the server."""


def roster_covered_by(handles: object) -> Roster | None:
    """The roster of which this is a copy with every connected client, as `dict(roster)` is."""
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
