"""Which clients a server expects, who of them is absent and why, and waiting for them."""

from __future__ import annotations

import functools
import logging
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from fedcontract.data.schema import Schema
from fedcontract.deploy import failures
from fedcontract.deploy.column_orders import Order, Orders, clash
from fedcontract.deploy.failures import NEVER_CONNECTED, NOT_BACK, REVOKED
from fedcontract.deploy.serving.executor import DeployedExecutor
from fedcontract.deploy.serving.gathering import TICK_SECONDS
from fedcontract.executors.remote import Attendance, Disconnected, Remote, Roster, listed

_REMINDER_SECONDS = 60.0
_QUIET_SECONDS = 1.0

_log = logging.getLogger("fedcontract")


class Clients(Roster):
    """A study's roster. It expects each client that is enrolled or that the server has heard from.

    A study that `shares_sites` with others has no say in who may connect.
    """

    def __init__(
        self,
        executor: DeployedExecutor,
        schema: Schema | None,
        in_batches: Callable[[int, bool], Roster],
        *,
        shares_sites: bool,
    ) -> None:
        self.executor: DeployedExecutor = executor
        self.schema, self._in_batches, self._shares_sites = schema, in_batches, shares_sites
        self._gatherer = gatherer = executor.gatherer
        self._members, self._record, self._grace = gatherer.members, gatherer.record, gatherer.grace
        self._held: Orders = {}
        self._last_told: Mapping[str, str] = {}

    def __iter__(self) -> Iterator[str]:
        chosen = self._record.sites
        return (x for x in self._members.connected() if chosen is None or x in chosen)

    def in_batches(self, batch_size: int, *, shuffle: bool) -> Roster:
        return self._in_batches(batch_size, shuffle)

    def absent(self, present: Collection[str] | None = None) -> dict[str, str]:
        here = set(self if present is None else present)
        reasons = self._members.absence_reasons()
        if self._record.expects and self._members.enrolled() is None:
            reasons = dict.fromkeys(self._record.expects, NOT_BACK) | reasons
        if (chosen := self._record.sites) is not None:
            reasons = {x: reasons.get(x, NEVER_CONNECTED) for x in chosen}
            reasons |= dict.fromkeys(self._members.revoked() & chosen, REVOKED)
        return {x: why for x, why in sorted(reasons.items()) if x not in here}

    def whole(self, present: Collection[str] | None = None) -> dict[str, Remote]:
        if present is None:
            needs_all = self.executor.terms.quorum is None
            # Just after a standing server has started again, its sites are still dialling.
            until = self._members.opened_at + self._grace if self._shares_sites else 0.0
            expected = functools.partial(self._expected_back, newcomers_until=until)
            present = self._wait(expected) if needs_all else list(self)
        absent = {
            client: failures.blamed(Disconnected(f"It is absent: {why}."))
            for client, why in self._missed(present).items()
        }
        self.executor.check_roll(present, absent)
        return dict.fromkeys(present, Remote(roster=self, absent=absent, is_chosen=True))

    def ready(self) -> list[str]:
        terms, enrolled = self.executor.terms, self._listed()
        if not (self._record.has_begun or terms.min_clients or self.absent(())):
            raise ValueError(
                "No client is connected, and the server has no list of those to wait for.\n"
                "  Call wait_for first, or give min_clients."
            )
        while True:
            self._wait(self._too_few)
            until = time.monotonic() + (0 if self._record.has_begun else self._grace)
            present = self._wait(functools.partial(self._expected_back, newcomers_until=until))
            if not self._too_few(present):
                break
        if not self._record.has_begun and enrolled is None and terms.min_clients:
            _log.warning(
                "The run starts with %d clients. With no list of enrolled sites, the server cannot "
                "name one that never connects.",
                len(present),
            )
        if self._held and clash(self._members.agreed(), self._held):
            raise ValueError("The sites now list other x, y or classes than in the earlier rounds.")
        self._record.has_begun = True
        if (absent := self.absent(present)) and absent != self._last_told:
            subject = self._record.subject if self._shares_sites else "The run"
            _log.warning("%s goes on without %s.", subject, listed(absent))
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
        return {**self._members.agreed(), **self._held}

    def hold_to(self, columns: Mapping[str, Sequence[str]]) -> None:
        orders = {name: Order(*order) for name, order in columns.items()}
        if self._shares_sites:
            self._held = orders
        else:
            self._members.agree_on(orders)

    def expect(self, client_ids: Iterable[str]) -> None:
        if not self._shares_sites:
            self._members.expect(client_ids)

    def note_progress(self, done: int, target: int, metrics: Mapping[str, Any]) -> None:
        self._record.note_progress(done, target, metrics)

    def attendance(self) -> Attendance:
        return self.executor.attendance()

    def _listed(self) -> list[str] | None:
        """The sites that the study has chosen, or else those that are enrolled."""
        chosen = self._record.sites
        return self._members.enrolled() if chosen is None else sorted(chosen)

    def _missed(self, present: Collection[str]) -> dict[str, str]:
        """The absent clients that are still expected."""
        return {client: why for client, why in self.absent(present).items() if why != REVOKED}

    def _too_few(self, present: Collection[str]) -> str:
        """Why a round cannot start yet, or an empty string. The wait for that has no time limit."""
        terms, absent = self.executor.terms, self._missed(present)
        if disputing := {x: why for x, why in absent.items() if self._members.disputes(x)}:
            return f"{listed(disputing)}. Start the site that is wrong again, with the right lists."
        if terms.min_clients is not None:
            return _shortfall(max(terms.min_clients, terms.min_cohort), present, absent)
        fewer = "To go on with fewer, " + (
            "its analyst can start it again with min_clients or with some sites."
            if self._shares_sites
            else "give min_clients (--min-clients)."
        )
        if not self._record.has_begun:
            missing = {x: absent[x] for x in self._listed() or () if x in absent}
            if missing:
                return f"{listed(missing)}. {fewer}"
        needed = terms.of_a_round().needed(len(present) + len(absent))
        shortfall = _shortfall(max(needed, terms.min_cohort), present, absent)
        if terms.min_cohort > 1 and terms.min_cohort >= needed:
            return shortfall and f"{shortfall} That is the server's min_cohort."
        return shortfall and f"{shortfall} {fewer}"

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
        try:
            while missing := lacking(present := list(self)):
                self._gatherer.check_going()
                self._record.waiting_for = missing
                if (now := time.monotonic()) >= ends_at:
                    raise TimeoutError(f"After {timeout:g} s, the server still lacks {missing}")
                if now - told_at >= (_REMINDER_SECONDS if missing == told else _QUIET_SECONDS):
                    told, told_at = missing, now
                    _log.warning("%s is waiting for %s", self._record.subject, missing)
                self._members.wait_for_change(TICK_SECONDS)
        finally:
            self._record.waiting_for = ""
        return present


def _shortfall(needed: int, present: Collection[str], absent: Mapping[str, str]) -> str:
    if len(present) >= needed:
        return ""
    names = f" Absent: {listed(absent)}." if absent else ""
    return f"clients: it has {len(present)} and needs {needed}.{names}"
