"""The grid of a run: messages as the calls of a `Fleet`."""

from __future__ import annotations

import contextlib
import copy
import math
import os
import time
import uuid
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Future

import attrs

from fedcontract.executors.remote import Disconnected, Revoked, UpdateRefused
from fedcontract.flower.app import Error, Message, Metadata, RecordDict
from fedcontract.flower.app.constant import DEFAULT_TTL, SERVER_NODE_ID, ErrorCode, MessageType
from fedcontract.flower.checkpoints.folder import RunFolder
from fedcontract.flower.client.node import RunConfigChanged
from fedcontract.flower.common.logger import logger
from fedcontract.flower.failures import ClientFailure, Expired, LoadError
from fedcontract.flower.fleet import Call, Fleet, Reply
from fedcontract.flower.grid import Grid, Run
from fedcontract.flower.training import Training, is_for_training
from fedcontract.flower.wire.messages import decode_reply, encode_message
from fedcontract.ir.failures import WorkerDied
from fedcontract.simulation.history import Failure

_CODES = {
    LoadError.__name__: ErrorCode.LOAD_CLIENT_APP_EXCEPTION,
    Expired.__name__: ErrorCode.MESSAGE_UNAVAILABLE,
    Disconnected.__name__: ErrorCode.NODE_UNAVAILABLE,
    Revoked.__name__: ErrorCode.NODE_UNAVAILABLE,
    WorkerDied.__name__: ErrorCode.CLIENT_APP_CRASHED,
    RunConfigChanged.__name__: ErrorCode.UNKNOWN,
    UpdateRefused.__name__: ErrorCode.UNKNOWN,
}
_MOST_LOGGED = 5
# An app is waiting for nodes if it has asked for them so often and so long, and has spent no more
# than so much processor time between two questions.
_MANY_POLLS, _LONG_SECONDS, _IDLE_SECONDS = 3, 10.0, 0.005


@attrs.frozen(eq=False)
class _Sent:
    """A call, and its message without the content."""

    call: Call
    instruction: Message

    @property
    def is_training(self) -> bool:
        return is_for_training(self.instruction.metadata.message_type)


