"""Which clients a running server's credentials enrol, and which they have stopped enrolling."""

from __future__ import annotations

import contextlib

from fedcontract.deploy.credentials import Credentials, enrolled, no_longer_enrolled
from fedcontract.deploy.failures import NEVER_CONNECTED, NOT_BACK


class Enrolment:
    """The enrolled `clients`, which is None if the credentials have no list. Not thread-safe.

    `revoked` were dropped while this server ran, and `former` at any time.
    """

    def __init__(self, credentials: Credentials | None) -> None:
        self._credentials = credentials
        self.clients: list[str] | None = None
        self.revoked: set[str] = set()
        self.former: frozenset[str] = frozenset()
        self.expected_in_a_round: set[str] = set()
        self.of_earlier_servers: set[str] = set()
        self.refresh()

    def refresh(self) -> set[str]:
        """Read the list again, and return who was dropped from it. An invalid list is ignored."""
        with contextlib.suppress(ValueError):
            self.former = no_longer_enrolled(self._credentials)
            if (now := enrolled(self._credentials)) != self.clients:
                dropped = set(self.clients or ()).difference(now or ())
                self.clients, self.revoked = now, (self.revoked | dropped).difference(now or ())
                return dropped
        return set()

    def awaited(self) -> dict[str, str]:
        """The expected clients, each with the reason to give if it never connects."""
        if self.clients is None:
            return dict.fromkeys(self.of_earlier_servers, NOT_BACK)
        return dict.fromkeys(self.clients, NEVER_CONNECTED)

    def note_round(self) -> None:
        """Remember that a round has expected the clients that are enrolled now."""
        self.expected_in_a_round.update(self.clients or ())
