"""The nodes of a run, virtual or on their own machines. Both APIs reach them through a `Fleet`."""

from __future__ import annotations

import abc
import collections
import contextlib
import functools
import math
import queue
import threading
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from pathlib import Path

import attrs

from fedcontract.fingerprints.settings import Settings
from fedcontract.flower.failures import ClientFailure, Expired
from fedcontract.flower.wire.envelopes import NOTHING, Envelope, Parcel

# Replies wait for their turn until there are so many bytes of them, and so many for each worker.
_WAITING_BYTES, _WAITING_FOR_A_WORKER = 2**30, 4
_TICK_SECONDS = 0.1  # Windows lets no Ctrl-C into a wait.


@attrs.frozen(eq=False)
class Call:
    """A call of a node's `method`, which is "message" or one of a classic client's methods.

    The node fails if its own work takes more than `timeout` seconds, or if no reply has come by
    the `time.monotonic` of `expires_at`.
    """

    node: str
    method: str
    envelope: Envelope
    server_round: int = 0
    timeout: float | None = None
    expires_at: float = math.inf


Reply = Envelope | ClientFailure
# Starts a call without waiting, and later gives its outcome to `settle`.
Starter = Callable[[Call, Future[Reply]], None]


class _Pending(Future[Reply]):
    """The future of a call. A reply that comes after the call has expired is not taken."""

    def __init__(self, start: Starter, call: Call) -> None:
        super().__init__()
        self.start, self.call = start, call
        self._claiming, self._is_in_time = threading.Lock(), False

    @property
    def has_expired(self) -> bool:
        return time.monotonic() > self.call.expires_at

    def claim(self) -> bool:
        with self._claiming:
            if not (self.running() or self.done()) and self.set_running_or_notify_cancel():
                self._is_in_time = not self.has_expired
            return self._is_in_time

    def set_result(self, result: Reply) -> None:
        if not self.claim():
            expired = Expired("The message's ttl ended before its reply came.")
            result = ClientFailure.of(self.call.node, self.call.server_round, expired)
        super().set_result(result)


