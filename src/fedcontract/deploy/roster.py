"""Which clients a server expects, who of them is absent and why, and waiting for them."""

from __future__ import annotations

import functools
import logging
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from fedcontract.deploy import failures
from fedcontract.deploy.column_orders import Order, Orders
from fedcontract.deploy.executor import DeployedExecutor
from fedcontract.deploy.failures import NEVER_CONNECTED, NOT_BACK, REVOKED
from fedcontract.deploy.members import Members
from fedcontract.deploy.tasks import TICK_SECONDS
from fedcontract.executors.remote import Attendance, Disconnected, Remote, Roster, listed

_REMINDER_SECONDS = 60.0
_QUIET_SECONDS = 1.0
_FEWER = "To go on with fewer, give min_clients (--min-clients)."

_log = logging.getLogger("fedcontract")


class Clients(Roster):
    """A server's roster. It expects each client that is enrolled or that it has heard from."""

    def __init__(self, executor: DeployedExecutor, members: Members, grace: float) -> None:
        self.executor: DeployedExecutor = executor
        self._members, self._grace = members, grace
        self._has_begun = False
        self._last_told: Mapping[str, str] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._members.connected())

    def absent(self, present: Collection[str] | None = None) -> dict[str, str]:
        here = set(self if present is None else present)
        return {
            x: why for x, why in sorted(self._members.absence_reasons().items()) if x not in here
        }

    def whole(self, present: Collection[str] | None = None) -> dict[str, Remote]:
        if present is None:
            needs_all = self.executor.terms.quorum is None
            present = self._wait(self._expected_back) if needs_all else list(self)
        absent = {
            client: failures.blamed(Disconnected(f"It is absent: {why}."))
            for client, why in self._missed(present).items()
        }
        self.executor.check_roll(present, absent)
        return dict.fromkeys(present, Remote(roster=self, absent=absent, is_chosen=True))

    def ready(self) -> list[str]:
        terms, enrolled = self.executor.terms, self._members.enrolled()
        if not (self._has_begun or terms.min_clients or self._members.absence_reasons()):
            raise ValueError(
                "No client is connected, and the server has no list of those to wait for.\n"
                "  Call server.wait_for first, or give Server(min_clients=N)."
            )
        while True:
            self._wait(self._too_few)
            until = time.monotonic() + (0 if self._has_begun else self._grace)
            present = self._wait(functools.partial(self._expected_back, newcomers_until=until))
            if not self._too_few(present):
                break
        if not self._has_begun and enrolled is None and terms.min_clients:
            _log.warning(
                "The run starts with %d clients. With no list of enrolled sites, the server cannot "
                "name one that never connects.",
                len(present),
            )
        self._has_begun = True
        if (absent := self.absent(present)) and absent != self._last_told:
            _log.warning("The run goes on without %s.", listed(absent))
        self._last_told = absent
        return present

    def wait_for(self, wanted: int | Collection[str], timeout: float | None) -> list[str]:
        """Wait for a number of clients, or for some by id. It returns the connected ids."""

        def lacking(present: list[str]) -> str:
            absent = self.absent(present)
            if not isinstance(wanted, Collection):
                return _shortfall(wanted, present, absent)
            missing = sorted(set(wanted).difference(present))
            named = listed({x: absent.get(x, NEVER_CONNECTED) for x in missing})
            return named and f"{named}."

        return self._wait(lacking, timeout)

    def columns(self) -> Orders:
        return self._members.agreed()

    def hold_to(self, columns: Mapping[str, Sequence[str]]) -> None:
        self._members.agree_on({name: Order(*order) for name, order in columns.items()})

    def expect(self, client_ids: Iterable[str]) -> None:
        self._members.expect(client_ids)

    def attendance(self) -> Attendance:
        return self.executor.attendance()

    def _missed(self, present: Collection[str]) -> dict[str, str]:
        """The absent clients that are still expected."""
        return {client: why for client, why in self.absent(present).items() if why != REVOKED}

    def _too_few(self, present: Collection[str]) -> str:
        """Why a round cannot start yet, or an empty string. The wait for that has no time limit."""
        terms, absent = self.executor.terms, self._missed(present)
        if disputing := {x: why for x, why in absent.items() if self._members.disputes(x)}:
            return f"{listed(disputing)}. Start the site that is wrong again, with the right lists."
        if terms.min_clients is not None:
            return _shortfall(terms.min_clients, present, absent)
        if not self._has_begun:
            missing = {x: absent[x] for x in self._members.enrolled() or () if x in absent}
            if missing:
                return f"{listed(missing)}. {_FEWER}"
        needed = terms.of_a_round().needed(len(present) + len(absent))
        shortfall = _shortfall(needed, present, absent)
        return shortfall and f"{shortfall} {_FEWER}"

    def _expected_back(self, present: Collection[str], newcomers_until: float = 0.0) -> str:
        """Names the absent clients that still have time to return. One that refused has none."""
        is_early = time.monotonic() < newcomers_until
        awaited = {
            client: why
            for client, why in self._missed(present).items()
            if (
                is_early
                if why in (NEVER_CONNECTED, NOT_BACK)
                else self._members.may_return(client, self._grace)
            )
        }
        return f"{listed(awaited)}, for up to {self._grace:g} s." if awaited else ""

    def _wait(self, lacking: Callable[[list[str]], str], timeout: float | None = None) -> list[str]:
        """Wait until `lacking` has nothing to say of the connected clients, and return them.

        What it says meanwhile is logged now and then.
        """
        ends_at = time.monotonic() + (math.inf if timeout is None else timeout)
        told, told_at = "", time.monotonic()
        while missing := lacking(present := list(self)):
            self._members.check_open()
            if (now := time.monotonic()) >= ends_at:
                raise TimeoutError(f"After {timeout:g} s, the server still lacks {missing}")
            if now - told_at >= (_REMINDER_SECONDS if missing == told else _QUIET_SECONDS):
                told, told_at = missing, now
                _log.warning("The server is waiting for %s", missing)
            self._members.wait_for_change(TICK_SECONDS)
        return present


def _shortfall(needed: int, present: Collection[str], absent: Mapping[str, str]) -> str:
    if len(present) >= needed:
        return ""
    names = f" Absent: {listed(absent)}." if absent else ""
    return f"clients: it has {len(present)} and needs {needed}.{names}"
