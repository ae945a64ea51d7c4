"""A client of a federation: it dials the server, and does the tasks that its policy allows."""

from __future__ import annotations

import contextlib
import hashlib
import io
import logging
import os
import queue
import threading
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import grpc

from fedcontract.audit.policy import Policy
from fedcontract.deploy import failures, protocol, work_folder
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy.budgets import BudgetStatus
from fedcontract.deploy.connection import Connection, Withdrawn
from fedcontract.deploy.credentials import Credentials, chosen
from fedcontract.deploy.data_files import DataFile
from fedcontract.deploy.ledger import Ledger, LedgerError
from fedcontract.deploy.logbook import Logbook
from fedcontract.deploy.participant import Participant
from fedcontract.deploy.payloads import Payload
from fedcontract.deploy.protocol import Limits
from fedcontract.deploy.states import States
from fedcontract.deploy.status import Status, status_in
from fedcontract.extras import require
from fedcontract.python import registry

_TICK_SECONDS = 0.2
_STATUS_SECONDS = 10.0

_log = logging.getLogger("fedcontract")

Folder = str | os.PathLike[str]


def run_client(
    address: str,
    data: Any = None,
    *,
    credentials: Credentials | Folder | None = None,
    insecure: bool = False,
    client_id: str | None = None,
    policy: Policy | None = None,
    functions: Mapping[str, Callable[..., Any]] | None = None,
    work_dir: Folder | None = None,
    share_errors: bool = False,
    patience: float | None = None,
    stop: threading.Event | None = None,
    limits: Limits | None = None,
) -> None:
    """Take part in a federation until its server dismisses the client, or `stop` is set.

    `data` is this client's member of the contract's data parameter, a function that returns it for
    each round, a `DataFile`, or a file's path. `docs/reference/server-and-client.md` has each
    argument.
    """
    credentials, limits = chosen(credentials, insecure), limits or Limits()
    client_id = own_id(client_id, credentials)
    if not isinstance(policy, Policy | None):
        raise TypeError(f"Expected a Policy but got {policy!r:.100}. Use Policy.from_toml(path).")
    policy = policy or Policy()
    if policy.has_budget:
        _check_budget_can_hold(work_dir, share_errors)
    if policy.max_rounds and work_dir is None:
        _log.warning("Without a work_dir, the count for max_rounds ends with this client.")
    folder = None if work_dir is None else Path(work_dir).absolute()
    ledger, states_folder = Ledger(None), None
    if folder is not None:
        ledger, states_folder = work_folder.claim(folder, client_id, has_budget=policy.has_budget)
    if policy.has_budget:
        status = BudgetStatus.of(ledger.read(), policy)
        _log.log(logging.WARNING if status.unproved_rounds else logging.INFO, "%s", status)
    states = States(states_folder, limits.max_payload_bytes)
    logbook = Logbook(folder and folder / "log.jsonl", client_id)
    data = DataFile(data) if isinstance(data, str | os.PathLike) else data
    order = data._order if isinstance(data, DataFile) else ""

    def download(sha256: str) -> bytes:
        with connection.fetch(pb.Wanted(contract=sha256)) as file:
            file.seek(0)
            return file.read()

    participant = Participant(
        client_id=client_id,
        data=data,
        policy=policy,
        credentials=credentials,
        states=states,
        ledger=ledger,
        logbook=logbook,
        max_payload_bytes=limits.max_payload_bytes,
        download=download,
    )
    connection = Connection(address, credentials, client_id, limits, patience, order)
    with contextlib.nullcontext() if functions is None else registry.using(functions):
        _Client(connection, participant, share_errors).run(stop or threading.Event())


def _check_budget_can_hold(work_dir: Folder | None, share_errors: bool) -> None:
    if work_dir is None:
        raise ValueError("A budget needs a work_dir, or each start would renew it.")
    if share_errors:
        raise ValueError("A budget cannot go with share_errors, since an error may quote a record.")
    require("dp_accounting", "privacy")  # Or else each round would fail for the lack of it.


def server_status(
    address: str, *, credentials: Credentials | Folder | None = None, insecure: bool = False
) -> Status:
    """Ask a server in another process for its status, with that server's own credentials."""
    connection = Connection(address, chosen(credentials, insecure), None, Limits(), patience=0)
    with contextlib.closing(connection):
        ask = lambda: connection.call("Inspect", pb.Nothing(), _STATUS_SECONDS)  # noqa: E731
        return status_in(connection.retrying(ask))


class _OtherContracts(Exception):
    """The server announces other contracts than those that the client has vetted."""


