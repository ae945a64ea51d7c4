"""The server's end of one `Ask`, between gRPC's thread and the thread that works on it."""

from __future__ import annotations

import itertools
import queue
import threading
from collections.abc import Callable, Iterator
from typing import IO

from fedcontract.deploy import analysts_pb2 as pb
from fedcontract.deploy import payloads
from fedcontract.deploy.payloads import Payload, PayloadError
from fedcontract.deploy.serving.study_record import StudyStopped

# A shorter wait is not worth a line in a notebook.
_TICK_SECONDS = 0.5
_IN_MEMORY_BYTES = 2**20


class Dialogue:
    """A question that is being answered. gRPC's thread reads `replies`, and calls `cancel`."""

    def __init__(self, requests: Iterator[pb.Request], chunk_bytes: int) -> None:
        self._requests, self._chunk_bytes = requests, chunk_bytes
        self._outbox = queue.SimpleQueue[Iterator[pb.Reply] | None]()
        self._unread = b""
        self._lock, self._flag = threading.Lock(), threading.Event()
        self._waiting_for: Callable[[], str] = str
        self.is_cancelled = False

    def question(self) -> pb.Question:
        """The first request."""
        return next(self._requests, pb.Request()).question

    def read(self, size: int) -> IO[bytes]:
        """The next bytes of the question's data, as a file."""
        return payloads.spool(self._chunks(size), size, _IN_MEMORY_BYTES)

    def before_repeat(self) -> None:
        """Wait until the analyst has accounted for another attempt at a round."""
        self._outbox.put(iter([pb.Reply(repeat={})]))
        if not next(self._requests, pb.Request()).HasField("go_on"):
            raise StudyStopped("The round had to start again, and the analyst did not agree.")

    def follow(self, flag: threading.Event, waiting_for: Callable[[], str]) -> None:
        """From now on, have `cancel` set this flag, and tell the analyst of these waits."""
        with self._lock:
            self._flag, self._waiting_for = flag, waiting_for
            if self.is_cancelled:
                flag.set()

    def answer(self, answer: pb.Answer, payload: Payload) -> None:
        """Send the last replies."""
        answer.payload_bytes = payload.size
        data = (pb.Reply(data=chunk) for chunk in payload.chunks(self._chunk_bytes))
        self._outbox.put(itertools.chain([pb.Reply(answer=answer)], data))
        self._outbox.put(None)

    def cancel(self) -> None:
        """Give up the question."""
        with self._lock:
            self.is_cancelled = True
            self._flag.set()
        self._outbox.put(None)

    def replies(self) -> Iterator[pb.Reply | None]:
        """What to send. While there is nothing, it gives None now and then."""
        told = ""
        while True:
            try:
                replies = self._outbox.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                before, told = told, self._waiting_for()
                yield None if told == before else pb.Reply(waiting=told)
                continue
            if replies is None:
                return
            yield from replies

    def _chunks(self, size: int) -> Iterator[bytes]:
        while size:
            if not (data := self._unread or next(self._requests, pb.Request()).data):
                raise PayloadError("The data ends before its stated size.")
            chunk, self._unread = data[:size], data[size:]
            size -= len(chunk)
            yield chunk
