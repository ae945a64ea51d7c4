"""A worker process, as the process that starts it sees it.

It is a plain subprocess. The pools of `multiprocessing` run the user's script again, and those of
`loky` start two resource trackers, which stay when the pool is closed.
"""

from __future__ import annotations

import collections
import contextlib
import math
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import IO, Any

from fedcontract.executors.pickling import Frames, Packer, unpack
from fedcontract.executors.workers import worker
from fedcontract.executors.workers.worker import Kind
from fedcontract.ir import forks

START_SECONDS = 60.0

# The caller decides what an interrupt stops, even one that comes during the worker's imports.
_PROGRAM = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = sys.argv[1:]; "
    f"from {worker.__name__} import serve; serve()"
)
_THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
)
_POLL_SECONDS = 0.1
_LAST_LINES = 20
_CRASH = ("Fatal Python error", "Windows fatal exception")


class WorkerError(Exception):
    """A worker has failed. The message completes a sentence that starts "The worker process"."""


class WorkerProcess:
    """Runs one call at a time. A wait raises `CancelledError` once `cancelled()` is true."""

    def __init__(self, cancelled: Callable[[], bool]) -> None:
        command, pipe = [sys.executable, "-c", _PROGRAM, *map(str, sys.path)], subprocess.PIPE
        try:
            self._process = subprocess.Popen(
                command,
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                env=os.environ | repeatable_settings(),
            )
        except OSError as error:
            raise WorkerError(f"could not start: {error}") from error
        forks.renew_in_child(self, WorkerProcess._close_inherited_pipes)
        self._replies = queue.SimpleQueue[tuple[Kind, Frames]]()
        self._last_output = collections.deque[str](maxlen=_LAST_LINES)
        self._readers = [
            threading.Thread(target=read, args=(stream,), name="fedcontract-pipe", daemon=True)
            for read, stream in (
                (self._read_replies, self._process.stdout),
                (self._read_errors, self._process.stderr),
            )
        ]
        for reader in self._readers:
            reader.start()
        try:
            self._receive(cancelled, "could not start", time.monotonic() + START_SECONDS)
        except BaseException:
            self.kill()
            raise

    @property
    def is_alive(self) -> bool:
        """Whether the process still runs."""
        return self._process.poll() is None

    def call(self, cancelled: Callable[[], bool], function: Callable[..., Any], *args: Any) -> Any:
        """Call a function in the worker, and return its result. What it prints is printed here."""
        assert self._process.stdin is not None
        request = Packer().pack((function, args))
        self._last_output.clear()
        with contextlib.suppress(OSError):  # It has died, and the wait finds out why.
            worker.send(self._process.stdin, request)
        while True:
            kind, frames = self._receive(cancelled, "died")
            if kind == Kind.RETURN:
                return unpack(frames)
            text = frames[0].decode(errors="replace")
            if kind == Kind.RAISE:
                raise WorkerError(f"failed:\n{text.rstrip()}")
            print(text, end="", file=sys.stdout if kind == Kind.STDOUT else sys.stderr)

    def dismiss(self) -> None:
        """Tell the worker to exit."""
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):
            self._process.stdin.close()

    def kill(self, *, after: float = 0.0) -> None:
        """End the process, unless it exits within so many seconds, and wait until it is gone."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(after)
        self._process.kill()
        self._process.wait()
        self.dismiss()

    def _close_inherited_pipes(self) -> None:
        """In a forked process: close the pipes, or the worker would never see them end."""
        pipes: Any = self._process.stdin, self._process.stdout, self._process.stderr
        for pipe in pipes:
            pipe.raw.close()  # A thread of the parent's may have held the buffer's lock.
        self._process.poll()  # It finds no such child, and so will not warn of one.

    def _receive(
        self, cancelled: Callable[[], bool], failure: str, deadline: float = math.inf
    ) -> tuple[Kind, Frames]:
        while not cancelled():
            with contextlib.suppress(queue.Empty):
                return self._replies.get(timeout=_POLL_SECONDS)
            if not self.is_alive:
                raise WorkerError(
                    f"{failure}: {_exit_reason(self._process.returncode)}.{self._output_tail()}"
                )
            if time.monotonic() > deadline:
                self.kill()
                raise WorkerError(f"{failure} within {START_SECONDS:g} s.{self._output_tail()}")
        raise CancelledError

    def _output_tail(self) -> str:
        for reader in self._readers:
            reader.join(1.0)  # A child of the worker may keep the pipe open.
        return "".join(f"\n    {line}" for line in list(self._last_output))

    def _read_replies(self, pipe: IO[bytes]) -> None:
        with pipe:
            # Python may print while it starts.
            if any(line.endswith(worker.READY) for line in pipe):
                self._replies.put((Kind.RETURN, []))
                for message in worker.receive(pipe):
                    self._replies.put(message)

    def _read_errors(self, pipe: IO[bytes]) -> None:
        room = math.inf
        with pipe:
            for line in pipe:
                text = line.decode(errors="replace").rstrip()
                # The stack of a crash begins with the line that is to blame.
                room = _LAST_LINES if text.startswith(_CRASH) else room
                if text and (room > 0 or not self._last_output):
                    self._last_output.append(text[:200])
                    room = room - 1 if room > 0 else math.inf
                with contextlib.suppress(OSError, ValueError):  # A full pipe would stop the worker.
                    print(f"{text}\n", end="", file=sys.stderr)


def repeatable_settings(threads: int = 1) -> dict[str, str]:
    """Variables that fix the order of a worker's sums and sets, unless the user has set them."""
    limit = os.environ.get("OMP_NUM_THREADS", str(threads)).partition(",")[0]
    defaults = {"PYTHONHASHSEED": "0", **dict.fromkeys(_THREAD_LIMITS, limit)}
    return {name: os.environ.get(name, value) for name, value in defaults.items()}


def _exit_reason(code: int) -> str:
    if code >= 0:
        return f"it exited with code {code}"
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    return f"it was ended by {name}" + ", as happens when memory runs out" * (name == "SIGKILL")
