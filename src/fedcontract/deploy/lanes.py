"""Running the tasks of different studies at once, and those of one study in turn."""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import attrs

from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy.participant import Participant

MOST_THREADS = 32
# A client that is away when a study ends is not told, so it keeps only those last heard from.
MOST_STUDIES = 64


@attrs.define(eq=False)
class _Lane:
    participant: Participant
    owed: pb.Task | None = None
    is_busy: bool = False


class Lanes:
    """A participant for each study. `do` runs one task, on some thread, and must not raise."""

    def __init__(
        self,
        new_participant: Callable[[pb.Study], Participant],
        do: Callable[[Participant, pb.Task], None],
    ) -> None:
        self._new_participant, self._do = new_participant, do
        self._lanes: dict[str, _Lane] = {}
        self._lock = threading.Lock()
        self._threads: ThreadPoolExecutor | None = None
        self._context = contextvars.copy_context()  # It has the functions of Python leaves.

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Run tasks within the block. Its end waits for those that have begun."""
        with ThreadPoolExecutor(MOST_THREADS, "fedcontract study") as self._threads:
            try:
                yield
            finally:
                with self._lock:
                    self._threads = None

    def put(self, task: pb.Task) -> None:
        """Take a task, in the place of any of its study's that has not begun."""
        with self._lock:
            lane = self._lanes.pop(task.study.id, None)
            if lane is None or lane.participant.study != task.study:
                lane = _Lane(self._new_participant(task.study))
            self._lanes[task.study.id], lane.owed = lane, task
            if len(self._lanes) > MOST_STUDIES:
                self._lanes.pop(next(iter(self._lanes))).owed = None
            if not lane.is_busy:
                self._start(lane)

    def close(self, study_id: str) -> Participant | None:
        """Forget a study, and return its participant if it had one."""
        with self._lock:
            if (lane := self._lanes.pop(study_id, None)) is None:
                return None
            lane.owed = None
            return lane.participant

    def _start(self, lane: _Lane) -> None:
        lane.is_busy = False
        if lane.owed is not None and self._threads is not None:
            self._threads.submit(self._context.copy().run, self._run, lane)
            lane.is_busy = True

    def _run(self, lane: _Lane) -> None:
        with self._lock:
            task, lane.owed = lane.owed if self._threads else None, None
        if task is not None:
            self._do(lane.participant, task)
        with self._lock:  # The next task joins the queue, so that no study keeps a thread.
            self._start(lane)
