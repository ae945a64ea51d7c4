"""Edge clients, which run on their own machines and connect to a `fedcontract.deploy` server."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import IO, TYPE_CHECKING

from fedcontract.executors.remote import UpdateRefused
from fedcontract.flower import contracts
from fedcontract.flower.blobs import FileBytes, Spool
from fedcontract.flower.failures import ClientFailure
from fedcontract.flower.fleet import Call, Fleet, Reply, Starter, settle
from fedcontract.flower.wire.envelopes import ENVELOPE, Envelope
from fedcontract.ir.failures import ComputationError
from fedcontract.simulation.history import Failure
from fedcontract.tracing.computation import Computation

if TYPE_CHECKING:
    from fedcontract.deploy import Server

# A computation's error starts with the step and the type, which a record has no use for.
_PREAMBLE = re.compile(r"\AIn [^\n]*?: \w+: ")
# Replies share a file until it is this large, since a process may have only so many open.
_SPOOL_BYTES = 2**28
# A reply is copied in small blocks, since an allocator keeps what a thread has freed.
_BLOCK_BYTES = 2**18


class EdgeFleet(Fleet):
    """Runs calls on the clients' own machines. A call with no timeout has the server's deadline."""

    def __init__(self, server: Server) -> None:
        super().__init__()
        self._server, self._relay = server, server.relay
        self._spool = Spool()

    def nodes(self) -> Mapping[int, str]:
        return {contracts.node_id_of(name): name for name in self._server.clients}

    def most_nodes(self) -> int | None:
        enrolled = self._server.enrolled
        return None if enrolled is None else len({*enrolled, *self._server.clients})

    def starter(self) -> Starter:
        return self._start

    def _start(self, call: Call, future: Future[Reply]) -> None:
        self._relay_call(contracts.calling(call.method), call, future)

    def _relay_call(
        self,
        contract: Computation,
        call: Call,
        future: Future[Reply],
        opened: Callable[[Envelope], Reply] = lambda reply: reply,
    ) -> None:
        """Run a contract on the call's node. The future gets what is `opened` of its reply."""
        node, server_round, parts = call.node, call.server_round, contracts.parts_of(call.envelope)
        try:
            answer = self._relay.send(contract, node, parts, self._envelope_in, call.timeout)
        except (RuntimeError, ValueError) as error:  # A closed server, or too large a model.
            settle(future, error)
            return

        def pass_on(answer: Future[Envelope]) -> None:
            if future.done():  # It was given up on.
                return
            if isinstance(error := answer.exception(), ComputationError):
                settle(future, _failure(node, server_round, error))
            else:
                settle(future, error or opened(answer.result()))

        pending = [answer]  # Emptied at the end, or a cycle would keep the reply's file.
        future.add_done_callback(lambda _: pending.pop().cancel())
        answer.add_done_callback(pass_on)

    def _envelope_in(self, answer: IO[bytes]) -> Envelope:
        """The reply in an answer's file, whose tensors go to a spool without being read whole."""
        from fedcontract.deploy import payloads

        spans, fields, attachments = payloads.decode(answer, ENVELOPE, unread=[0])
        tensors = []
        if len(spans):
            answer.seek(0)
            copy = self._spool.add(iter(functools.partial(answer.read, _BLOCK_BYTES), b""))
            tensors = [
                FileBytes(self._spool, copy.offset + x.start, x.stop - x.start) for x in spans
            ]
            if copy.offset + copy.size > _SPOOL_BYTES:
                self._spool = Spool()
        return Envelope(tensors, fields.item(), list(attachments))


def _failure(client: str, server_round: int, error: Exception) -> ClientFailure:
    cause = error.__cause__ or error
    message, trace = _PREAMBLE.sub("", str(error)), str(cause.__cause__ or "").strip()
    if isinstance(cause, UpdateRefused):
        message = message.partition("\n")[0]  # The rest is a line of this package.
    return ClientFailure(Failure(client, server_round, type(cause).__name__, message, trace))
