"""The tasks that clients owe, at most one for each study, and taking in each answer once."""

from __future__ import annotations

import collections
import queue
import secrets
import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import IO

import attrs

from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy.column_orders import Orders
from fedcontract.deploy.payloads import Payload
from fedcontract.deploy.serving.members import Members, NoticeQueue
from fedcontract.deploy.serving.turns import Turns
from fedcontract.executors.remote import UpdateRefused

# A client repeats an answer at once, so its receipt is wanted only while few others follow.
_ANSWERS_REMEMBERED = 16

Answer = IO[bytes] | Exception
Inbox = queue.SimpleQueue[tuple[str, "Assignment", Answer]]


@attrs.define(eq=False)
class Assignment:
    """A task, its payload, the most bytes that its answer may have, and that answer's receipt.

    `frozen` has the positions of each frozen value's buffers in the payload. The counts of bytes
    include what the client fetches for the task, such as its contract. The answer is due within
    `seconds` of `posted_at`.
    """

    task: pb.Task
    payload: Payload = attrs.field(factory=Payload)
    answer_limit: int = 0
    frozen: Mapping[int, range] = attrs.field(factory=dict)
    inbox: Inbox = attrs.field(init=False)
    turns: Turns = attrs.field(init=False)
    posted_at: float = attrs.field(init=False)
    seconds: float = attrs.field(init=False)
    receipt: Future[pb.Receipt] = attrs.field(factory=Future, init=False)
    bytes_down: int = attrs.field(default=0, init=False)
    bytes_up: int = attrs.field(default=0, init=False)

    def payload_without(self, held: Iterable[int]) -> Payload:
        """The payload for a client that has some of the frozen values."""
        left_out = {at for value in self.frozen.keys() & held for at in self.frozen[value]}
        return Payload([x for at, x in enumerate(self.payload.buffers) if at not in left_out])

    def names(self, sha256: str) -> bool:
        """Whether the task needs the file that has this hash."""
        task = self.task
        contracts = task.work.contract, task.advertise.contract, task.offer.contract
        return sha256 in (*contracts, task.reading.schema)


class TaskQueue:
    """The tasks that clients owe. Studies' threads post them, and request threads answer them."""

    def __init__(self, members: Members) -> None:
        self._members = members
        self._lock = threading.Lock()
        self._owed: dict[str, dict[str, Assignment]] = {}  # By client, and then by the task's id.
        self._answered: dict[str, collections.deque[str]] = collections.defaultdict(
            lambda: collections.deque(maxlen=_ANSWERS_REMEMBERED)
        )

    def post(self, assignments: Mapping[str, Assignment]) -> None:
        """Give each client its task. The answer will come to the assignment's inbox."""
        with self._lock:
            for client, assignment in assignments.items():
                assignment.task.id = secrets.token_hex(16)
                assignment.task.payload_bytes = assignment.payload.size
                assignment.task.gives_turns = True
                self._owed.setdefault(client, {})[assignment.task.id] = assignment
                self._members.tell(client, pb.Notice(task=assignment.task))

    def withdraw(self, client: str, task_id: str) -> Assignment | None:
        """Take a task back. The result is None if the client has answered it."""
        with self._lock:
            return self._remove(client, task_id)

    def connect(
        self, client: str, hello: pb.Hello, orders: Orders, certificate: bytes
    ) -> NoticeQueue:
        """Open a queue of notices to a client, starting with the tasks that it owes."""
        with self._lock:
            notices = self._members.connect(client, hello, orders, certificate)
            for assignment in self._owed.get(client, {}).values():
                self._members.tell(client, pb.Notice(task=assignment.task))
        return notices

    def owed(self, client: str, task_id: str) -> Assignment | None:
        """The task with this id, if the client owes it."""
        return self._owed.get(client, {}).get(task_id)

    def all_owed(self, client: str) -> list[Assignment]:
        """Every task that a client owes."""
        with self._lock:
            return list(self._owed.get(client, {}).values())

    def deliver(self, client: str, task_id: str, answer: Answer) -> pb.Receipt:
        """Hand in a client's answer, and wait until its study has accepted or refused it."""
        with self._lock:
            if (assignment := self._remove(client, task_id)) is not None:
                self._answered[client].append(task_id)
                assignment.inbox.put((client, assignment, answer))
        return self.reject(client, task_id) if assignment is None else assignment.receipt.result()

    def reject(self, client: str, task_id: str) -> pb.Receipt:
        """The receipt for an answer to a task that the client does not owe."""
        with self._lock:
            if task_id in self._answered.get(client, ()):
                reason = "The task has had its answer."
                return pb.Receipt(verdict="VERDICT_REPEATED", reason=reason)
        reason = "The update is for another round, or came after its deadline."
        self._members.record_incident(client, UpdateRefused(reason))
        return pb.Receipt(verdict="VERDICT_STALE", reason=reason)

    def _remove(self, client: str, task_id: str) -> Assignment | None:
        assignment = self._owed.get(client, {}).pop(task_id, None)
        if not self._owed.get(client):
            self._owed.pop(client, None)
        return assignment
