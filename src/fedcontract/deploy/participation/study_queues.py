"""Running the tasks of different studies at once, and those of one study in turn."""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import attrs

from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy.participation.participant import Participant

MOST_THREADS = 32
# A client that is away when a study ends is not told, so it keeps only those last heard from.
MOST_STUDIES = 64


@attrs.define(eq=False)
class _Queue:
    participant: Participant
    owed: pb.Task | None = None
    is_busy: bool = False


class StudyQueues:
    """A participant for each study. `do` runs one task, on some thread, and must not raise."""

    def __init__(
        self,
        new_participant: Callable[[pb.Study], Participant],
        do: Callable[[Participant, pb.Task], None],
    ) -> None:
        self._new_participant, self._do = new_participant, do
        self._queues: dict[str, _Queue] = {}
        self._lock = threading.Lock()
        self._threads: ThreadPoolExecutor | None = None
        self._variables = contextvars.copy_context()  # It has the functions of Python leaves.

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Run tasks within the block. Its end waits for those that have begun, except on Ctrl-C."""
        threads = self._threads = ThreadPoolExecutor(MOST_THREADS, "fedcontract study")
        is_interrupted = False
        try:
            yield
        except KeyboardInterrupt:
            is_interrupted = True
            raise
        finally:
            with self._lock:
                self._threads = None
            threads.shutdown(wait=not is_interrupted)

    def put(self, task: pb.Task) -> None:
        """Take a task, in the place of any of its study's that has not begun."""
        with self._lock:
            queue = self._queues.pop(task.study.id, None)
            if queue is None or queue.participant.study != task.study:
                queue = _Queue(self._new_participant(task.study))
            self._queues[task.study.id], queue.owed = queue, task
            if len(self._queues) > MOST_STUDIES:
                self._queues.pop(next(iter(self._queues))).owed = None
            if not queue.is_busy:
                self._start(queue)

    def close(self, study_id: str) -> Participant | None:
        """Forget a study, and return its participant if it had one."""
        with self._lock:
            if (queue := self._queues.pop(study_id, None)) is None:
                return None
            queue.owed = None
            return queue.participant

    def _start(self, queue: _Queue) -> None:
        queue.is_busy = False
        if queue.owed is not None and self._threads is not None:
            self._threads.submit(self._variables.copy().run, self._run, queue)
            queue.is_busy = True

    def _run(self, queue: _Queue) -> None:
        with self._lock:
            task, queue.owed = queue.owed if self._threads else None, None
        if task is not None:
            self._do(queue.participant, task)
        with self._lock:  # The next task joins the queue, so that no study keeps a thread.
            self._start(queue)
