"""Warm worker processes for the stages that have Python leaves."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from fedcontract.executors import code_cache
from fedcontract.executors.stages import StageResult, StageWork
from fedcontract.executors.workers import shipping, worker
from fedcontract.executors.workers.processes import WorkerError, WorkerProcess
from fedcontract.executors.workers.reloads import Reloads
from fedcontract.executors.workers.shipping import Shipment
from fedcontract.ir import forks
from fedcontract.ir.failures import ComputationError, WorkerDied


class WorkerPool:
    """Lends a worker process to each thread that runs a chunk, starting one if none is idle."""

    def __init__(self) -> None:
        self._idle: list[WorkerProcess] = []
        self._last_sent = weakref.WeakKeyDictionary[WorkerProcess, weakref.ref[Shipment]]()
        self._lock, self._reloads = forks.Lock(), Reloads()
        # Few users close the default executor, so this also runs when it is dropped, and at exit.
        self.close = weakref.finalize(self, _stop, self._idle)
        forks.renew_in_child(self, lambda pool: pool._idle.clear())

    def drop_outdated(self) -> None:
        """End the idle workers if a module has been loaded again."""
        with self._lock:
            if self._reloads.have_happened():
                _stop(self._idle)

    def run(
        self, shipment: Shipment, chunk: StageWork, cancelled: Callable[[], bool]
    ) -> StageResult:
        """Run some clients of the shipment's stage in a worker, and wait for their result."""
        call = shipping.run, chunk.client_ids, chunk.inputs
        result: StageResult = self._in_worker(shipment, call, cancelled, lambda: _task(chunk))
        return result

    def call(
        self, shipment: Shipment, arguments: Sequence[Any], seed: int, cancelled: Callable[[], bool]
    ) -> Any:
        """Call the shipment's function in a worker, and wait for its result."""
        call = shipping.call, arguments, seed
        return self._in_worker(shipment, call, cancelled, lambda: "that ran it")

    def _in_worker(
        self,
        shipment: Shipment,
        call: Sequence[Any],
        cancelled: Callable[[], bool],
        describe: Callable[[], str],
    ) -> Any:
        try:
            process = self._take() or WorkerProcess(cancelled)
        except WorkerError as error:
            raise ComputationError(
                f"A worker process {error}\n  A ReferenceExecutor needs no worker."
            ) from None
        try:
            self._prepare(process, shipment, cancelled)
            result = process.call(cancelled, *call)
        except BaseException as error:
            has_died = not process.is_alive
            process.kill()
            if isinstance(error, WorkerError):
                kind = WorkerDied if has_died else ComputationError
                raise kind(f"The worker process {describe()} {error}") from None
            raise
        with self._lock:
            self._idle.append(process)
        return result

    def _take(self) -> WorkerProcess | None:
        with self._lock:
            while self._idle:
                if (process := self._idle.pop()).is_alive:
                    return process
                process.kill()
        return None

    def _prepare(
        self, process: WorkerProcess, shipment: Shipment, cancelled: Callable[[], bool]
    ) -> None:
        """Send the broadcasts once a call, and the stage and frozen arrays only if they are new."""
        if self._last_sent.get(process) != weakref.ref(shipment):
            claim, _, arrays = shipment.broadcasts
            has_code, held = process.call(cancelled, shipping.announce, shipment.code.digest, claim)
            for name in arrays.keys() - held:  # One at a time, since the worker copies each.
                process.call(cancelled, shipping.keep, claim, {name: arrays[name]})
            process.call(cancelled, shipping.receive, shipment.for_worker(has_code=has_code))
            self._last_sent[process] = weakref.ref(shipment)


def _task(chunk: StageWork) -> str:
    names = dict.fromkeys(leaf.name for leaf in code_cache.python_leaves(chunk.stage.step))
    clients = "client" if len(chunk.client_ids) == 1 else "clients"
    return f"that ran {', '.join(names)} for {clients} {', '.join(map(repr, chunk.client_ids))}"


def _stop(processes: list[WorkerProcess]) -> None:
    for process in processes:
        process.dismiss()
    while processes:
        processes.pop().kill(after=worker.EXIT_SECONDS)
