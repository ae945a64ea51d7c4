"""The inside of a worker process: it runs the calls that come in on its standard input.

Each pipe carries a series of pickles. A request is the frames of a packed call. A reply is a `Kind`
with the frames of the result, or with the text of a traceback or of what the call printed.
"""

from __future__ import annotations

import contextlib
import enum
import faulthandler
import io
import os
import pickle
import queue
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import IO, Any, NoReturn

from fedcontract.executors.pickling import Frames, Packer, unpack

EXIT_SECONDS = 3.0
READY = b"fedcontract worker ready\n"

_is_serving = False


class Kind(enum.Enum):
    """What a reply is."""

    RETURN, RAISE, STDOUT, STDERR = range(4)


def send(pipe: IO[bytes], message: Any) -> None:
    """Write one message. With this protocol, large arrays go to the pipe without a copy."""
    pickle.dump(message, pipe, protocol=5)
    pipe.flush()


def receive(pipe: IO[bytes]) -> Iterator[Any]:
    """Read messages until the other end of the pipe is closed, even in the middle of one."""
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(pipe)


def is_worker() -> bool:
    """Whether this process is a worker."""
    return _is_serving


def serve() -> None:
    """Answer calls until the process that started this one closes the pipe, or dies."""
    global _is_serving
    _is_serving = True
    requests, replies = _take_over_streams()
    faulthandler.enable(2, all_threads=False)
    sys.breakpointhook = _refuse_breakpoint
    calls = queue.SimpleQueue[Frames | None]()
    threading.Thread(target=_listen, args=(requests, calls), daemon=True).start()
    while (call := calls.get()) is not None:
        answer = _answer(call)
        sys.stdout.flush()
        sys.stderr.flush()
        replies.send(*answer)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__


def _answer(call: Frames) -> tuple[Kind, Frames]:
    try:
        function, arguments = unpack(call)
        return Kind.RETURN, Packer().pack(function(*arguments))
    except Exception:
        return Kind.RAISE, [traceback.format_exc().encode(errors="backslashreplace")]


def _listen(requests: IO[bytes], calls: queue.SimpleQueue[Frames | None]) -> None:
    for call in receive(requests):
        calls.put(call)
    calls.put(None)
    time.sleep(EXIT_SECONDS)
    os._exit(1)  # A call is still running, and nobody waits for it.


class _Replies:
    """The pipe to the caller, which a function's own threads may print to as well."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self._pipe, self._lock, self.owner = pipe, threading.RLock(), os.getpid()

    def send(self, kind: Kind, frames: Frames) -> None:
        with self._lock:
            send(self._pipe, (kind, frames))


class _Forwarded(io.RawIOBase):
    """A stream whose text the caller prints, so that it also reaches a notebook's cell."""

    def __init__(self, replies: _Replies, kind: Kind) -> None:
        self._replies, self._kind = replies, kind

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 2

    def write(self, data: Any) -> int:
        if os.getpid() != self._replies.owner:  # A data loader's child would garble the messages.
            return os.write(2, data)
        self._replies.send(self._kind, [bytes(data)])
        return len(data)


def _take_over_streams() -> tuple[IO[bytes], _Replies]:
    """Move the two pipes out of reach of the user's code."""
    sys.stdout.flush()
    requests, pipe = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    pipe.write(READY)
    pipe.flush()
    replies = _Replies(pipe)
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(
            io.BufferedWriter(_Forwarded(replies, kind)),
            "utf-8",
            "backslashreplace",
            newline="\n",
            line_buffering=True,
        )
        for kind in (Kind.STDOUT, Kind.STDERR)
    )
    return requests, replies


def _refuse_breakpoint(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "A worker process has no terminal for breakpoint(). Debug on a ReferenceExecutor."
    )