class FleetGrid(Grid):
    """Replies come in the order of their messages. A node that fails gives an error reply."""

    def __init__(
        self,
        fleet: Fleet,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        allow_changes: Collection[str] = (),
    ) -> None:
        self.fleet = fleet
        self.checkpoint_dir, self.allow_changes = checkpoint_dir, allow_changes
        self.checkpoints: RunFolder | None = None  # `Strategy.start` saves its rounds here.
        self.training = Training()
        self._names: dict[int, str] = {}  # A site that is away may be back in time.
        self._pushed: dict[str, tuple[_Sent, Future[Reply]]] = {}
        self._polling = _Polling()

    @property
    def run(self) -> Run:
        return Run(self.fleet.run_id)

    def get_node_ids(self) -> list[int]:
        self._names |= (nodes := self.fleet.nodes())
        is_simulated = self.fleet.workers() is not None
        if self._pushed or not self.fleet.is_idle:  # Another thread may be running a round.
            self._polling = _Polling()
        elif is_simulated and self._polling.is_endless():
            raise ValueError(
                f"The app keeps waiting for more nodes, but the simulation has {len(nodes)}, and "
                "all of them are there. Run it with more nodes."
            )
        return list(nodes)

    def name_of(self, node_id: int) -> str:
        return self._names.get(node_id, str(node_id))

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        if not (sent := self._addressed(messages)):
            return []
        send, ids = self.fleet.sender(), [x.instruction.metadata.message_id for x in sent]
        self._pushed |= {key: (x, send(x.call)) for key, x in zip(ids, sent, strict=True)}
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        if isinstance(message_ids, str):
            raise TypeError(f"Expected a list of message ids but got {message_ids!r}.")
        self._polling, replies = _Polling(), []
        for key in list(message_ids):
            if (pushed := self._pushed.get(key)) is None:
                replies.append(self._unknown(key))
            elif pushed[1].done() and self._pushed.pop(key, None) is pushed:  # Threads may race.
                replies.append(self._received(pushed[0], pushed[1].result(), is_logged=True))
        return replies

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return list(self.stream(messages, timeout=timeout))

    def stream(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterator[Message]:
        if not (sent := self._addressed(messages)):
            return
        del messages
        late, seconds = dict(enumerate(sent)), math.inf if timeout is None else timeout
        replies = self.fleet.run([x.call for x in sent], time.monotonic() + seconds)
        failed = 0
        with contextlib.closing(replies):
            for position, reply in replies:
                failed += isinstance(reply, ClientFailure)
                yield self._received(late.pop(position), reply, is_logged=failed <= _MOST_LOGGED)
        if failed > _MOST_LOGGED:
            logger.warning("%d more nodes failed.", failed - _MOST_LOGGED)
        if late:
            names = [x.call.node for x in late.values()]
            logger.warning("No reply came within %g s from the nodes %.200s.", seconds, names)
        for call in (x.call for x in late.values() if x.is_training):
            cause = "TimeoutError", f"No reply came within {timeout} s."
            self.training.note_failure(Failure(call.node, call.server_round, *cause, ""))

    def note_unpulled(self) -> None:
        """Take in the replies that have come and were never pulled, so that no failure is mute."""
        done = [(x, future.result()) for x, future in list(self._pushed.values()) if future.done()]
        failed = 0
        for sent, reply in done:
            failed += isinstance(reply, ClientFailure)
            self._received(sent, reply, is_logged=failed <= _MOST_LOGGED)

    def _received(self, sent: _Sent, reply: Reply, *, is_logged: bool) -> Message:
        message = _reply_to(sent, reply, is_logged=is_logged)
        if sent.is_training:
            self.training.note_reply(message, sent.call.node, sent.call.server_round)
        return message

    def _check_possible(self, count: int) -> None:
        if (most := self.fleet.most_nodes()) is not None and most < count:
            raise ValueError(
                f"The strategy waits for {count} nodes, but the run has {most}. Run it with more, "
                "or lower min_available_nodes, min_train_nodes and min_evaluate_nodes."
            )

    def _unknown(self, message_id: str) -> Message:
        """The reply to a pull of a message that was never pushed, or has had its reply."""
        ids = self.fleet.run_id, message_id, SERVER_NODE_ID, SERVER_NODE_ID, "", ""
        metadata = Metadata(*ids, time.time(), DEFAULT_TTL, MessageType.SYSTEM)
        error = Error(ErrorCode.MESSAGE_UNAVAILABLE, "No message with this id awaits its reply.")
        return Message(error, reply_to=Message(RecordDict(), metadata=metadata))

    def _addressed(self, messages: Iterable[Message]) -> list[_Sent]:
        """Give each message its id, and make its call. One to an unknown node is dropped."""
        self._polling, sent = _Polling(), []
        self._names |= self.fleet.nodes()
        for message in list(messages):
            if not isinstance(message, Message):
                raise TypeError(f"Expected a Message but got {type(message).__name__}.")
            metadata = message.metadata
            if metadata.reply_to_message_id or not message.has_content():
                raise ValueError("A reply cannot be sent to a node. Make a new Message.")
            if (node := self._names.get(metadata.dst_node_id)) is None:
                logger.error("A message is dropped: there is no node %s.", metadata.dst_node_id)
                continue
            metadata.run_id, metadata.src_node_id = self.fleet.run_id, SERVER_NODE_ID
            metadata.message_id = uuid.uuid4().hex
            left = metadata.created_at + metadata.ttl - time.time()
            call = Call(
                node,
                "message",
                encode_message(message),
                _round_of(message),
                expires_at=time.monotonic() + left,
            )
            sent.append(_Sent(call, Message(RecordDict(), metadata=copy.copy(metadata))))
        if self.checkpoints is not None:
            self.checkpoints.check_sending(x.instruction.metadata for x in sent)
        if any(x.is_training for x in sent):
            self.training.note_sending()
        return sent


@attrs.define
class _Polling:
    """Tells whether an app does nothing but ask which nodes there are."""

    _count: int = 0
    _since: float = 0.0
    _processor_time: float = -math.inf

    def is_endless(self) -> bool:
        if time.thread_time() - self._processor_time > _IDLE_SECONDS:
            self._count, self._since = 0, time.monotonic()
        self._count, self._processor_time = self._count + 1, time.thread_time()
        return self._count > _MANY_POLLS and time.monotonic() - self._since > _LONG_SECONDS


def _round_of(message: Message) -> int:
    """The round that a message names in a config or as its group, or else 0."""
    named = (x.get("server-round") for x in message.content.config_records.values())
    group = message.metadata.group_id
    by_group = int(group) if group.isdecimal() and len(group) < 10 else 0
    return next((number for number in named if isinstance(number, int)), by_group)


def _reply_to(sent: _Sent, reply: Reply, *, is_logged: bool) -> Message:
    call = sent.call
    if not isinstance(reply, ClientFailure):
        try:
            return decode_reply(reply, sent.instruction)
        except ValueError as error:
            reply = ClientFailure.of(call.node, call.server_round, UpdateRefused(error))
    record = reply.record
    reason = f"Node {record.client_id} failed. {record.error_type}: {record.message}"
    if is_logged:
        logger.warning("%s", reason)
    code = _CODES.get(record.error_type, ErrorCode.CLIENT_APP_RAISED_EXCEPTION)
    error_reply = Error(code, f"{reason}\n{record.traceback}".rstrip(), failure=record)
    return Message(error_reply, reply_to=sent.instruction)
