"""Moving payloads between a server and its clients."""

from __future__ import annotations

import errno
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, TypeVar

from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy import payloads
from fedcontract.deploy.payloads import Payload
from fedcontract.deploy.protocol import SMALL_BYTES
from fedcontract.deploy.serving.site_pool import SitePool
from fedcontract.deploy.serving.tasks import Assignment
from fedcontract.safe_files import DiskError

# gRPC makes several copies of a chunk, and any number of slow downloads may run at once.
_SLOW_CHUNK_BYTES = 2**15

_Result = TypeVar("_Result")
_Note = Callable[[int], None]


class Transfers:
    """Sends and receives payloads, and counts their bytes. Each method returns when that is done.

    A large one waits for its turn. An allocator keeps what a thread has freed, so only a few
    threads send whole chunks. The extra transfers that slow links let in have smaller ones.
    """

    def __init__(self, pool: SitePool) -> None:
        self._members, self._tasks = pool.members, pool.tasks
        self._chunk_bytes = pool.limits.chunk_bytes
        # It starts a thread only if none is idle, and the turns limit how many are busy.
        self._movers = ThreadPoolExecutor(sys.maxsize, thread_name_prefix="fedcontract-transfer")

    def close(self) -> None:
        """End the threads, once the server has stopped."""
        self._movers.shutdown()

    def send(
        self,
        client: str,
        assignment: Assignment | None,
        payload: Payload,
        send: Callable[[pb.Chunk], None],
        is_wanted: Callable[[], bool],
    ) -> bool:
        """Send a payload for as long as it is wanted, and return whether all of it went.

        It has no `assignment` if it is a contract that no task needs yet.
        """

        def move(note: _Note, chunk_bytes: int) -> bool:
            for data in payload.chunks(chunk_bytes):
                if not is_wanted():
                    return False
                self._members.count(client, down=len(data))
                if assignment is not None:
                    assignment.bytes_down += len(data)
                send(pb.Chunk(data=data))
                note(len(data))
            return True

        if assignment is None:
            return move(_ignore, self._chunk_bytes)
        return self._run(move, payload.size, client, assignment) is True

    def receive(
        self,
        client: str,
        assignment: Assignment,
        size: int,
        pieces: Iterator[pb.Piece],
        context: Any,
    ) -> IO[bytes] | pb.Receipt:
        """The file of an answer that should have this size, or a receipt if its task has ended."""

        def move(note: _Note, _: int) -> IO[bytes] | pb.Receipt:
            def data_of(piece: pb.Piece) -> bytes:
                note(len(data := piece.data))
                return data

            if self._tasks.owed(client, assignment.task.id) is None:
                return self._tasks.reject(client, assignment.task.id)
            if is_large := size > SMALL_BYTES:
                context.send_initial_metadata(())  # The client has waited for this.
            answer = payloads.spool(map(data_of, pieces), size, 1 if is_large else SMALL_BYTES)
            self._members.count(client, up=answer.tell())
            assignment.bytes_up += answer.tell()
            return answer

        return self._run(move, size, client, assignment)

    def _run(
        self, move: Callable[[_Note, int], _Result], size: int, client: str, assignment: Assignment
    ) -> _Result | pb.Receipt:
        """Run a transfer. If the disk fails it, that is the task's answer, which ends its call."""
        try:
            if size <= SMALL_BYTES:
                return move(_ignore, self._chunk_bytes)
            with assignment.turns.taken(size) as (note, is_extra):
                if is_extra:
                    return move(note, min(self._chunk_bytes, _SLOW_CHUNK_BYTES))
                return self._movers.submit(move, note, self._chunk_bytes).result()
        except DiskError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):  # Other transfers will close files.
                raise
            return self._tasks.deliver(client, assignment.task.id, error)


def _ignore(moved: int) -> None:
    """A transfer that takes no turn need not report its bytes."""
