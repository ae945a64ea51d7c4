"""Running a stage on a pool: in pieces, whose results are merged as the local executor would."""

from __future__ import annotations

import collections
import logging
import math
import time
import weakref
from collections.abc import Sequence
from typing import Any

import ray

from fedcontract.compiler.plan import Block, ClientStage
from fedcontract.executors import code_cache
from fedcontract.executors.frozen_cache import FrozenCache
from fedcontract.executors.interface import Invocation
from fedcontract.executors.lazy_data import Deferred
from fedcontract.executors.ray import store
from fedcontract.executors.ray.actor import Job, Receipt
from fedcontract.executors.ray.errors import ATTEMPTS, LostError
from fedcontract.executors.ray.pool import POLL_SECONDS, Member, Pool
from fedcontract.executors.ray.store import StoredArray, StoredCode, StoredColumn, Values
from fedcontract.executors.stages import StageResult, StageWork
from fedcontract.ir.failures import ClientError
from fedcontract.types.parts import PerClient
from fedcontract.types.source import explain

# More pieces even out the workers' loads, and fewer leave the server less to merge.
_PIECES_PER_WORKER = 4
# A piece costs Ray about ten milliseconds, so a stage that has been quick gets one for each worker.
_QUICK_SECONDS = 0.5

_log = logging.getLogger("fedcontract")


class Dispatcher:
    """Sends work to a pool. Code, sources of data and frozen arrays are each stored once."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.frozen = FrozenCache[StoredArray]()
        self._code = weakref.WeakKeyDictionary[code_cache.Code, StoredCode]()
        self._sources: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._seconds_a_client = weakref.WeakKeyDictionary[ClientStage, float]()

    def run_block(self, block: Block, values: Sequence[Any], invocation: Invocation) -> Any:
        """The results of the server's steps, given the values of `block.free`."""
        ids, key = invocation.client_ids, invocation.noise_key
        given = Values.of(block, values, self.frozen)
        return self.pool.ask_server("run_block", self.stored(block), given, ids, key)

    def run_stage(self, work: StageWork) -> StageResult:
        """The result of a stage, whose outputs stay in the cluster."""
        count, start = max(1, len(work.client_ids)), time.monotonic()
        expected = count * self._seconds_a_client.get(work.stage, math.inf)
        pieces = 1 if expected < _QUICK_SECONDS else _PIECES_PER_WORKER
        result = _StageRun(self, work, pieces).finish()
        self._seconds_a_client[work.stage] = (time.monotonic() - start) / count
        return result

    def stored(self, code: code_cache.Code) -> StoredCode:
        """A stage or block as a worker gets it. It is stored again if its variables change."""
        if (known := self._code.get(code)) and not known.has_python:
            return known
        packed = code_cache.pack(code)
        if known is None or known.digest != packed.digest:
            self._code[code] = StoredCode(store.put(packed), packed.digest, packed.has_python)
        return self._code[code]

    def sendable(self, part: Any) -> Any:
        """A client's input as a worker gets it. For lazy data, that is where to find it."""
        if not isinstance(part, Deferred):
            return part
        source = part.data.source
        if source not in self._sources:
            try:
                self._sources[source] = store.put_for_reuse(source)
            except Exception as error:  # Pickling runs the user's code, and fails in many ways.
                self._sources[source] = None
                _log.warning(
                    "The clients' data cannot go to Ray's workers, so this process reads it and "
                    "sends the examples of each round. %s: %s",
                    type(error).__name__,
                    error,
                )
        reference = self._sources[source]
        return part.opened() if reference is None else part.reading(reference)