class _Client:
    """Runs tasks on the caller's thread. Another thread listens, and reconnects meanwhile."""

    def __init__(
        self, connection: Connection, participant: Participant, share_errors: bool
    ) -> None:
        self._connection, self._participant = connection, participant
        self._logbook, self._share_errors = participant.logbook, share_errors
        self._tasks = queue.SimpleQueue[pb.Task]()
        self._fault: BaseException | None = None
        self._vetted = pb.Description()

    def run(self, stop: threading.Event) -> None:
        threads = [threading.Thread(target=self._watch, args=[stop], daemon=True)]
        threads[0].start()
        try:
            with contextlib.suppress(Withdrawn):
                # The listener also ends for new contracts, since only this thread may vet them.
                while not self._connection.stop.is_set() and self._fault is None:
                    self._join()
                    threads[1:] = [threading.Thread(target=self._listen, daemon=True)]
                    threads[1].start()
                    self._serve(threads[1])
        finally:
            self._connection.close()
            for thread in threads:
                thread.join()
        if self._fault is not None:
            raise self._fault

    def _watch(self, stop: threading.Event) -> None:
        while not self._connection.stop.wait(_TICK_SECONDS):
            if stop.is_set():
                self._connection.close()

    def _join(self) -> None:
        connection = self._connection
        self._vetted = connection.retrying(lambda: connection.call("Describe", pb.Nothing()))
        for contract in self._vetted.contracts:
            try:
                self._participant.vet(contract)
            except Withdrawn:  # The server may have started again, with another contract.
                if connection.stop.is_set():
                    raise
            except ConnectionError:
                raise
            except Exception as error:
                with contextlib.suppress(grpc.RpcError):
                    connection.call(
                        "Decline", self._failure(error, contract=contract), _STATUS_SECONDS
                    )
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

    def _read_notices(self) -> bool:
        """Read the server's notices until the stream ends, and return whether to dial again.

        Only a stream that never opened raises, and so counts against the patience.
        """
        was_open = False
        try:
            if self._connection.call("Describe", pb.Nothing()) != self._vetted:
                raise _OtherContracts
            for notice in self._connection.call("Listen", pb.Hello()):
                match notice.WhichOneof("kind"):
                    case "welcome":
                        was_open = True
                        self._logbook.write("connected")
                        _log.info("Client %r is connected.", self._participant.client_id)
                    case "task":
                        self._tasks.put(notice.task)
                    case "dismissal":
                        self._logbook.write("dismissed")
                        _log.info("Client %r is dismissed.", self._participant.client_id)
                        return False
                    case "replacement":
                        raise ConnectionError("Another process has connected under this id.")
        except grpc.RpcError as error:
            if not was_open or self._connection.stop.is_set():
                raise
            client_id, reason = self._participant.client_id, self._connection.reason_to_retry(error)
            self._logbook.write("disconnected", reason=reason)
            _log.warning(
                "Client %r has lost its connection, and dials again: %s", client_id, reason
            )
        return True

    def _serve(self, listener: threading.Thread) -> None:
        done = None
        while listener.is_alive() and not self._connection.stop.is_set() and self._fault is None:
            try:
                task = self._tasks.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                continue
            if self._tasks.empty() and task.id != done:
                done = task.id
                with contextlib.suppress(Withdrawn):
                    self._do(task)

    def _do(self, task: pb.Task) -> None:
        head, answer = pb.Head(task=task.id), Payload()
        try:
            answer = self._answer(task)
        except Withdrawn:
            raise
        except Exception as error:  # The user's loader and functions may raise anything.
            head.failure.CopyFrom(self._failure(error, task=task.id))
            self._fault = error if isinstance(error, LedgerError) else self._fault
            _log.warning("Client %r leaves out this round: %s", self._participant.client_id, error)
        else:
            digest = hashlib.sha256()
            for buffer in answer.buffers:
                digest.update(buffer)
            exchange = task.work.exchange
            types = [x.type for x in exchange.up] + [
                f"masked {x.input.type}" for x in exchange.masked
            ]
            self._logbook.write(
                "sent",
                task=task.id,
                step=task.WhichOneof("kind"),
                types=types,
                bytes=answer.size,
                sha256=digest.hexdigest(),
            )
        receipt = self._connection.submit(head, answer)
        verdict = pb.Receipt.Verdict.Name(receipt.verdict).removeprefix("VERDICT_").lower()
        self._logbook.write("receipt", task=task.id, verdict=verdict, reason=receipt.reason)

    def _answer(self, task: pb.Task) -> Payload:
        if not task.HasField("work"):
            return self._participant.take_step(task)
        held = self._participant.held(task.work)  # This may refuse, which needs no payload.
        wanted = pb.Wanted(task=task.id, held=list(held))
        with self._connection.fetch(wanted) if task.payload_bytes else io.BytesIO() as payload:
            return self._participant.work(task.work, payload, held)

    def _failure(self, error: Exception, **about: str) -> pb.Failure:
        failure = failures.to_message(error, in_full=self._share_errors)
        self._logbook.write(
            "refused" if failure.rule else "failed",
            **about,
            type=failure.type,
            message=str(error),
            traceback="".join(traceback.format_exception(error)),
        )
        return failure


def own_id(declared: str | None, credentials: Credentials | None) -> str:
    """The id that a client declares, or else the name in its certificate."""
    holder = None if credentials is None else credentials.holder
    if holder is not None and holder.is_server:
        raise ValueError("These are the server's credentials. A client needs its own.")
    if declared is None:
        if holder is None:
            raise ValueError("A client with no certificate needs a client_id (--id).")
        return protocol.checked_id(holder.name)
    return protocol.checked_id(declared)