class Fleet(abc.ABC):
    """Runs calls on nodes. A node runs one call at a time, in the order in which they were sent.

    A call is given up on if its future is done before its reply: if it is cancelled, or expires.
    """

    run_id = 0

    def __init__(self) -> None:
        # By node: its calls in order, of which the first is under way.
        self._lines: dict[str, collections.deque[_Pending]] = {}
        self._sending, self._is_watching = threading.Lock(), False

    @abc.abstractmethod
    def nodes(self) -> Mapping[int, str]:
        """The name of each node that is there now, by its node id."""

    @abc.abstractmethod
    def starter(self) -> Starter:
        """What starts the calls of one exchange. They may share the work of sending a model."""

    def most_nodes(self) -> int | None:
        """The number of nodes that there can ever be, if that is known."""
        return None

    def workers(self) -> int | None:
        """How many calls can run at once, or None if each node has a machine of its own."""
        return None

    @property
    def is_idle(self) -> bool:
        """Whether no call is under way."""
        return not self._lines

    def sender(self) -> Callable[[Call], Future[Reply]]:
        """A function that sends the calls of one exchange, and does not wait for their replies."""
        return functools.partial(self._send, self.starter())

    def run(
        self, calls: Sequence[Call], deadline: float = math.inf
    ) -> Generator[tuple[int, Reply], None, None]:
        """The position and the reply of each call that ends before the `time.monotonic` deadline.

        Replies come in the order of the calls, so that sums repeat bit for bit. They overtake a
        slow one only if too many bytes wait for it. No node starts while that many are waiting.
        """
        send, ended = self.sender(), queue.SimpleQueue[int]()
        running: dict[int, Future[Reply]] = {}
        ready: dict[int, Reply] = {}
        sent = due = waiting_bytes = 0
        try:
            while sent < len(calls) or running or ready:
                workers, left = self.workers(), deadline - time.monotonic()
                while not ended.empty():
                    at = ended.get()
                    ready[at] = running.pop(at).result()
                    waiting_bytes += _size(ready[at])
                is_full = waiting_bytes > _WAITING_BYTES
                is_full &= len(ready) > _WAITING_FOR_A_WORKER * (workers or 0)
                room = len(calls) if workers is None else 2 * workers
                while sent < len(calls) and len(running) < room and not is_full and left > 0:
                    running[sent] = send(calls[sent])
                    running[sent].add_done_callback(functools.partial(_note, ended, sent))
                    sent += 1
                while due < sent and due not in running and due not in ready:
                    due += 1
                if due in ready or (ready and (is_full or left <= 0)):
                    at = due if due in ready else min(ready)
                    waiting_bytes -= _size(ready[at])
                    yield at, ready.pop(at)
                elif left <= 0:
                    # A call that cannot be cancelled has just ended, and its node's state counts.
                    kept = [at for at in reversed(running) if not running[at].cancel()]
                    yield from ((at, running[at].result()) for at in reversed(kept))
                    return
                elif running:
                    with contextlib.suppress(queue.Empty):
                        ended.put(ended.get(timeout=min(left, _TICK_SECONDS)))
        finally:
            for future in reversed(running.values()):
                future.cancel()

    def settings(self) -> Settings:
        """For a checkpoint: what the nodes run, as far as the server knows it."""
        return {}

    def snapshot(self, folder: Path) -> tuple[dict[str, int], dict[str, Parcel]]:
        """For a folder's checkpoint: the fleet's counters, and each node's state that it holds."""
        return {}, {}

    def restore(self, counters: Mapping[str, int], states: Mapping[str, Parcel]) -> None:  # noqa: B027
        """Restore the counters and states that `snapshot` gave."""

    def _send(self, start: Starter, call: Call) -> Future[Reply]:
        future = _Pending(start, call)
        with self._sending:
            line = self._lines.setdefault(call.node, collections.deque())
            line.append(future)
            is_first = len(line) == 1
            if call.expires_at < math.inf and not self._is_watching:
                self._is_watching = True
                threading.Thread(target=self._watch, name="fedcontract-expiry", daemon=True).start()
        if is_first:
            self._begin(future)
        return future

    def _begin(self, future: _Pending) -> None:
        try:
            future.start(future.call, future)
        except Exception as error:  # In a callback it would be lost, and the call would never end.
            settle(future, error)
        future.add_done_callback(functools.partial(self._advance, future.call.node))

    def _advance(self, node: str, _: object) -> None:
        with self._sending:
            line = self._lines[node]
            line.popleft()
            while line and line[0].done():
                line.popleft()
            if not line:
                del self._lines[node]
                return
            following = line[0]
        self._begin(following)

    def _watch(self) -> None:
        while self._give_up_on_the_expired():
            time.sleep(_TICK_SECONDS)

    def _give_up_on_the_expired(self) -> bool:
        """Settle each call that has expired, and say whether there were any calls to watch."""
        with self._sending:
            pending = [future for line in self._lines.values() for future in line]
            self._is_watching = bool(pending)
        for future in reversed(pending):
            if future.has_expired and not future.claim():
                settle(future, NOTHING)
        return bool(pending)


def claim(future: Future[Reply]) -> bool:
    """Whether a call's reply is in time. If so, the call can no longer be given up on.

    A node's new state must be kept only then, so that it counts exactly if its reply does.
    """
    return isinstance(future, _Pending) and future.claim()


def settle(future: Future[Reply], outcome: Reply | BaseException) -> None:
    """Give a call its reply, unless it was given up on. Any other exception ends the whole run."""
    claim(future)
    with contextlib.suppress(InvalidStateError):
        if isinstance(outcome, Reply):
            future.set_result(outcome)
        else:
            future.set_exception(outcome)


def _note(ended: queue.SimpleQueue[int], position: int, _: object) -> None:
    ended.put(position)


def _size(reply: Reply) -> int:
    return reply.size if isinstance(reply, Envelope) else 0
