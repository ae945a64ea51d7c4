"""The default executor: chunks of clients on this machine's threads, or its processes."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from fedcontract.compiler.plan import Plan
from fedcontract.compiler.profiling import note
from fedcontract.executors.compiling import CompilingExecutor
from fedcontract.executors.lending import LendsWorkers, Runner
from fedcontract.executors.scheduling import piece_size, results_in_order
from fedcontract.executors.stages import StageResult, StageWork
from fedcontract.executors.workers import shipping, worker
from fedcontract.executors.workers.pool import WorkerPool
from fedcontract.fusion.backend import backend_of
from fedcontract.fusion.cores import usable_cores
from fedcontract.ir import forks


class LocalExecutor(CompilingExecutor, LendsWorkers):
    """Runs each chunk of clients as one graph call, on `workers` threads: by default, one a core.

    With `fuse=False` it runs the same plan client by client and step by step. A stage with a
    `python_computation` runs in as many processes, which last until `close`. A stage of JAX or
    PyTorch leaves trains many clients at once if `vectorize`: by default, on an accelerator.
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
            return self._merged(work, piece_size(work, self._workers), run)
        finally:
            ended.set()  # After an error or an interrupt, this stops the chunks that still run.

    @property
    def is_on_this_machine(self) -> bool:
        return True

    def worker_count(self) -> int:
        return self._workers

    def runner(self, function: Callable[..., Any]) -> Runner:
        if worker.is_worker():  # As in `run_stage`.
            return lambda arguments, *_: function(*arguments)
        self._processes.drop_outdated()
        return functools.partial(self._processes.call, shipping.Shipment.of_function(function))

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
        chunks = max(1, math.ceil(len(work.client_ids) / work.chunk_size))
        limits = [backend_of(kind).divide_threads(chunks) for kind in work.stage.step.leaf_kinds]

        def run(chunk: StageWork) -> StageResult:
            for limit in limits:
                limit()
            return chunk.run(fuse=self._fuse)

        return self._merged(work, work.chunk_size, run)

    def _make_threads(self) -> None:
        self._threads = ThreadPoolExecutor(self._workers, thread_name_prefix="fedcontract")
        if self._is_closed:
            self._threads.shutdown()

    def _merged(
        self, work: StageWork, size: int, run: Callable[[StageWork], StageResult]
    ) -> StageResult:
        def start(chunk: StageWork) -> Future[StageResult]:
            # The caller's context has its profile, and the notebook cell to print to.
            return self._threads.submit(contextvars.copy_context().run, run, chunk)

        # If the merge fails, its traceback would keep the rest of the chunks going.
        with contextlib.closing(results_in_order(work, size, start, self._workers)) as results:
            return work.merge(results)


def device_of(plan: Plan) -> str:
    """Where this process runs the clients' leaves, as far as their backends say."""
    kinds = sorted({kind for stage in plan.stages for kind in stage.step.leaf_kinds})
    names = [backend_of(kind).device_name() for kind in kinds]
    return " and ".join(dict.fromkeys(filter(None, names))) or "CPU"
