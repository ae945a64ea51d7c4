"""The server's end of each method in `federation.proto`."""

from __future__ import annotations

import contextlib
import logging
import queue
from collections.abc import Iterator
from typing import Any

import attrs
import grpc

from fedcontract.deploy import failures, payloads, protocol
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy.authentication import Authenticator, certificate_of
from fedcontract.deploy.column_orders import Disputed, OutOfOrder, orders_in
from fedcontract.deploy.contracts import Contracts
from fedcontract.deploy.members import Busy, Members
from fedcontract.deploy.payloads import Payload, PayloadError
from fedcontract.deploy.protocol import Limits
from fedcontract.deploy.tasks import TaskQueue
from fedcontract.executors.remote import UpdateRefused, rule_of

# A larger answer waits for its turn on the disk, so memory does not grow with the cohort.
_IN_MEMORY_BYTES = 2**18
_REVOCATION_CHECK_SECONDS = 2.0

_log = logging.getLogger("fedcontract")


@attrs.frozen(eq=False)
class Service:
    """Authenticates and rate-limits each request, and passes it on to the server's other parts."""

    _authenticator: Authenticator
    _members: Members
    _tasks: TaskQueue
    _contracts: Contracts
    _limits: Limits

    def handler(self) -> Any:
        """The service as gRPC takes it."""
        return protocol.handler_of(protocol.SERVICE, self)

    def status(self) -> pb.Status:
        """The server's clients, rounds, bytes and failures."""
        status = self._members.status()
        for client in status.clients:
            client.is_working = self._tasks.is_working(client.id)
        return status

    @contextlib.contextmanager
    def _caller(self, context: Any) -> Iterator[str]:
        try:
            client = self._authenticator.client(context)
            with self._members.request(client):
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

    def _listen(self, _: pb.Hello, context: Any) -> Iterator[pb.Notice]:
        with self._caller(context) as client:
            order = dict(context.invocation_metadata()).get(protocol.ORDER_KEY, "")
            try:
                notices = self._tasks.connect(client, orders_in(order), certificate_of(context))
            except Disputed as error:
                context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
            except OutOfOrder as error:
                context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
            try:
                context.add_callback(lambda: notices.put(pb.Notice()))
                while context.is_active():
                    try:
                        notice = notices.get(timeout=_REVOCATION_CHECK_SECONDS)
                    except queue.Empty:
                        self._authenticator.client(context)
                        continue
                    yield notice
                    if notice.WhichOneof("kind") not in ("welcome", "task"):
                        return
            finally:
                self._members.disconnect(client, notices)

    def _fetch(self, wanted: pb.Wanted, context: Any) -> Iterator[pb.Chunk]:
        with self._caller(context) as client:
            if file := self._contracts.file(wanted.contract):
                payload = Payload([file])
            elif assignment := self._tasks.owed(client, wanted.task):
                payload = assignment.payload_without(wanted.held)
            else:
                context.abort(grpc.StatusCode.NOT_FOUND, "There is no such contract or open task.")
            for data in payload.chunks(self._limits.chunk_bytes):
                self._members.count(client, down=len(data))
                yield pb.Chunk(data=data)

    def _submit(self, pieces: Iterator[pb.Piece], context: Any) -> pb.Receipt:
        with self._caller(context) as client:
            head = next(pieces, pb.Piece()).head
            assignment = self._tasks.owed(client, head.task)
            if assignment is None:
                return self._tasks.reject(client, head.task)
            if head.HasField("failure"):
                return self._tasks.deliver(client, head.task, failures.from_message(head.failure))
            try:
                payloads.check_size(head.payload_bytes, assignment.answer_limit)
                data = (piece.data for piece in pieces)
                answer = payloads.spool(data, head.payload_bytes, _IN_MEMORY_BYTES)
            except PayloadError as error:
                return self._tasks.deliver(client, head.task, UpdateRefused(str(error)))
            with answer:
                self._members.count(client, up=answer.tell())
                if answer.tell() < head.payload_bytes:
                    # gRPC may report a cut connection as an end, so the client may try again.
                    context.abort(grpc.StatusCode.UNAVAILABLE, "The answer was cut off.")
                return self._tasks.deliver(client, head.task, answer)

    def _inspect(self, _: pb.Nothing, context: Any) -> pb.Status:
        self._authenticator.check_operator(context)
        return self.status()