class _StageRun:
    """One stage under way. A piece's results die with its worker, and are then made again."""

    def __init__(self, dispatcher: Dispatcher, work: StageWork, pieces_per_worker: int) -> None:
        self._dispatcher, self._pool, self._work = dispatcher, dispatcher.pool, work
        broadcasts = Values.of(work.stage, work.broadcasts, dispatcher.frozen)
        self._job = Job(dispatcher.stored(work.stage), ray.put(broadcasts))
        self._pool.resize_if_due()
        count = len(work.client_ids)
        self._chunk_size = work.chunk_size
        share = math.ceil(count / self._chunk_size) / (pieces_per_worker * self._pool.size)
        # With a power of two, each piece is one subtree of the merge. A single turn must be even.
        chunks = math.ceil(share) if pieces_per_worker == 1 else 2 ** (int(share).bit_length() - 1)
        self._size = self._chunk_size * max(1, int(chunks))
        self._starts = range(0, count, self._size)
        self._waiting = collections.deque(self._starts)
        self._running: dict[Member, tuple[int, Any]] = {}
        self._done: dict[int, tuple[Member, Receipt]] = {}
        self._losses = collections.Counter[int]()

    def finish(self) -> StageResult:
        """Run every piece, and have the server merge them."""
        attempts = 0
        while True:
            with self._pool.dropping_on_interrupt(self._running):
                self._run_pieces()
            receipts = [self._done[start][1] for start in self._starts]
            try:
                subtrees = [receipt.subtrees for receipt in receipts]
                totals = self._pool.ask_server("merge", self._job, subtrees)
            except LostError as error:
                if (attempts := attempts + 1) == ATTEMPTS:
                    raise RuntimeError(f"A merge was lost {ATTEMPTS} times. {error}") from None
                _log.warning("A merge on Ray runs again: %s", error)
                self._pool.drop_the_dead()
                self._take_back_lost_results()
            else:
                return self._result(totals, receipts)

    def _result(self, totals: Sequence[Any], receipts: Sequence[Receipt]) -> StageResult:
        # The local executor opens data before it cuts the chunks. To end at the same bits, a round
        # here starts again without the clients whose data did not open.
        unreadable = [(x, error) for r in receipts for x, error in r.failures if x in r.unreadable]
        if unreadable:
            raise ClientError(unreadable)
        count = len(self._work.client_ids)
        outputs = [
            StoredColumn([receipt.outputs[index] for receipt in receipts], self._size, 0, count)
            for index in range(len(self._work.stage.outputs))
        ]
        failures = [x for receipt in receipts for x in receipt.failures]
        return StageResult(totals, outputs, failures, count)

    def _run_pieces(self) -> None:
        while self._waiting or self._running:
            self._pool.check_open()
            if self._pool.resize_if_due():
                self._take_back_lost_results()
            for worker in self._pool.ready_workers() if self._waiting else ():
                if self._waiting and worker not in self._running:
                    self._send(self._waiting.popleft(), worker)
            workers = {call: worker for worker, (_, call) in self._running.items()}
            ray.wait([*workers, *self._pool.starting() * bool(self._waiting)], timeout=POLL_SECONDS)
            for call in ray.wait(list(workers), num_returns=len(workers), timeout=0)[0]:
                self._receive(workers[call])

    def _send(self, start: int, worker: Member) -> None:
        stop = start + self._size
        inputs = [
            column.between(start, stop)
            if isinstance(column, StoredColumn)
            else PerClient(list(map(self._dispatcher.sendable, column.fetch()[start:stop])))
            for column in self._work.inputs
        ]
        ids = self._work.client_ids[start:stop]
        sizes = self._chunk_size, len(self._work.client_ids)
        call = worker.handle.run_piece.remote(self._job, ids, inputs, *sizes, start)
        self._running[worker] = start, call

    def _receive(self, worker: Member) -> None:
        start, call = self._running.pop(worker)
        try:
            self._done[start] = worker, self._pool.answer(worker, call)
        except LostError as error:
            if not worker.is_lost:
                raise  # An earlier stage's output is gone, which only a new call can make.
            self._count_loss(start, error)
            self._waiting.appendleft(start)
            self._take_back_lost_results()

    def _count_loss(self, start: int, error: LostError) -> None:
        ids = self._work.client_ids[start : start + self._size]
        who = f"client {ids[0]!r}" if len(ids) == 1 else f"clients {ids[0]!r} to {ids[-1]!r}"
        self._losses[start] += 1
        if self._losses[start] == ATTEMPTS:
            problem = f"{ATTEMPTS} workers in turn died while they ran the {who}. {error}"
            way_out = 'If a client needs more memory, raise "memory" in client_resources.'
            raise RuntimeError(explain(problem, way_out)) from None
        _log.warning("A Ray worker was lost, so the %s will run again: %s", who, error)

    def _take_back_lost_results(self) -> None:
        for start in [start for start, (worker, _) in self._done.items() if worker.is_lost]:
            del self._done[start]
            self._waiting.append(start)
