"""Lending a pool's workers to threads that each call a function."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from typing import Any

import ray

from fedcontract.executors.lending import Runner
from fedcontract.executors.ray.dispatch import Dispatcher
from fedcontract.executors.ray.errors import ATTEMPTS, LostError
from fedcontract.executors.ray.pool import POLL_SECONDS, Member
from fedcontract.executors.ray.store import StoredCode
from fedcontract.ir.failures import WorkerDied


class Lender:
    """Knows which workers are busy. The pool is touched only by the holder of `turn`."""

    def __init__(self, dispatcher: Dispatcher, turn: threading.Lock) -> None:
        self._dispatcher, self._pool = dispatcher, dispatcher.pool
        self._turn, self._busy = threading.Condition(turn), set[Member]()

    def runner(self, function: Callable[..., Any]) -> Runner:
        """What `LendsWorkers.runner` returns."""
        with self._turn:
            self._pool.check_open()
            self._pool.drop_outdated()
            self._pool.resize_if_due()
            return functools.partial(self._run, self._dispatcher.stored(function))

    def _run(
        self, code: StoredCode, arguments: Sequence[Any], seed: int, cancelled: Callable[[], bool]
    ) -> Any:
        for _ in range(ATTEMPTS):
            worker = self._take(cancelled)
            try:
                return self._run_on(worker, (code, arguments, seed), cancelled)
            except LostError as error:
                reason = str(error)
            if _is_alive(worker.node):  # The call is not to blame if the machine is lost.
                break
        raise WorkerDied(f"The worker that ran it died. {reason}")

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

    def _run_on(self, worker: Member, given: Sequence[Any], cancelled: Callable[[], bool]) -> Any:
        try:
            call = worker.handle.call.remote(*given)
            while not (is_over := ray.wait([call], timeout=POLL_SECONDS)[0]) and not cancelled():
                pass
            with self._turn:
                if not is_over:
                    self._pool.drop(worker)
                    raise CancelledError
                return self._pool.answer(worker, call)
        finally:
            with self._turn:
                self._busy.discard(worker)
                self._turn.notify()


def _is_alive(machine: str) -> bool:
    return any(node["Alive"] for node in ray.nodes() if node["NodeID"] == machine)
