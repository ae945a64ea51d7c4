"""Lending a pool's workers to threads that each run one client."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError

import ray

from fedcontract.compiler.plan import ClientStage
from fedcontract.executors.ray.actor import Job
from fedcontract.executors.ray.dispatch import Dispatcher
from fedcontract.executors.ray.errors import ATTEMPTS, LostError
from fedcontract.executors.ray.pool import POLL_SECONDS, Member
from fedcontract.executors.ray.store import Values
from fedcontract.executors.single_clients import ClientRunner
from fedcontract.executors.stages import StageResult, StageWork
from fedcontract.ir.failures import WorkerDied


class Lender:
    """Knows which workers are busy. The pool is touched only by the holder of `turn`."""

    def __init__(self, dispatcher: Dispatcher, turn: threading.Lock) -> None:
        self._dispatcher, self._pool = dispatcher, dispatcher.pool
        self._turn, self._busy = threading.Condition(turn), set[Member]()

    def runner(self, stage: ClientStage) -> ClientRunner:
        """What `RunsSingleClients.client_runner` returns."""
        with self._turn:
            self._pool.check_open()
            self._pool.drop_outdated()
            self._pool.resize_if_due()
            code, jobs = self._dispatcher.stored(stage), list[Job]()

        def run(work: StageWork, cancelled: Callable[[], bool]) -> StageResult:
            with self._turn:
                if not jobs:
                    broadcasts = Values.of(stage, work.broadcasts, self._dispatcher.frozen)
                    jobs.append(Job(code, ray.put(broadcasts)))
            for _ in range(ATTEMPTS):
                worker = self._take(cancelled)
                try:
                    return self._run_on(worker, jobs[0], work, cancelled)
                except LostError as error:
                    reason = str(error)
                if _is_alive(worker.node):  # A client is not to blame if the machine is lost.
                    break
            raise WorkerDied(f"The worker that ran client {work.client_ids[0]!r} died. {reason}")

        return run

    def _take(self, cancelled: Callable[[], bool]) -> Member:
        with self._turn:
            while not cancelled():
                self._pool.check_open()
                self._pool.resize_if_due()
                if idle := [x for x in self._pool.ready_workers() if x not in self._busy]:
                    self._busy.add(idle[0])
                    return idle[0]
                self._turn.wait(POLL_SECONDS)
        raise CancelledError

    def _run_on(
        self, worker: Member, job: Job, work: StageWork, cancelled: Callable[[], bool]
    ) -> StageResult:
        try:
            call = worker.handle.run_client.remote(job, work.client_ids, work.inputs)
            while not (is_over := ray.wait([call], timeout=POLL_SECONDS)[0]) and not cancelled():
                pass
            with self._turn:
                if not is_over:
                    self._pool.drop(worker)
                    raise CancelledError
                result: StageResult = self._pool.answer(worker, call)
            return result
        finally:
            with self._turn:
                self._busy.discard(worker)
                self._turn.notify()


def _is_alive(machine: str) -> bool:
    return any(node["Alive"] for node in ray.nodes() if node["NodeID"] == machine)
