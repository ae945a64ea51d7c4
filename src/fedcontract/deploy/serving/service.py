"""The server's end of each method in `federation.proto`."""

from __future__ import annotations

import contextlib
import logging
import queue
import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from fedcontract.deploy import failures, payloads, protocol
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy.column_orders import Disputed, OutOfOrder, orders_in
from fedcontract.deploy.payloads import Payload, PayloadError
from fedcontract.deploy.serving.authentication import Authenticator, certificate_of
from fedcontract.deploy.serving.gathering import Undecided
from fedcontract.deploy.serving.members import Busy
from fedcontract.deploy.serving.site_pool import SitePool
from fedcontract.deploy.serving.transfers import Transfers
from fedcontract.executors.remote import UpdateRefused, rule_of

_REVOCATION_CHECK_SECONDS = 2.0
_NO_TASK = "There is no such contract or open task."
_UPGRADE = (
    "This server runs several studies at once, which the client's release cannot serve. "
    "Upgrade fedcontract there. Its credentials, policy and work folder stay as they are."
)

_log = logging.getLogger("fedcontract")


class Service:
    """Authenticates and rate-limits each request, and passes it on to the server's other parts."""

    def __init__(
        self,
        pool: SitePool,
        authenticator: Authenticator,
        transfers: Transfers,
        status: Callable[[Any], pb.Status],
        *,
        is_standing: bool,
    ) -> None:
        self._members, self._tasks, self._contracts = pool.members, pool.tasks, pool.contracts
        self._limits, self._authenticator = pool.limits, authenticator
        self._transfers, self._status, self._is_standing = transfers, status, is_standing

    def handler(self) -> Any:
        """The service as gRPC takes it."""
        return protocol.handler_of(protocol.SERVICE, self)

    @contextlib.contextmanager
    def _caller(self, context: Any) -> Iterator[str]:
        try:
            client = self._authenticator.client(context)
            with self._members.request(client, self._limits.max_studies * self._is_standing):
                yield client
        except Busy as error:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
        except Exception as error:
            # gRPC raises these to end a call that is aborted or cancelled.
            if context.code() is not None or isinstance(error, grpc.RpcError):
                raise
            trace = not isinstance(error, OSError)
            _log.error(
                "A client's request failed here, and will come again: %r", error, exc_info=trace
            )
            problem = (
                f"The server had a fault of its own, {type(error).__name__}. Its log has more."
            )
            context.abort(grpc.StatusCode.UNAVAILABLE, problem)

    def _describe(self, _: pb.Nothing, context: Any) -> pb.Description:
        with self._caller(context):
            return pb.Description(contracts=self._contracts.announced)

    def _decline(self, failure: pb.Failure, context: Any) -> pb.Nothing:
        with self._caller(context) as client:
            error = failures.from_message(failure)
            why = failures.reason_for(type(error.__cause__).__name__, rule_of(error))
            self._members.note_refusal(client, why, error)
            return pb.Nothing()

    def _listen(self, hello: pb.Hello, context: Any) -> Iterator[pb.Notice]:
        with self._caller(context) as client:
            if self._is_standing and not hello.serves_studies:
                self._members.note_refusal(client, "must upgrade", ConnectionError(_UPGRADE))
                context.abort(grpc.StatusCode.FAILED_PRECONDITION, _UPGRADE)
            order = dict(context.invocation_metadata()).get(protocol.ORDER_KEY, "")
            try:
                notices = self._tasks.connect(
                    client, hello, orders_in(order), certificate_of(context)
                )
            except Disputed as error:
                context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
            except OutOfOrder as error:
                context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
            try:
                context.add_callback(lambda: notices.put(pb.Notice()))
                checked_at = time.monotonic()
                while context.is_active():
                    if time.monotonic() - checked_at >= _REVOCATION_CHECK_SECONDS:
                        self._authenticator.client(context)
                        checked_at = time.monotonic()
                    try:
                        notice = notices.get(timeout=_REVOCATION_CHECK_SECONDS)
                    except queue.Empty:
                        continue
                    yield notice
                    if notice.WhichOneof("kind") not in ("welcome", "task", "closed"):
                        return
            finally:
                self._members.disconnect(client, notices)

    def _fetch(self, wanted: pb.Wanted, context: Any, send: Callable[[Any], None]) -> None:
        with self._caller(context) as client:
            if file := self._contracts.file(wanted.contract):
                payload, owed = Payload([file]), self._tasks.all_owed(client)
                assignment = next((x for x in owed if x.names(wanted.contract)), None)
            elif assignment := self._tasks.owed(client, wanted.task):
                payload = assignment.payload_without(wanted.held)
            else:
                context.abort(grpc.StatusCode.NOT_FOUND, _NO_TASK)

            def is_wanted() -> bool:
                return bool(context.is_active() and (file or self._tasks.owed(client, wanted.task)))

            if not self._transfers.send(client, assignment, payload, send, is_wanted):
                context.abort(grpc.StatusCode.NOT_FOUND, _NO_TASK)
        send(None)

    # With this, gRPC passes `send`, which any thread may call, in place of reading a generator.
    _fetch.experimental_non_blocking = True  # type: ignore[attr-defined]

    def _submit(self, pieces: Iterator[pb.Piece], context: Any) -> pb.Receipt:
        with self._caller(context) as client:
            head = next(pieces, pb.Piece()).head
            assignment = self._tasks.owed(client, head.task)
            if assignment is None:
                return self._tasks.reject(client, head.task)
            if head.failure.is_pending:
                undecided = Undecided("The contract is waiting for its officer's approval.")
                return self._tasks.deliver(client, head.task, undecided)
            if head.HasField("failure"):
                return self._tasks.deliver(client, head.task, failures.from_message(head.failure))
            try:
                payloads.check_size(head.payload_bytes, assignment.answer_limit)
                answer = self._transfers.receive(
                    client, assignment, head.payload_bytes, pieces, context
                )
            except PayloadError as error:
                return self._tasks.deliver(client, head.task, UpdateRefused(str(error)))
            if isinstance(answer, pb.Receipt):
                return answer
            with answer:
                if answer.tell() < head.payload_bytes:
                    # gRPC may report a cut connection as an end, so the client may try again.
                    context.abort(grpc.StatusCode.UNAVAILABLE, "The answer was cut off.")
                return self._tasks.deliver(client, head.task, answer)

    def _inspect(self, _: pb.Nothing, context: Any) -> pb.Status:
        self._authenticator.caller(context, "operator")
        return self._status(context)
