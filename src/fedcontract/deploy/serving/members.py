"""Who is connected to a server, and the record of what each has done."""

from __future__ import annotations

import collections
import contextlib
import logging
import queue
import threading
import time
from collections.abc import Iterable, Iterator

import attrs

from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy.column_orders import Agreement, Disputed, Orders, clash
from fedcontract.deploy.credentials import Credentials, end_of, has_expired
from fedcontract.deploy.failures import REVOKED
from fedcontract.deploy.protocol import Limits
from fedcontract.deploy.serving.enrolment import Enrolment
from fedcontract.deploy.serving.study_record import StudyRecord

_BURST_SECONDS = 5
_REQUESTS_FOR_A_TASK = 4
_MOST_OPEN_REQUESTS = 8
_INCIDENTS_KEPT = 100
_OTHER_COLUMNS = "turned away for its columns or classes"
_DISPUTES = "its columns or classes differ from those of"
_REDIAL_SECONDS = 30.0  # A client that is still dialling is heard from well within this time.

_log = logging.getLogger("fedcontract")

NoticeQueue = queue.SimpleQueue[pb.Notice]


class Busy(Exception):
    """A request is over a limit, and may succeed later."""


@attrs.define(eq=False)
class Member:
    """A client that the server has heard from. It is connected while it has `notices`."""

    record: pb.Status.Client
    allowance: float
    last_request: float = attrs.field(factory=time.monotonic)
    open_requests: int = 0
    notices: NoticeQueue | None = None
    hello: pb.Hello = attrs.field(factory=pb.Hello)
    orders: Orders = attrs.field(factory=dict)
    has_connected: bool = False
    refusal: str | None = None
    certificate: bytes = b""
    left_at: float = attrs.field(factory=time.monotonic)

    @property
    def absence_reason(self) -> str:
        """Why the client is not connected, or was not a moment ago."""
        if self.notices is not None:
            return "connected too late"
        if self.certificate and has_expired(self.certificate):
            return "its certificate has expired"
        return self.refusal or ("left" if self.has_connected else "has not finished joining")


