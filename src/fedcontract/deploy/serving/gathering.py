"""One study's tasks: handing them out together, and waiting for the answers."""

from __future__ import annotations

import contextlib
import queue
import time
from collections.abc import Callable, Iterable, Mapping
from typing import IO

import attrs

from fedcontract.deploy import failures
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy.payloads import PayloadError
from fedcontract.deploy.serving.members import Members
from fedcontract.deploy.serving.study_record import StudyRecord
from fedcontract.deploy.serving.tasks import Answer, Assignment, Inbox, TaskQueue
from fedcontract.deploy.serving.turns import Turns
from fedcontract.executors.remote import Disconnected, Revoked, UpdateRefused, rule_of
from fedcontract.ir.failures import ComputationError
from fedcontract.safe_files import DiskError

# Waits are cut into these, so that absences are noticed and Ctrl-C works on every system.
TICK_SECONDS = 0.1

Taker = Callable[[str, IO[bytes]], None]


class Undecided(Exception):
    """A client's officer has yet to approve or reject the contract."""


def is_undecided(error: Exception) -> bool:
    """Whether a client has failed only because its officer has yet to decide."""
    return isinstance(error.__cause__, Undecided)


@attrs.define(kw_only=True, eq=False)
class Gatherer:
    """Hands out a study's tasks on one of the clients' data sets, and counts their bytes."""

    tasks: TaskQueue
    members: Members
    record: StudyRecord
    reading: pb.Reading
    deadline: float
    grace: float
    bytes_down: int = 0
    bytes_up: int = 0
    _turns: Turns = attrs.field(factory=Turns, init=False)

    def check_going(self) -> None:
        """Raise if the server is closed or the study is stopped, which ends every wait."""
        self.members.check_open()
        self.record.check_going()

    def gather(
        self, assignments: Mapping[str, Assignment], take: Taker = lambda *_: None
    ) -> dict[str, Exception]:
        """Give out tasks, and call `take` here on each answer as it comes. Returns who failed.

        `take` refuses an answer by raising, and must then have changed nothing.
        """
        waiting, failed, inbox = dict(assignments), dict[str, Exception](), Inbox()
        next_check = 0.0
        self.check_going()
        try:
            self.post(assignments, inbox, self.deadline)
            while waiting:
                self.check_going()
                if (now := time.monotonic()) >= next_check:
                    next_check = now + TICK_SECONDS
                    self.give_up_on_the_missing(waiting)
                with contextlib.suppress(queue.Empty):
                    client, _, answer = inbox.get(timeout=TICK_SECONDS)
                    if error := self.receive(client, waiting.pop(client), answer, take):
                        failed[client] = error
        finally:
            self.end(assignments)
        self.note_refusals(assignments, failed)
        return failed

    def post(self, assignments: Mapping[str, Assignment], inbox: Inbox, seconds: float) -> None:
        """Give out tasks, whose answers are due in the inbox within so many seconds."""
        now = time.monotonic()
        for assignment in assignments.values():
            assignment.inbox, assignment.posted_at, assignment.seconds = inbox, now, seconds
            assignment.turns = self._turns
            if self.record.study.id:
                assignment.task.study.CopyFrom(self.record.study)
            if self.reading.ByteSize():
                assignment.task.reading.CopyFrom(self.reading)
        self.tasks.post(assignments)

    def give_up_on_the_missing(self, waiting: Mapping[str, Assignment]) -> None:
        """Withdraw the tasks of clients that are gone or late, and put the reason in the inbox."""
        revoked, now = self.members.revoked(), time.monotonic()
        for client, assignment in waiting.items():
            away = self.members.seconds_away(client)
            is_late = now >= assignment.posted_at + assignment.seconds
            reason: Exception
            if client in revoked:
                reason = Revoked("Its certificate is revoked.")
            elif away > self.grace or (away and is_late):
                reason = Disconnected(f"It has not been connected for {away:.1f} s.")
            elif is_late:
                reason = failures.DeadlinePassed(f"It gave no answer in {assignment.seconds:g} s.")
            else:
                continue
            if self.tasks.withdraw(client, assignment.task.id):
                assignment.inbox.put((client, assignment, reason))

    def receive(
        self, client: str, assignment: Assignment, answer: Answer, take: Taker
    ) -> Exception | None:
        """Call `take` on an answer, and give the client its receipt. Returns its failure."""
        if isinstance(answer, DiskError):  # To leave the client out would give another result.
            raise answer
        error = answer if isinstance(answer, Exception) else _take(take, client, answer)
        assignment.receipt.set_result(_receipt_for(error))
        failure = None if error is None else failures.blamed(error)
        self._count(client, assignment.task, failure)
        return failure

    def note_refusals(self, asked: Iterable[str], failed: Mapping[str, Exception]) -> None:
        """Record, for the status, which of the clients that were just asked have refused."""
        refusals = {x: why for x, why in self.record.refusals.items() if x not in asked}
        for client, error in failed.items():
            if rule := rule_of(error):
                refusals[client] = failures.reason_for("", rule)
        self.record.refusals = refusals

    def end(self, assignments: Mapping[str, Assignment]) -> None:
        """Count the tasks' bytes, and withdraw those that have had no answer."""
        receipt = pb.Receipt(verdict="VERDICT_STALE", reason="The round was broken off.")
        for client, assignment in assignments.items():
            self.bytes_down += assignment.bytes_down
            self.bytes_up += assignment.bytes_up
            if not assignment.receipt.done():
                self.tasks.withdraw(client, assignment.task.id)
                assignment.receipt.set_result(receipt)

    def _count(self, client: str, task: pb.Task, error: Exception | None) -> None:
        if error is None:
            self.members.count(client, answers=int(not task.HasField("offer")))
        elif not is_undecided(error):
            self.members.record_incident(client, error, self.record)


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
