"""An instruction from the server, or a node's reply to one."""

from __future__ import annotations

import numbers
import time
from typing import Any

from fedcontract.flower.app.constant import DEFAULT_TTL, SERVER_NODE_ID
from fedcontract.flower.app.error import Error
from fedcontract.flower.app.metadata import Metadata
from fedcontract.flower.app.records import RecordDict

_FORMS = (
    "An instruction is Message(content, dst_node_id, message_type, *, ttl=None, group_id=None). "
    "A reply is Message(content or error, *, reply_to, ttl=None)."
)


class Message:
    """Records or an error, with their metadata. The grid gives an instruction its id and its run.

    >>> instruction = Message(RecordDict(), 7, "query.count")
    >>> reply = Message(Error(100, "No data."), reply_to=instruction)
    >>> reply.metadata.src_node_id, reply.metadata.message_type, reply.has_error()
    (7, 'query.count', True)
    """

    # Whether the app has found out what the message holds, and so may be handling an error.
    _was_inspected = False

    def __init__(
        self,
        content: RecordDict | Error | None = None,
        dst_node_id: int | None = None,
        message_type: str | None = None,
        *,
        error: Error | None = None,
        ttl: float | None = None,
        group_id: str | None = None,
        reply_to: Message | None = None,
        metadata: Metadata | None = None,
    ) -> None:
        if (content is None) == (error is None):
            raise TypeError(f"A message has either content or an error. {_FORMS}")
        _check("content", content, RecordDict | Error, "a RecordDict")
        _check("error", error, Error, "an Error")
        _check("dst_node_id", dst_node_id, numbers.Integral, "an int")
        _check("ttl", ttl, numbers.Real, "a number")
        _check("group_id", group_id, str, "a str")
        body: Any = error if content is None else content
        self._body: RecordDict | Error = body
        match dst_node_id, message_type, group_id, reply_to, metadata:
            case None, None, None, None, Metadata() as given if ttl is None:
                self.metadata = given
            case None, None, None, Message() as instruction, None:
                self.metadata = _of_reply(instruction.metadata, ttl)
            case _, str(kind), _, None, None if dst_node_id is not None and self.has_content():
                self.metadata = Metadata(
                    run_id=0,
                    message_id="",
                    src_node_id=SERVER_NODE_ID,
                    dst_node_id=int(dst_node_id),
                    reply_to_message_id="",
                    group_id=group_id or "",
                    created_at=time.time(),
                    ttl=ttl or DEFAULT_TTL,
                    message_type=kind,
                )
            case _:
                raise TypeError(f"These arguments make no message. {_FORMS}")

    @property
    def content(self) -> RecordDict:
        """The records. It is a `ValueError` to read or set them if the message has an error."""
        if isinstance(self._body, Error):
            self._was_inspected = True
            raise ValueError(
                f"The message has no content but {self._body}. Ask has_content() first."
            )
        return self._body

    @content.setter
    def content(self, content: RecordDict) -> None:
        if self.has_error():
            raise ValueError("A message that has an error cannot be given content.")
        if not isinstance(content, RecordDict):
            raise TypeError(f"Expected a RecordDict as content but got {type(content).__name__}.")
        self._body = content

    @property
    def error(self) -> Error:
        """The error. It is a `ValueError` to read or set it if the message has content."""
        if not isinstance(self._body, Error):
            raise ValueError("The message has no error. Ask has_error() first.")
        self._was_inspected = True
        return self._body

    @error.setter
    def error(self, error: Error) -> None:
        if self.has_content():
            raise ValueError("A message that has content cannot be given an error.")
        if not isinstance(error, Error):
            raise TypeError(f"Expected an Error as error but got {type(error).__name__}.")
        self._body = error

    def has_content(self) -> bool:
        """Whether the message holds records."""
        return not self.has_error()

    def has_error(self) -> bool:
        """Whether the message holds an error."""
        self._was_inspected = True
        return isinstance(self._body, Error)

    def create_reply(self, content: RecordDict, ttl: float | None = None) -> Message:
        """The older spelling of `Message(content, reply_to=self)`."""
        return Message(content, reply_to=self, ttl=ttl)

    def create_error_reply(self, error: Error, ttl: float | None = None) -> Message:
        """The older spelling of `Message(error, reply_to=self)`."""
        return Message(error, reply_to=self, ttl=ttl)

    def _peek_error(self) -> Error | None:
        """The error, if there is one, for this package's code, whose looks are not the app's."""
        return self._body if isinstance(self._body, Error) else None

    def __repr__(self) -> str:
        name = "error" if self.has_error() else "content"
        return f"Message(metadata={self.metadata!r}, {name}={self._body!r})"


def _check(name: str, value: Any, kind: Any, expected: str) -> None:
    if value is not None and not isinstance(value, kind):
        raise TypeError(f"Expected {expected} as {name} but got {type(value).__name__}. {_FORMS}")


def _of_reply(instruction: Metadata, ttl: float | None) -> Metadata:
    now = time.time()
    left = instruction.created_at + instruction.ttl - now
    return Metadata(
        run_id=instruction.run_id,
        message_id="",
        src_node_id=instruction.dst_node_id,
        dst_node_id=instruction.src_node_id,
        reply_to_message_id=instruction.message_id,
        group_id=instruction.group_id,
        created_at=now,
        ttl=min(ttl or left, left),
        message_type=instruction.message_type,
    )
