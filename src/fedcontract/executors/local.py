"""The default executor: chunks of clients on this machine's threads, or its processes."""

from __future__ import annotations

import collections
import contextvars
import functools
import math
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from fedcontract.compiler.plan import Plan
from fedcontract.compiler.profiling import note
from fedcontract.executors.compiling import CompilingExecutor
from fedcontract.executors.stages import StageResult, StageWork, chunk_size
from fedcontract.executors.workers import shipping, worker
from fedcontract.executors.workers.pool import WorkerPool
from fedcontract.fusion.backend import backend_of
from fedcontract.ir import forks


class LocalExecutor(CompilingExecutor):
    """Runs each chunk of clients as one graph call, on `workers` threads: by default, one a core.

    With `fuse=False` it runs the same plan client by client and step by step. A stage with a
    `python_computation` runs in as many processes, which last until `close`. A stage of JAX leaves
    trains many clients at once with `vmap` if `vectorize`: by default, on an accelerator.
    """

    def __init__(
        self, *, workers: int | None = None, fuse: bool = True, vectorize: bool | None = None
    ) -> None:
        if workers is not None and workers < 1:
            raise ValueError(f"workers must be at least 1, but is {workers}.")
        self._workers = workers or usable_cores()
        self._fuse = fuse
        self._vectorize = vectorize if fuse else False
        self._processes = WorkerPool()
        self._is_closed = False
        self._make_threads()
        forks.renew_in_child(self, LocalExecutor._make_threads)

    def run_stage(self, work: StageWork) -> StageResult:
        if (result := self._run_vectorized(work)) is not None:
            return result
        if "python" not in work.stage.step.leaf_kinds:
            return self._run_on_threads(work)
        if worker.is_worker():  # A module that runs a stage on import would start workers for ever.
            return work.merge(chunk.run() for chunk in work.chunks())
        note("not fused: it has a Python leaf, and so runs in worker processes")
        self._processes.drop_outdated()
        ended = threading.Event()
        run = functools.partial(
            self._processes.run,
            shipping.Shipment.of(work),
            cancelled=lambda: ended.is_set() or self._is_closed,
        )
        try:
            return work.merge(self._results(work, run))
        finally:
            ended.set()  # After an error or an interrupt, this stops the chunks that still run.

    def close(self) -> None:
        self._is_closed = True
        self._threads.shutdown(cancel_futures=True)
        self._processes.close()

    def _run_vectorized(self, work: StageWork) -> StageResult | None:
        """Run all clients at once if their backend can: by default, only on an accelerator."""
        if self._vectorize is False or len(kinds := work.stage.step.leaf_kinds) != 1:
            return None
        backend = backend_of(*kinds)
        if (vectorizer := backend.vectorizer()) is None:
            return None
        is_wanted = self._vectorize or backend.device_name() not in ("CPU", None)
        return work.run_fused([vectorizer]) if is_wanted else None

    def _run_on_threads(self, work: StageWork) -> StageResult:
        clients = max(1, len(work.client_ids))
        chunks = math.ceil(clients / chunk_size(clients))
        limits = [backend_of(kind).divide_threads(chunks) for kind in work.stage.step.leaf_kinds]

        def run(chunk: StageWork) -> StageResult:
            for limit in limits:
                limit()
            return chunk.run(fuse=self._fuse)

        return work.merge(self._results(work, run))

    def _make_threads(self) -> None:
        self._threads = ThreadPoolExecutor(self._workers, thread_name_prefix="fedcontract")
        if self._is_closed:
            self._threads.shutdown()

    def _results(
        self, work: StageWork, run: Callable[[StageWork], StageResult]
    ) -> Iterator[StageResult]:
        # Only a few chunks are under way at a time, so memory does not grow with the cohort.
        running: collections.deque[Future[StageResult]] = collections.deque()
        try:
            for chunk in work.chunks():
                # The caller's context has its profile, and the notebook cell to print to.
                running.append(self._threads.submit(contextvars.copy_context().run, run, chunk))
                if len(running) > 2 * self._workers:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            for future in running:
                future.cancel()


def device_of(plan: Plan) -> str:
    """Where this process runs the clients' leaves, as far as their backends say."""
    kinds = sorted({kind for stage in plan.stages for kind in stage.step.leaf_kinds})
    names = [backend_of(kind).device_name() for kind in kinds]
    return " and ".join(dict.fromkeys(filter(None, names))) or "CPU"


def usable_cores() -> int:
    """How many cores this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
