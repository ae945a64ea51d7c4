"""Handing tasks to clients, and taking in each answer once."""

from __future__ import annotations

import contextlib
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import IO

import attrs

from fedcontract.deploy import failures
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy.column_orders import Orders
from fedcontract.deploy.members import Members, NoticeQueue
from fedcontract.deploy.payloads import Payload, PayloadError
from fedcontract.executors.remote import Disconnected, Revoked, UpdateRefused
from fedcontract.ir.failures import ComputationError

# Waits are cut into these, so that absences are noticed and Ctrl-C works on every system.
TICK_SECONDS = 0.1

Answer = IO[bytes] | Exception
Taker = Callable[[str, IO[bytes]], None]


@attrs.frozen(eq=False)
class Assignment:
    """A task, its payload, the most bytes that its answer may have, and that answer's receipt.

    `frozen` has the positions of each frozen value's buffers in the payload.
    """

    task: pb.Task
    payload: Payload
    answer_limit: int
    frozen: Mapping[int, range] = attrs.field(factory=dict)
    receipt: Future[pb.Receipt] = attrs.field(factory=Future, init=False)

    def payload_without(self, held: Iterable[int]) -> Payload:
        """The payload for a client that has some of the frozen values."""
        left_out = {at for value in self.frozen.keys() & held for at in self.frozen[value]}
        return Payload([x for at, x in enumerate(self.payload.buffers) if at not in left_out])


class TaskQueue:
    """The tasks that clients owe. One thread calls `gather`, and request threads call the rest."""

    def __init__(self, members: Members, deadline: float, grace: float) -> None:
        self._members, self._deadline, self._grace = members, deadline, grace
        self.server_id = secrets.token_hex(16)
        self._lock = threading.Lock()
        self._owed: dict[str, Assignment] = {}
        self._answered: dict[str, str] = {}
        self._inbox = queue.SimpleQueue[tuple[str, Answer]]()

    def gather(self, assignments: Mapping[str, Assignment], take: Taker) -> dict[str, Exception]:
        """Give out tasks, and call `take` here on each answer as it comes. Returns who failed.

        `take` refuses an answer by raising, and must then have changed nothing.
        """
        waiting, failed = set(assignments), dict[str, Exception]()
        ends_at = time.monotonic() + self._deadline
        next_check = 0.0
        try:
            self._post(assignments)
            while waiting:
                self._members.check_open()
                if (now := time.monotonic()) >= next_check:
                    next_check = now + TICK_SECONDS
                    self._give_up_on_the_missing(is_late=now >= ends_at)
                with contextlib.suppress(queue.Empty):
                    client, answer = self._inbox.get(timeout=TICK_SECONDS)
                    waiting.remove(client)
                    error = answer if isinstance(answer, Exception) else _take(take, client, answer)
                    assignments[client].receipt.set_result(_receipt_for(error))
                    if error is None:
                        self._members.count(client, answers=1)
                    else:
                        failed[client] = failures.blamed(error)
                        self._members.record_incident(client, failed[client])
        finally:
            self._withdraw(assignments)
        return failed

    def connect(self, client: str, orders: Orders, certificate: bytes) -> NoticeQueue:
        """Open a queue of notices to a client, starting with any task that it owes."""
        with self._lock:
            notices = self._members.connect(client, orders, certificate)
            if client in self._owed:
                self._members.tell(client, pb.Notice(task=self._owed[client].task))
        return notices

    def owed(self, client: str, task_id: str) -> Assignment | None:
        """The task with this id, if the client owes it."""
        assignment = self._owed.get(client)
        return assignment if assignment and assignment.task.id == task_id else None

    def is_working(self, client: str) -> bool:
        """Whether a client owes a task."""
        return client in self._owed

    def deliver(self, client: str, task_id: str, answer: Answer) -> pb.Receipt:
        """Hand in a client's answer, and wait until `gather` has accepted or refused it."""
        with self._lock:
            if (assignment := self.owed(client, task_id)) is None:
                return self.reject(client, task_id)
            del self._owed[client]
            self._answered[client] = task_id
            self._inbox.put((client, answer))
        return assignment.receipt.result()

    def reject(self, client: str, task_id: str) -> pb.Receipt:
        """The receipt for an answer to a task that the client does not owe."""
        if self._answered.get(client) == task_id:
            return pb.Receipt(verdict="VERDICT_REPEATED", reason="The task has had its answer.")
        reason = "The update is for another round, or came after its deadline."
        self._members.record_incident(client, UpdateRefused(reason))
        return pb.Receipt(verdict="VERDICT_STALE", reason=reason)

    def _post(self, assignments: Mapping[str, Assignment]) -> None:
        with self._lock:
            for client, assignment in assignments.items():
                assignment.task.id = secrets.token_hex(16)
                assignment.task.payload_bytes = assignment.payload.size
                self._owed[client] = assignment
                self._members.tell(client, pb.Notice(task=assignment.task))

    def _give_up_on_the_missing(self, *, is_late: bool) -> None:
        with self._lock:
            revoked = self._members.revoked()
            for client in list(self._owed):
                away = self._members.seconds_away(client)
                reason: Exception
                if client in revoked:
                    reason = Revoked("Its certificate is revoked.")
                elif away > self._grace or (away and is_late):
                    reason = Disconnected(f"It has not been connected for {away:.1f} s.")
                elif is_late:
                    reason = failures.DeadlinePassed(f"It gave no answer in {self._deadline:g} s.")
                else:
                    continue
                del self._owed[client]
                self._inbox.put((client, reason))

    def _withdraw(self, assignments: Mapping[str, Assignment]) -> None:
        with self._lock:
            self._owed.clear()
            self._inbox = queue.SimpleQueue()
        receipt = pb.Receipt(verdict="VERDICT_STALE", reason="The round was broken off.")
        for assignment in assignments.values():
            if not assignment.receipt.done():
                assignment.receipt.set_result(receipt)


def _take(take: Taker, client: str, answer: IO[bytes]) -> UpdateRefused | None:
    """Call `take` on an answer. It returns the error if the answer is refused."""
    try:
        take(client, answer)
    except (PayloadError, ComputationError) as refusal:
        error = UpdateRefused(str(refusal))
        # For the caller, what the aggregate raised. Its frames would hold the answer.
        error.__context__ = refusal.__cause__ and refusal.__cause__.with_traceback(None)
        return error
    return None


def _receipt_for(error: Exception | None) -> pb.Receipt:
    if isinstance(error, UpdateRefused):
        return pb.Receipt(verdict="VERDICT_REFUSED", reason=str(error))
    return pb.Receipt(verdict="VERDICT_TAKEN")
