"""A fleet's nodes as the classic API sees them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from fedcontract.executors.remote import UpdateRefused
from fedcontract.flower.common.typing import DisconnectRes, ReconnectIns
from fedcontract.flower.failures import ClientFailure
from fedcontract.flower.fleet import Call, Fleet
from fedcontract.flower.server.client_proxy import ClientProxy
from fedcontract.flower.wire import classic


def ask(
    fleet: Fleet,
    method: str,
    instructions: Mapping[str, Any],
    server_round: int,
    timeout: float | None,
) -> Iterator[tuple[str, Any]]:
    """Each client's id and its result or failure, as they arrive."""
    takes, gives = classic.METHODS[method]
    calls = [
        Call(client, method, classic.encode(ins, takes), server_round, timeout)
        for client, ins in instructions.items()
    ]
    for at, reply in fleet.run(calls):
        client = calls[at].node
        try:
            outcome = reply if isinstance(reply, ClientFailure) else classic.decode(reply, gives)
        except ValueError as error:
            outcome = ClientFailure.of(client, server_round, UpdateRefused(error))
        yield client, outcome


def _proxy_method(method: str) -> Any:
    """The method of `FleetProxy` that calls the client's method of this name."""

    def call(
        self: FleetProxy, ins: Any, timeout: float | None = None, group_id: int | None = None
    ) -> Any:
        [(_, result)] = ask(self.fleet, method, {self.cid: ins}, group_id or 0, timeout)
        if isinstance(result, ClientFailure):
            raise result
        return result

    return call


class FleetProxy(ClientProxy):
    """One client of a fleet. Calling it directly raises `ClientFailure` if the client fails."""

    def __init__(self, cid: str, fleet: Fleet, node_id: int) -> None:
        super().__init__(cid)
        self.fleet, self.node_id = fleet, node_id

    def __repr__(self) -> str:
        return f"<client {self.cid!r}>"

    get_properties = _proxy_method("get_properties")
    get_parameters = _proxy_method("get_parameters")
    fit = _proxy_method("fit")
    evaluate = _proxy_method("evaluate")

    def reconnect(
        self, ins: ReconnectIns, timeout: float | None = None, group_id: int | None = None
    ) -> DisconnectRes:
        """Does nothing: a fleet's clients are dismissed together, when the run is over."""
        return DisconnectRes("")
