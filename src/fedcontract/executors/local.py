"""The default executor: chunks of clients on this machine's threads."""

from __future__ import annotations

import collections
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from fedcontract.executors.compiling import CompilingExecutor
from fedcontract.executors.stages import StageResult, StageWork


class LocalExecutor(CompilingExecutor):
    """Runs each chunk of clients as one graph call, on `workers` threads: by default, one a core.

    With `fuse=False` it runs the same plan client by client and step by step.
    """

    def __init__(self, *, workers: int | None = None, fuse: bool = True) -> None:
        if workers is not None and workers < 1:
            raise ValueError(f"workers must be at least 1, but is {workers}.")
        self._workers = workers or _usable_cores()
        self._fuse = fuse
        self._pool = ThreadPoolExecutor(self._workers, thread_name_prefix="fedcontract")

    def run_stage(self, work: StageWork) -> StageResult:
        return work.merge(self._results(work))

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _results(self, work: StageWork) -> Iterator[StageResult]:
        # Only a few chunks are under way at a time, so memory does not grow with the cohort.
        running: collections.deque[Future[StageResult]] = collections.deque()
        try:
            for chunk in work.chunks():
                running.append(self._pool.submit(chunk.run, fuse=self._fuse))
                if len(running) > 2 * self._workers:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            for future in running:
                future.cancel()


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
