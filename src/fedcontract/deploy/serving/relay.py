"""Calls of one client at a time, side by side, whose answers the server only passes on."""

from __future__ import annotations

import contextlib
import logging
import queue
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import IO, Any, TypeVar

import attrs
import numpy as np

from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy import payloads
from fedcontract.deploy.contracts import Contract, Contracts
from fedcontract.deploy.payloads import Payload
from fedcontract.deploy.protocol import WINDOW_BYTES
from fedcontract.deploy.serving.gathering import TICK_SECONDS, Gatherer, is_undecided
from fedcontract.deploy.serving.tasks import Answer, Assignment, Inbox
from fedcontract.fusion import heap
from fedcontract.tracing.computation import Computation, closed_body

_OFFER_SECONDS = 1.0

_log = logging.getLogger("fedcontract")
_Result = TypeVar("_Result")


@attrs.define(eq=False)
class _Errand:
    """One client's call. Its `assignment` is the work, or before that an offer of the contract."""

    client: str
    contract: Contract
    payload: Payload
    take: Callable[[IO[bytes]], Any]
    timeout: float
    future: Future[Any] = attrs.field(factory=Future)
    assignment: Assignment | None = None


class Relay:
    """Runs contracts that are `federated_map(leaf, values)` on single clients, without waiting.

    A client may have one call at a time, and the server must run no other contract meanwhile. The
    status counts a round from the first call that goes out until none is left.
    """

    def __init__(self, gatherer: Gatherer, contracts: Contracts, max_payload_bytes: int) -> None:
        self._gatherer, self._members, self._record = gatherer, gatherer.members, gatherer.record
        self._contracts, self._limit = contracts, max_payload_bytes
        self._lock, self._inbox = threading.RLock(), Inbox()
        self._open: dict[Future[Any], _Errand] = {}
        self._posted: dict[Assignment, _Errand] = {}
        self._undecided: list[_Errand] = []
        self._accepted = set[tuple[str, str]]()  # Each client, with a contract's hash.
        threading.Thread(target=self._serve, name="fedcontract-relay", daemon=True).start()

    def send(
        self,
        computation: Computation,
        client: str,
        parts: list[Any],
        take: Callable[[IO[bytes]], _Result],
        timeout: float | None = None,
    ) -> Future[_Result]:
        """Send a client the parts of its value. The future's result is `take` of its answer's file.

        `take` may refuse the answer with a `PayloadError`. A client's failure is a
        `ComputationError`, and cancelling the future withdraws the task.
        """
        contract = self._contracts.of(closed_body(computation))
        plan = contract.plan
        # All that such a contract broadcasts is the server's seed, which no client uses.
        types = (slot.type for slot in (*plan.exchanges[0].down, *plan.parameters))
        payload = payloads.encode([np.int64(0), *parts], types, self._limit)
        errand = _Errand(client, contract, payload, take, timeout or self._gatherer.deadline)
        with self._lock:
            self._gatherer.check_going()
            if not self._open:
                self._record.calls, self._record.is_calling = self._record.calls + 1, True
                self._members.count_round(started=1)
            self._open[errand.future] = errand
            self._begin(errand)
        errand.future.add_done_callback(self._end)
        return errand.future

    def _begin(self, errand: _Errand) -> None:
        client, sha256 = errand.client, errand.contract.sha256
        if (client, sha256) not in self._accepted and self._members.hello_of(client).wants_offers:
            self._post(errand, Assignment(pb.Task(offer=pb.Offer(contract=sha256))))
        else:
            self._post(errand, self._work(errand))

    def _work(self, errand: _Errand) -> Assignment:
        work = pb.Work(
            contract=errand.contract.sha256,
            call=secrets.token_hex(16),
            bindings=[pb.Binding(sent={}) for _ in errand.contract.parameters],
            exchange=errand.contract.messages[0],
            cohort_size=1,  # The answer is not hidden among any others.
            server=self._record.server_id,
        )
        return Assignment(pb.Task(work=work), errand.payload, self._limit)

    def _post(self, errand: _Errand, assignment: Assignment) -> None:
        errand.assignment, self._posted[assignment] = assignment, errand
        self._gatherer.post({errand.client: assignment}, self._inbox, errand.timeout)

    def _end(self, future: Future[Any]) -> None:
        with self._lock:
            errand = self._open.pop(future)
            # If it is not posted, it waits for approval or `_receive` has it.
            if errand.assignment and self._posted.pop(errand.assignment, None):
                self._gatherer.end({errand.client: errand.assignment})
            if not self._open:
                self._record.is_calling = False
                self._members.count_round(finished=1)

    def _serve(self) -> None:
        next_check = next_offer = 0.0
        try:
            while True:
                self._gatherer.check_going()
                if (now := time.monotonic()) >= next_check:
                    next_check = now + TICK_SECONDS
                    with self._lock:
                        waiting = {errand.client: x for x, errand in self._posted.items()}
                        self._gatherer.give_up_on_the_missing(waiting)
                if now >= next_offer:
                    next_offer = now + _OFFER_SECONDS
                    self._offer_again()
                with contextlib.suppress(queue.Empty):
                    self._receive(*self._inbox.get(timeout=TICK_SECONDS))
        except Exception as error:  # As a rule, that the server is closed.
            with self._lock:
                self._record.stopped_because = self._record.stopped_because or str(error)
                left = list(self._open.values())
            for errand in left:
                _fail(errand, error)

    def _receive(self, client: str, assignment: Assignment, answer: Answer) -> None:
        with self._lock:
            if (errand := self._posted.pop(assignment, None)) is None:
                return  # It was cancelled after the answer had come.
        results, is_offer = [], assignment.task.HasField("offer")

        def take(_: str, file: IO[bytes]) -> None:
            results.append(None if is_offer else errand.take(file))

        error: Exception | None
        try:
            error = self._gatherer.receive(client, assignment, answer, take)
        except Exception as fault:  # Such as a full disk, which is for the caller to hear of.
            error = fault
        self._gatherer.end({client: assignment})
        if assignment.bytes_up >= WINDOW_BYTES:
            heap.release()  # Or each of gRPC's own threads would keep the most that it has read.
        self._gatherer.note_refusals([client], {client: error} if error else {})
        if error is None and is_offer:
            with self._lock:
                self._accepted.add((client, errand.contract.sha256))
                if not errand.future.done():
                    self._begin(errand)
        elif error is None:
            with contextlib.suppress(InvalidStateError):
                errand.future.set_result(results[0])
        else:
            self._accepted.discard((client, errand.contract.sha256))
            if is_undecided(error):
                self._undecided.append(errand)
            else:
                _fail(errand, error)

    def _offer_again(self) -> None:
        with self._lock:
            errands, self._undecided = [x for x in self._undecided if not x.future.done()], []
            for errand in errands:
                self._begin(errand)
        names = sorted(x.client for x in errands)
        if names and names != self._record.undecided:
            _log.warning("%s is waiting for approval at %s.", self._record.subject, names)
        self._record.undecided = names


def _fail(errand: _Errand, error: Exception) -> None:
    with contextlib.suppress(InvalidStateError):
        errand.future.set_exception(error)
