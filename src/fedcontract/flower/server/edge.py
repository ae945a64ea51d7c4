"""Edge clients, which run on their own machines and connect to a `fedcontract.deploy` server."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fedcontract.executors.context import ExecutionContext
from fedcontract.executors.remote import QuorumError, UpdateRefused
from fedcontract.flower import contracts
from fedcontract.flower.common.logger import logger
from fedcontract.flower.failures import ClientFailure
from fedcontract.flower.messages import Message
from fedcontract.flower.server.client_manager import ClientManager
from fedcontract.flower.server.fleet import Call, Fleet, FleetProxy, Replies
from fedcontract.simulation.history import Failure
from fedcontract.tracing.context import use_context

if TYPE_CHECKING:
    from fedcontract.deploy import Server

_POLL_SECONDS = 0.05
# A computation's error starts with the step and the type, which a record has no use for.
_PREAMBLE = re.compile(r"\AIn [^\n]*?: \w+: ")


class EdgeFleet(Fleet):
    """Runs a call on the clients' own machines. Its timeout is the server's deadline."""

    def __init__(self, server: Server) -> None:
        self._server = server

    def run(self, call: Call) -> tuple[Replies, Message | None]:
        replies, mean = Replies(), None
        with use_context(ExecutionContext(self._server.executor)), contextlib.suppress(QuorumError):
            if call.layout is None:
                replies |= contracts.calling(call.method)(call.instructions)
            else:
                mean, reports = contracts.averaging()(call.zero, call.instructions)
                replies |= {client: Message((), *report) for client, report in reports.items()}
        for client, error in self._server.clients.attendance().failures.items():
            replies[client] = _set_aside(error) or _failure(client, call.server_round, error)
        return replies, mean

    @contextlib.contextmanager
    def registering_with(self, manager: ClientManager) -> Iterator[None]:
        """Within the block, the manager is told of each client that comes or goes."""
        stop = threading.Event()
        thread = threading.Thread(target=self._follow, args=(manager, stop), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()

    def _follow(self, manager: ClientManager, stop: threading.Event) -> None:
        known: dict[str, FleetProxy] = {}
        while not stop.wait(_POLL_SECONDS):
            connected = set(self._server.clients)
            for client in sorted(connected.symmetric_difference(known)):
                try:
                    if client in connected:
                        manager.register(known.setdefault(client, FleetProxy(client, self)))
                    else:
                        manager.unregister(known.pop(client))
                except Exception:  # One client must not keep the others from being registered.
                    logger.exception("The client manager failed on client %r.", client)
        for proxy in known.values():
            manager.unregister(proxy)


def _set_aside(error: BaseException | None) -> contracts.SetAside | None:
    while error is not None and not isinstance(error, contracts.SetAside):
        error = error.__cause__ or error.__context__
    return error


def _failure(client: str, server_round: int, error: Exception) -> ClientFailure:
    cause = error.__cause__ or error
    message, trace = _PREAMBLE.sub("", str(error)), str(cause.__cause__ or "").strip()
    if isinstance(cause, UpdateRefused):
        message = message.partition("\n")[0]  # The rest is a line of this package.
    return ClientFailure(Failure(client, server_round, type(cause).__name__, message, trace))
