"""A fleet's nodes as the classic API sees them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fedcontract.executors.remote import UpdateRefused
from fedcontract.flower.aggregation.layouts import Layout, LayoutMismatch
from fedcontract.flower.aggregation.updates import RunningMean, readable
from fedcontract.flower.common.parameter import ndarrays_to_parameters
from fedcontract.flower.common.typing import Code, DisconnectRes, FitRes, ReconnectIns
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
    layout: Layout | None = None,
) -> tuple[dict[str, Any], RunningMean | None]:
    """Each client's result or failure. Models that fit a `layout` are averaged, and not kept.

    If any model does not fit, no mean is returned. Each result that went into the mean then has
    the mean as its model.
    """
    takes, gives = classic.METHODS[method]
    calls = [
        Call(client, method, classic.encode(ins, takes), server_round, timeout)
        for client, ins in instructions.items()
    ]
    results, averaged = dict[str, Any](), list[FitRes]()
    mean, has_misfits = None if layout is None else RunningMean(layout), False
    for at, reply in fleet.run(calls):
        client = calls[at].node
        if isinstance(reply, ClientFailure):
            results[client] = reply
            continue
        try:
            whole = reply._replace(tensors=[bytes(x) for x in reply.tensors])
            result = results[client] = classic.decode(whole, gives)
            if mean is not None and result.status.code is Code.OK and result.num_examples:
                mean.add(readable(result.parameters), result.num_examples)
                result.parameters.tensors = []
                averaged.append(result)
        except LayoutMismatch:
            has_misfits = True
        except ValueError as error:
            results[client] = ClientFailure.of(client, server_round, UpdateRefused(error))
    if mean is None or not has_misfits:
        return results, mean
    stand_in = ndarrays_to_parameters(mean.result() or [])
    for result in averaged:
        result.parameters = stand_in
    return results, None


def _proxy_method(method: str) -> Any:
    """The method of `FleetProxy` that calls the client's method of this name."""

    def call(
        self: FleetProxy, ins: Any, timeout: float | None = None, group_id: int | None = None
    ) -> Any:
        result = ask(self.fleet, method, {self.cid: ins}, group_id or 0, timeout)[0][self.cid]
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