class Members:
    """The clients that a server knows, with their connections and counts. It is thread-safe."""

    def __init__(self, limits: Limits, credentials: Credentials | None) -> None:
        self._limits = limits
        self._changed = threading.Condition()
        self._members: dict[str, Member] = {}
        self._totals = pb.Status()
        self._incidents = collections.deque[pb.Status.Incident](maxlen=_INCIDENTS_KEPT)
        self.opened_at = time.monotonic()
        self._enrolment, self._agreement = Enrolment(credentials), Agreement()
        self.is_closed = False

    def check_open(self) -> None:
        """Raise if the server is closed, which ends every wait for clients."""
        if self.is_closed:
            raise RuntimeError("The server is closed.")

    def enrolled(self) -> list[str] | None:
        """The enrolled clients. While the file is being replaced, this is the last valid list."""
        with self._changed:
            for client in self._enrolment.refresh() & self._members.keys():
                self._close_stream(client)
            return self._enrolment.clients

    def expect(self, clients: Iterable[str]) -> None:
        """Expect the clients of a study that is being resumed."""
        with self._changed:
            self._enrolment.of_earlier_servers.update(clients)

    def revoked(self) -> set[str]:
        """The clients whose enrolment has ended, unless a new certificate has let them connect."""
        with self._changed:
            connected = self.connected()
            return self._enrolment.revoked.difference(connected)

    @contextlib.contextmanager
    def request(self, client: str, tasks: int) -> Iterator[None]:
        """Count a request against a client's limits while the block runs, or raise `Busy`.

        A client may have one more request open for each of the `tasks` that it can owe at once.
        """
        rate = self._limits.requests_per_second
        with self._changed:
            member, now = self._members.get(client) or self._enrol(client), time.monotonic()
            refilled = member.allowance + rate * (now - member.last_request)
            member.allowance = max(member.allowance, min(refilled, self._burst))
            member.last_request = now
            if member.allowance < 1:
                raise Busy(f"A client may make {rate:g} requests a second beyond its tasks.")
            most = _MOST_OPEN_REQUESTS + tasks
            if member.open_requests >= most:
                raise Busy(f"A client may have {most} requests open at once.")
            member.allowance -= 1
            member.open_requests += 1
        try:
            yield
        finally:
            with self._changed:
                member.open_requests -= 1

    def connect(
        self, client: str, hello: pb.Hello, orders: Orders, certificate: bytes
    ) -> NoticeQueue:
        """Open a queue of notices to a client. It replaces any other, which may be dead."""
        with self._changed:
            member = self._members[client]
            self._check_columns(client, orders)
            member.orders, member.has_connected, member.refusal = orders, True, None
            member.hello, member.certificate = hello, certificate
            member.record.certificate_ends = end_of(certificate) if certificate else 0
            if member.notices is not None:
                member.notices.put(pb.Notice(replacement={}))
            member.notices = notices = NoticeQueue()
            notices.put(pb.Notice(welcome={}))
            self._changed.notify_all()
        _log.info("Client %r is connected.", client)
        return notices

    def hello_of(self, client: str) -> pb.Hello:
        """What a client said that it can do, when it last connected."""
        member = self._members.get(client)
        return pb.Hello() if member is None else member.hello

    def agreed(self) -> Orders:
        """The study's x, y and classes: the settled lists, or else a connected client's."""
        with self._changed:
            here = (x.orders for x in self._members.values() if x.notices is not None)
            return self._agreement.among(here)

    def agree_on(self, orders: Orders) -> None:
        """Adopt the lists of a resumed study, and disconnect the clients that have other lists."""
        with self._changed:
            self._agreement.settled |= orders
            for client, member in self._members.items():
                if member.notices is not None and (error := clash(member.orders, orders)):
                    self._close_stream(client)
                    self.note_refusal(client, _OTHER_COLUMNS, error)

    def disputes(self, client: str) -> bool:
        """Whether a client is kept out only because one other client has different lists."""
        with self._changed:
            member = self._members.get(client)
            if member is None or not (member.refusal or "").startswith(_DISPUTES):
                return False
            return (
                not self._agreement.settled
                or time.monotonic() - member.last_request < _REDIAL_SECONDS
            )

    def note_refusal(self, client: str, why: str, error: Exception) -> None:
        """Note that a client will not join, or may not, and tell the operator at once."""
        self.record_incident(client, error)
        with self._changed:
            if (member := self._members[client]).notices is None:
                member.refusal = why
                self._changed.notify_all()
        _log.warning("Client %r cannot take part. %s", client, error)

    def disconnect(self, client: str, notices: NoticeQueue) -> None:
        """Note that a client's stream of notices has closed."""
        with self._changed:
            member = self._members[client]
            if member.notices is notices:
                member.notices, member.left_at = None, time.monotonic()
                self._changed.notify_all()
                _log.info("Client %r has left.", client)

    def tell(self, client: str, notice: pb.Notice) -> None:
        """Send a notice, if the client is connected."""
        with self._changed:
            member = self._members.get(client)
            if member is not None and member.notices is not None:
                allowance = member.allowance + _REQUESTS_FOR_A_TASK
                member.allowance = min(allowance, self._burst + _REQUESTS_FOR_A_TASK)
                member.notices.put(notice)

    def connected(self) -> list[str]:
        """The ids of the connected clients, sorted."""
        with self._changed:
            self.enrolled()  # This disconnects the clients that have just been revoked.
            return sorted(client for client, x in self._members.items() if x.notices is not None)

    def absence_reasons(self) -> dict[str, str]:
        """For each client that is enrolled or was heard from, the reason to give if it is absent.

        A client that was revoked before any round expected it is left out.
        """
        with self._changed:
            revoked = self.revoked()
            known = self._enrolment.awaited()
            known |= {x: own.absence_reason for x, own in self._members.items() if x not in revoked}
            return known | dict.fromkeys(revoked & self._enrolment.expected_in_a_round, REVOKED)

    def may_return(self, client: str, grace: float) -> bool:
        """Whether a client has not refused, and has been away for less than so many seconds."""
        with self._changed:
            member = self._members.get(client)
            return bool(member and not member.refusal and self.seconds_away(client) < grace)

    def wait_for_change(self, timeout: float) -> None:
        """Sleep until a client comes or goes, or the time is up."""
        with self._changed:
            self._changed.wait(timeout)

    def seconds_away(self, client: str) -> float:
        """For how long a client has not been connected."""
        with self._changed:
            member = self._members.get(client)
            if member is not None and member.notices is not None:
                return 0.0
            return time.monotonic() - (self.opened_at if member is None else member.left_at)

    def count(self, client: str, *, down: int = 0, up: int = 0, answers: int = 0) -> None:
        """Add to a client's bytes and answers."""
        with self._changed:
            self._totals.bytes_down += down
            self._totals.bytes_up += up
            if member := self._members.get(client):
                member.record.bytes_down += down
                member.record.bytes_up += up
                member.record.answers += answers

    def count_round(self, *, started: int = 0, finished: int = 0) -> None:
        """Add to the counts of rounds, which also settles the study's lists."""
        with self._changed:
            self._agreement.settled |= self.agreed()
            self._enrolment.note_round()
            self._totals.rounds_started += started
            self._totals.rounds_finished += finished

    def record_incident(
        self, client: str, error: Exception, study: StudyRecord | None = None
    ) -> None:
        """Record a client's failure as an incident."""
        kind = type(error.__cause__ or error).__name__
        incident = pb.Status.Incident(client=client, type=kind, message=str(error))
        if study is not None:
            incident.study, incident.round = study.study.id, study.current_round
        with self._changed:
            self._incidents.append(incident)
            if member := self._members.get(client):
                member.record.failures += 1
        _log.info("Client %r: %s", client, error)

    def status(self) -> pb.Status:
        """A copy of the counts, the clients' records and the latest incidents."""
        with self._changed:
            status = pb.Status(incidents=self._incidents)
            status.MergeFrom(self._totals)
            revoked = self.revoked() | self._enrolment.former.difference(self.connected())
            reasons = self.absence_reasons()
            for client in sorted({*(self.enrolled() or ()), *self._members, *revoked}):
                shown, member = status.clients.add(id=client), self._members.get(client)
                if member is not None:
                    shown.MergeFrom(member.record)
                    shown.is_connected = member.notices is not None
                if client in revoked:
                    shown.state = "revoked"
                elif shown.is_connected:
                    shown.state = "idle"
                else:
                    shown.state = "refusing" if member and member.refusal else "away"
                    shown.reason = reasons.get(client, "")
        return status

    @property
    def _burst(self) -> float:
        return max(_BURST_SECONDS * self._limits.requests_per_second, _REQUESTS_FOR_A_TASK)

    def _close_stream(self, client: str) -> None:
        """Close a client's stream. The client dials again, and is then told why."""
        if (notices := self._members[client].notices) is not None:
            self.disconnect(client, notices)
            notices.put(pb.Notice())

    def _check_columns(self, client: str, orders: Orders) -> None:
        """Raise unless a client's lists match the study's and the connected clients'."""
        if error := clash(orders, self._agreement.settled):
            self.note_refusal(client, _OTHER_COLUMNS, error)
            raise error
        if not self._agreement.unsettled(orders):
            return
        others = {x: self._members[x].orders for x in self.connected() if x != client}
        if (rival := self._agreement.rival(orders, others)) is not None:
            if self._members[client].refusal != (why := f"{_DISPUTES} {rival!r}"):
                self.note_refusal(client, why, Disputed.for_operator(orders, rival, others[rival]))
            raise Disputed.for_client(others[rival])
        self._agreement.settle(orders, [orders] if self._totals.rounds_started else others.values())

    def _enrol(self, client: str) -> Member:
        if len(self._members) >= self._limits.max_clients:
            idle = [name for name, member in self._members.items() if not member.open_requests]
            if not idle:
                raise Busy(f"The server takes at most {self._limits.max_clients:,} clients.")
            del self._members[min(idle, key=lambda name: self._members[name].last_request)]
        self._members[client] = member = Member(pb.Status.Client(id=client), self._burst)
        return member
