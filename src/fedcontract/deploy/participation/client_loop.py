"""A client's side of the protocol: it listens for tasks, has them done, and sends the answers."""

from __future__ import annotations

import contextlib
import hashlib
import io
import logging
import queue
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import IO, Any

import grpc

from fedcontract.deploy import failures
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy.connection import Connection, Withdrawn
from fedcontract.deploy.participation.client_context import ClientContext
from fedcontract.deploy.participation.ledger import LedgerError
from fedcontract.deploy.participation.logbook import Logbook
from fedcontract.deploy.participation.participant import Participant
from fedcontract.deploy.participation.study_queues import StudyQueues
from fedcontract.deploy.payloads import Payload
from fedcontract.escaping import printable

_TICK_SECONDS = 0.2
_DECLINE_SECONDS = 10.0
_RENEWED = "its certificate has been renewed"

_log = logging.getLogger("fedcontract")


class Replaced(ConnectionError):
    """Another process has connected under this client's id."""


class _OtherContracts(Exception):
    """The server announces other contracts than those that the client has vetted."""


class ClientLoop:
    """Runs the tasks of a server of one study on the caller's thread, and others in `StudyQueues`.

    Another thread listens, and reconnects meanwhile. A client that `wants_offers` vets no contract
    when it joins, since that would read its data before anyone has approved.
    """

    _connection: Connection

    def __init__(self, context: ClientContext, *, wants_offers: bool = False) -> None:
        self._context, self._logbook = context, context.logbook
        self._hello = pb.Hello(serves_studies=True, wants_offers=wants_offers)
        self._queues = StudyQueues(self._new_participant, self._do)
        self._only_study = self._new_participant(pb.Study())
        self._tasks = queue.SimpleQueue[pb.Task | None]()  # None wakes `_serve` for its end.
        self._fault: BaseException | None = None
        self._vetted = pb.Description()
        self._stream: Any = None
        self._shown: bytes | None = None  # The certificate with which that stream was opened.
        self.is_connected = self.has_connected = False

    def run(self, connection: Connection, should_end: Callable[[], bool]) -> None:
        """Serve until dismissed or `should_end()`. Studies outlast this, for a new connection."""
        self._connection, self._fault = connection, None
        threads = [threading.Thread(target=self._watch, args=[should_end], daemon=True)]
        threads[0].start()
        with self._queues.running():
            try:
                with contextlib.suppress(Withdrawn):
                    # The listener also ends for new contracts, since only this thread may vet them.
                    while not connection.stop.is_set() and self._fault is None:
                        self._join()
                        threads[1:] = [threading.Thread(target=self._listen, daemon=True)]
                        threads[1].start()
                        self._serve(threads[1])
            finally:
                connection.close()
                for thread in threads:
                    thread.join()
        if self._fault is not None:
            raise self._fault

    def _new_participant(self, study: pb.Study) -> Participant:
        return Participant(self._context, study, self._download)

    def _download(self, sha256: str) -> bytes:
        with self._connection.fetch(pb.Wanted(contract=sha256)) as file:
            file.seek(0)
            return file.read()

    def _watch(self, should_end: Callable[[], bool]) -> None:
        while not self._connection.stop.wait(_TICK_SECONDS):
            if should_end():
                self._connection.close()
            elif (stream := self._stream) is not None and self._certificate() != self._shown:
                stream.cancel()  # The server would end it when the old certificate expires.

    def _certificate(self) -> bytes | None:
        credentials = self._context.credentials
        return credentials.current().certificate if credentials else None

    def _join(self) -> None:
        connection = self._connection
        self._vetted = connection.retrying(lambda: connection.call("Describe", pb.Nothing()))
        for contract in () if self._hello.wants_offers else self._vetted.contracts:
            try:
                self._only_study.vet(contract)
            except Withdrawn:  # The server may have started again, with another contract.
                if connection.stop.is_set():
                    raise
            except ConnectionError:
                raise
            except Exception as error:
                failure = self._failure(error)
                _record(self._logbook, error, failure, contract=contract)
                with contextlib.suppress(grpc.RpcError):
                    connection.call("Decline", failure, _DECLINE_SECONDS)
                raise

    def _listen(self) -> None:
        try:
            while self._connection.retrying(self._read_notices):
                self._connection.stop.wait(_TICK_SECONDS)
        except _OtherContracts:
            return
        except Withdrawn:
            pass
        except BaseException as error:
            self._fault = error
        self._connection.stop.set()
        self._tasks.put(None)

    def _read_notices(self) -> bool:
        """Read the server's notices until the stream ends, and return whether to dial again.

        Only a stream that never opened raises, and so counts against the patience.
        """
        client_id = self._context.client_id
        self._stream, self._shown = None, self._certificate()
        try:
            if self._connection.call("Describe", pb.Nothing()) != self._vetted:
                raise _OtherContracts
            self._stream = self._connection.call("Listen", self._hello)
            for notice in self._stream:
                match notice.WhichOneof("kind"):
                    case "welcome":
                        self.is_connected = self.has_connected = True
                        self._logbook.write("connected")
                        _log.info("Client %r is connected.", client_id)
                    case "task":
                        (self._queues if notice.task.study.id else self._tasks).put(notice.task)
                    case "closed":
                        if participant := self._queues.close(notice.closed):
                            participant.close()
                    case "dismissal":
                        self._logbook.write("dismissed")
                        _log.info("Client %r is dismissed.", client_id)
                        self._only_study = self._new_participant(pb.Study())
                        return False
                    case "replacement":
                        raise Replaced("Another process has connected under this id.")
        except grpc.RpcError as error:
            if not self.is_connected or self._connection.stop.is_set():
                raise
            is_renewed = self._certificate() != self._shown
            reason = _RENEWED if is_renewed else self._connection.reason_to_retry(error)
            self._logbook.write("disconnected", reason=reason)
            _log.warning(
                "Client %r has lost its connection, and dials again: %s", client_id, reason
            )
        finally:
            self.is_connected = False
        return True

    def _serve(self, listener: threading.Thread) -> None:
        while listener.is_alive() and not self._connection.stop.is_set() and self._fault is None:
            with contextlib.suppress(queue.Empty):
                task = self._tasks.get(timeout=_TICK_SECONDS)
                if task is not None and self._tasks.empty():
                    self._do(self._only_study, task)

    def _do(self, participant: Participant, task: pb.Task) -> None:
        """Answer a task, unless it has come again after a reconnection."""
        if task.id == participant.last_task or self._fault is not None:
            return
        participant.last_task = task.id
        try:
            self._answer(participant, task)
        except Withdrawn:
            if self._connection.stop.is_set():  # It is still owed, if the client dials again.
                participant.last_task = None
        except BaseException as error:
            self._fault = error

    def _answer(self, participant: Participant, task: pb.Task) -> None:
        def fetch(held: Sequence[int]) -> IO[bytes]:
            wanted = pb.Wanted(task=task.id, held=held)
            return self._connection.fetch(wanted) if task.payload_bytes else io.BytesIO()

        head, answer, logbook = pb.Head(task=task.id), Payload(), participant.logbook
        step, about = task.WhichOneof("kind"), {"task": task.id, "contract": _contract_of(task)}
        sends_data = step not in ("offer", "keep")
        try:
            answer = participant.answer(task, fetch)
        except Withdrawn:
            raise
        except Exception as error:  # The user's loader and functions may raise anything.
            head.failure.CopyFrom(self._failure(error))
            self._fault = error if isinstance(error, LedgerError) else self._fault
            if sends_data or not head.failure.is_pending:  # An offer is repeated every second.
                _record(logbook, error, head.failure, **about)
                what = "this round" if sends_data else f"this {step}"
                text = "\n".join(map(printable, str(error).splitlines()))
                _log.warning("Client %r leaves out %s: %s", self._context.client_id, what, text)
        else:
            if sends_data:
                logbook.write("sent", **about, step=step, **_described(task, answer))
        receipt = self._connection.submit(head, answer, task.gives_turns)
        if sends_data:
            verdict = pb.Receipt.Verdict.Name(receipt.verdict).removeprefix("VERDICT_").lower()
            logbook.write("receipt", task=task.id, verdict=verdict, reason=receipt.reason)

    def _failure(self, error: Exception) -> pb.Failure:
        return failures.to_message(error, in_full=self._context.share_errors)


def _record(logbook: Logbook, error: Exception, failure: pb.Failure, **about: str) -> None:
    logbook.write(
        "refused" if failure.rule else "failed",
        **about,
        **({"rule": failure.rule, "place": failure.place} if failure.rule else {}),
        **({"request": error.request} if isinstance(error, failures.NotApproved) else {}),
        type=failure.type,
        message=str(error),
        traceback="".join(traceback.format_exception(error)),
    )


def _described(task: pb.Task, answer: Payload) -> dict[str, object]:
    digest, exchange = hashlib.sha256(), task.work.exchange
    for view in answer.views():
        digest.update(view)
    types = [x.type for x in exchange.up] + [f"masked {x.input.type}" for x in exchange.masked]
    return {"types": types, "bytes": answer.size, "sha256": digest.hexdigest()}


def _contract_of(task: pb.Task) -> str:
    named = task.work, task.offer, task.advertise, task.share.sum, task.unmask.sum
    return "".join(each.contract for each in named)  # All but one are empty.
