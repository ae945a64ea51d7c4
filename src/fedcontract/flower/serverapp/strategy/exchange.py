"""One exchange of a round, and the nodes that fail in it, whatever the strategy does with them."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import time
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

import attrs

from fedcontract.executors.remote import UpdateRefused
from fedcontract.flower.app import Message
from fedcontract.flower.common.logger import logger
from fedcontract.flower.grid import Grid
from fedcontract.flower.training import Training, failure_of
from fedcontract.simulation.history import Failure

_Aggregate = TypeVar("_Aggregate")

# A strategy may wrap others in any way, and the innermost must still reach the run's `Result`.
_current = contextvars.ContextVar["Exchange | None"]("exchange", default=None)


@attrs.define
class Exchange:
    """Sends a round's messages for training or for evaluation, and notes what becomes of each.

    `lost_reason` says why the strategy could make no model, if it has said so.
    """

    grid: Grid
    server_round: int
    timeout: float | None
    in_evaluation: bool
    asked: int = 0
    failures: list[Failure] = attrs.field(factory=list)
    lost_reason: str | None = None
    started: float = attrs.field(factory=time.perf_counter)
    _faulty: set[tuple[int, str]] = attrs.field(factory=set)

    @property
    def usable(self) -> int:
        """The number of replies that were neither errors nor refused."""
        return max(0, self.asked - len(self.failures))

    def run(
        self,
        messages: Iterable[Message],
        aggregate: Callable[[int, Iterable[Message]], _Aggregate],
        *,
        as_stream: bool = False,
    ) -> _Aggregate:
        """Send the messages, and give the replies to `aggregate`."""
        replies = self._replies(list(messages), as_stream and isinstance(self.grid, Grid))
        del messages
        token = _current.set(self)
        try:
            with contextlib.closing(replies):
                aggregated = aggregate(self.server_round, replies if as_stream else list(replies))
                collections.deque(replies, maxlen=0)  # What a strategy leaves unread counts too.
                return aggregated
        finally:
            _current.reset(token)

    def name_of(self, node_id: int) -> str:
        """What failures call a node."""
        return self.grid.name_of(node_id) if isinstance(self.grid, Grid) else str(node_id)

    def note(self, node_id: int, error_type: str, message: str) -> None:
        """Note a failure that the server has found."""
        node = self.name_of(node_id)
        failure = Failure(node, self.server_round, error_type, message, "", self.in_evaluation)
        self.failures.append(failure)

    def is_first_fault(self, reply: Message) -> bool:
        """Count a reply as faulty, and say whether it had not been before."""
        key = reply.metadata.src_node_id, reply.metadata.reply_to_message_id
        is_first = key not in self._faulty
        self._faulty.add(key)
        return is_first

    def _replies(self, messages: list[Message], as_stream: bool) -> Generator[Message, None, None]:
        self.asked = len(messages)
        awaited = collections.Counter(message.metadata.dst_node_id for message in messages)
        send = self.grid.stream if as_stream else self.grid.send_and_receive
        replies = send(messages, timeout=self.timeout)
        del messages
        for reply in replies:
            awaited[reply.metadata.src_node_id] -= 1
            if reply.has_error() and self.is_first_fault(reply):
                self._note_error(reply)
            yield reply
            del reply  # Or it would be held while the next one arrives.
        there = set(self.grid.get_node_ids()) if +awaited else set()
        for node_id in awaited.elements():
            if node_id in there:
                self.note(node_id, "TimeoutError", f"No reply came within {self.timeout} s.")
            else:
                self.note(node_id, "LookupError", "No reply came, and no such node is connected.")

    def _note_error(self, reply: Message) -> None:
        error, node = reply.error, self.name_of(reply.metadata.src_node_id)
        failure = failure_of(error, node, self.server_round)
        self.failures.append(attrs.evolve(failure, in_evaluation=self.in_evaluation))
        if error.failure is None:
            logger.warning("Node %s answers with error %s: %s", node, error.code, failure.message)


def sender_of(reply: Message) -> str:
    """The name of a reply's node if `start` is running, and otherwise its id."""
    exchange, node_id = _current.get(), reply.metadata.src_node_id
    return str(node_id) if exchange is None else exchange.name_of(node_id)


def refuse(server_round: int, reply: Message, reason: str) -> None:
    """Log that a reply is left out, and put that in the `Result` if `start` is running."""
    if (exchange := _current.get()) is not None:
        if not exchange.is_first_fault(reply):  # A subclass may have the replies checked twice.
            return
        exchange.note(reply.metadata.src_node_id, UpdateRefused.__name__, reason)
    else:
        Training.current().note_refusal(reply, reason)
    logger.warning(
        "Round %d refuses the reply of node %s: %s", server_round, sender_of(reply), reason
    )


def note_no_replies() -> None:
    """Note that a round has no usable reply. `start` can tell that by itself."""
    if _current.get() is None:
        Training.current().had_no_replies = True


def lose_round(server_round: int, reason: str) -> None:
    """Log why a round gives no model. If that happens in every round, `start` raises."""
    if (exchange := _current.get()) is not None:
        exchange.lost_reason = reason
    else:
        Training.current().note_lost_round(reason)
    logger.warning("Round %d keeps the old model: %s.", server_round, reason)
