"""An analyst's line to the server: questions and answers, over a connection that may break."""

from __future__ import annotations

import atexit
import contextlib
import io
import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import IO, Any, TypeVar

import grpc

from fedcontract.deploy import analysts_pb2 as pb
from fedcontract.deploy import payloads
from fedcontract.deploy.connection import Connection, Withdrawn
from fedcontract.deploy.credentials import Credentials
from fedcontract.deploy.payloads import Payload
from fedcontract.deploy.protocol import Limits
from fedcontract.escaping import printable
from fedcontract.ir import forks

SERVICE = pb.DESCRIPTOR.services_by_name["Analysis"]
KEY_BYTES = 16

_IN_MEMORY_BYTES = 2**26
_TELLING_SECONDS = 2.0
# After a longer silence, the connection may have died unnoticed.
_TRUSTED_SECONDS = 1.0
_NO_DATA = Payload()

_log = logging.getLogger("fedcontract")
_Result = TypeVar("_Result")


class _CutOff(Exception):
    """The connection broke when the server may already have had the question."""


class Link:
    """Asks a server the questions of one study. It is thread-safe."""

    def __init__(
        self,
        address: str,
        credentials: Credentials | None,
        study: pb.Study,
        limits: Limits,
        patience: float | None,
    ) -> None:
        self.address, self.limits, self._study = address, limits, study
        self._connection = Connection(address, credentials, None, limits, patience, service=SERVICE)
        self._pid, self._has_asked, self._heard_at = os.getpid(), False, 0.0
        self.known_sites = frozenset[str]()
        atexit.register(self.close)

    @property
    def is_closed(self) -> bool:
        """Whether `close` has been called."""
        return self._connection.stop.is_set()

    def greet(self) -> str:
        """Reach the server, and return the name under which it knows the analyst."""

        def attempt() -> str:
            try:
                return printable(self._connection.call("Greet", pb.Nothing()).analyst)
            except grpc.RpcError as error:
                if error.code() is grpc.StatusCode.UNIMPLEMENTED:
                    raise ConnectionError(
                        f"The server at {self.address} runs a study of its own, and takes no "
                        "analysts.\n  For those, start fedcontract serve with no MODULE:NAME."
                    ) from None
                raise

        return self._retrying(attempt)

    def ask(
        self,
        question: pb.Question,
        payload: Payload = _NO_DATA,
        before_repeat: Callable[[], None] = lambda: None,
    ) -> tuple[pb.Answer, IO[bytes]]:
        """The answer and its data. After a break, any question but a call is asked again."""
        is_call = question.HasField("call")
        if is_call and time.monotonic() - self._heard_at > _TRUSTED_SECONDS:
            self.greet()
        question.study.CopyFrom(self._study)
        question.study.expects.ids.extend(self.known_sites)
        question.payload_bytes, self._has_asked = payload.size, True
        while True:
            try:
                return self._retrying(lambda: self._attempt(question, payload, before_repeat))
            except _CutOff as error:
                self._heard_at = 0.0
                if is_call:
                    raise ConnectionError(
                        f"The connection to {self.address} broke during a call: {error}\n"
                        "  The call is given up. Sites may have run it and spent their budgets on "
                        "it, so it is not repeated unless you call again."
                    ) from None

    def tell(self, question: pb.Question) -> None:
        """Send a question whose loss does no harm, once, and ignore the answer."""
        question.study.CopyFrom(self._study)
        self._has_asked, requests = True, iter([pb.Request(question=question)])
        with contextlib.suppress(grpc.RpcError, ValueError):  # The latter is for a closed channel.
            list(self._connection.call("Ask", requests, _TELLING_SECONDS))

    def close(self) -> None:
        """End the study and the connection. A server that cannot be told will end it in time."""
        if self.is_closed or os.getpid() != self._pid:
            return
        atexit.unregister(self.close)
        try:
            if self._has_asked:
                self.tell(pb.Question(close={}))
        finally:
            self._connection.close()

    def _retrying(self, attempt: Callable[[], _Result]) -> _Result:
        forks.check_process(self._pid, "this connection")
        try:
            result = self._connection.retrying(attempt)
        except Withdrawn:
            raise RuntimeError("The connection is closed. Call fc.deploy.connect again.") from None
        self._heard_at = time.monotonic()
        return result

    def _attempt(
        self, question: pb.Question, payload: Payload, before_repeat: Callable[[], None]
    ) -> tuple[pb.Answer, IO[bytes]]:
        later = queue.SimpleQueue[pb.Request | None]()

        def requests() -> Iterator[pb.Request]:
            yield pb.Request(question=question)
            yield from (pb.Request(data=x) for x in payload.chunks(self.limits.chunk_bytes))
            yield from iter(later.get, None)

        stream, is_heard = Future[Any](), False
        try:
            # If Ctrl-C struck while gRPC starts a call, nothing could cancel that call.
            threading.Thread(target=self._start, args=(requests(), stream), daemon=True).start()
            for reply in (replies := stream.result()):
                is_heard = True
                if reply.HasField("answer"):
                    return reply.answer, self._data(reply.answer, replies)
                if reply.HasField("repeat"):
                    before_repeat()
                    later.put(pb.Request(go_on={}))
                elif reply.waiting:
                    _log.warning("The server is waiting for %s", printable(reply.waiting))
            raise ConnectionError(f"The server at {self.address} gave no answer.")
        except grpc.RpcError as error:
            may_have_run = question.HasField("call") and not _is_unsent(error)
            if self.is_closed or not (is_heard or may_have_run):
                raise
            raise _CutOff(self._connection.reason_to_retry(error)) from None
        finally:
            stream.add_done_callback(lambda done: done.exception() or done.result().cancel())
            later.put(None)

    def _start(self, requests: Iterator[pb.Request], stream: Future[Any]) -> None:
        try:
            stream.set_result(self._connection.call("Ask", requests))
        except Exception as error:
            stream.set_exception(error)

    def _data(self, answer: pb.Answer, replies: Iterator[pb.Reply]) -> IO[bytes]:
        if not answer.payload_bytes:
            return io.BytesIO()
        payloads.check_size(answer.payload_bytes, self.limits.max_payload_bytes)
        return payloads.spool((x.data for x in replies), answer.payload_bytes, _IN_MEMORY_BYTES)


def _is_unsent(error: Any) -> bool:
    return bool((error.details() or "").startswith("failed to connect"))
