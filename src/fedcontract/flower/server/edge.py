"""Edge clients, which run on their own machines and connect to a `fedcontract.deploy` server."""

from __future__ import annotations

import contextlib
import hashlib
import re
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

from fedcontract.executors.context import ExecutionContext
from fedcontract.executors.remote import QuorumError, UpdateRefused
from fedcontract.flower import contracts
from fedcontract.flower.failures import ClientFailure
from fedcontract.flower.fleet import Call, Fleet, Reply, Starter, settle
from fedcontract.simulation.history import Failure
from fedcontract.tracing.context import use_context

if TYPE_CHECKING:
    from fedcontract.deploy import Server

# A computation's error starts with the step and the type, which a record has no use for.
_PREAMBLE = re.compile(r"\AIn [^\n]*?: \w+: ")


class EdgeFleet(Fleet):
    """Runs a call on the clients' own machines. Its timeout is the server's deadline."""

    def __init__(self, server: Server) -> None:
        super().__init__()
        self._server, self._thread = server, ThreadPoolExecutor(1)

    def nodes(self) -> Mapping[int, str]:
        names = self._server.clients
        return {int.from_bytes(hashlib.sha256(x.encode()).digest()[:7]): x for x in names}

    def starter(self) -> Starter:
        def start(call: Call, future: Future[Reply]) -> None:
            done = self._thread.submit(self._reply, call)
            done.add_done_callback(lambda _: settle(future, done.exception() or done.result()))

        return start

    def _reply(self, call: Call) -> Reply:
        whole = call.envelope._replace(tensors=[bytes(x) for x in call.envelope.tensors])
        with use_context(ExecutionContext(self._server.executor)), contextlib.suppress(QuorumError):
            reply: Reply = contracts.calling(call.method)({call.node: whole})[call.node]
            return reply
        error = self._server.clients.attendance().failures[call.node]
        return _failure(call.node, call.server_round, error)


def _failure(client: str, server_round: int, error: Exception) -> ClientFailure:
    cause = error.__cause__ or error
    message, trace = _PREAMBLE.sub("", str(error)), str(cause.__cause__ or "").strip()
    if isinstance(cause, UpdateRefused):
        message = message.partition("\n")[0]  # The rest is a line of this package.
    return ClientFailure(Failure(client, server_round, type(cause).__name__, message, trace))
