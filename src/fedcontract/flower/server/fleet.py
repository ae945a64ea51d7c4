"""A fleet is a set of clients that one call of a contract reaches. Each client has a proxy."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import Any

import attrs

from fedcontract.executors.remote import UpdateRefused
from fedcontract.fingerprints.settings import Settings
from fedcontract.flower import messages
from fedcontract.flower.common.parameter import ndarrays_to_parameters
from fedcontract.flower.common.typing import DisconnectRes, FitRes, ReconnectIns
from fedcontract.flower.contracts import SetAside
from fedcontract.flower.failures import ClientFailure
from fedcontract.flower.layouts import Layout
from fedcontract.flower.messages import METHODS, Message
from fedcontract.flower.server.client_proxy import ClientProxy
from fedcontract.flower.updates import RunningMean


@attrs.frozen(eq=False)
class Call:
    """A call of one method on some clients. Models that fit `layout` are averaged, not kept."""

    method: str
    instructions: Mapping[str, Message]
    server_round: int
    timeout: float | None
    layout: Layout | None = None

    @property
    def zero(self) -> Message:
        """An empty `RunningMean`, as a message."""
        return RunningMean(self.layout or Layout(())).to_message()


Replies = dict[str, Message | SetAside | ClientFailure]


class Fleet(abc.ABC):
    """Virtual clients on an executor, or edge clients on a server."""

    @abc.abstractmethod
    def run(self, call: Call) -> tuple[Replies, Message | None]:
        """Run a call. Returns each client's reply or failure, and the mean if there is a layout."""

    def ask(
        self,
        method: str,
        instructions: Mapping[str, Any],
        server_round: int,
        timeout: float | None,
        layout: Layout | None = None,
    ) -> tuple[dict[str, Any], RunningMean | None]:
        """Like `run`, but this takes and returns Flower's records and not messages.

        If any model is set aside, no mean is returned. Each result that went into the mean then has
        the mean as its model.
        """
        takes, gives = METHODS[method]
        sent = {client: messages.encode(ins, takes) for client, ins in instructions.items()}
        replies, total = self.run(Call(method, sent, server_round, timeout, layout))
        results: dict[str, Any] = dict(replies)
        for client, reply in replies.items():
            if not isinstance(reply, ClientFailure):
                message = reply.reply if isinstance(reply, SetAside) else reply
                try:
                    results[client] = messages.decode(message, gives)
                except ValueError as error:
                    results[client] = ClientFailure.of(client, server_round, UpdateRefused(error))
        mean = None if total is None else RunningMean.from_message(total)
        if mean is None or not any(isinstance(reply, SetAside) for reply in replies.values()):
            return results, mean
        stand_in = ndarrays_to_parameters(mean.result() or [])
        for client, result in results.items():
            if isinstance(result, FitRes) and isinstance(replies[client], Message):
                result.parameters = stand_in
        return results, None

    def settings(self) -> Settings:
        """For a checkpoint: what the clients run, as far as the server knows it."""
        return {}

    def snapshot(self) -> tuple[dict[str, int], dict[str, Message]]:
        """For a checkpoint: the fleet's own counters, and each client's state that it holds."""
        return {}, {}

    def restore(self, counters: Mapping[str, int], states: Mapping[str, Message]) -> None:  # noqa: B027
        """Restore the counters and states that `snapshot` gave."""


def _proxy_method(method: str) -> Any:
    """The method of `FleetProxy` that calls the client's method of this name."""

    def call(
        self: FleetProxy, ins: Any, timeout: float | None = None, group_id: int | None = None
    ) -> Any:
        result = self.fleet.ask(method, {self.cid: ins}, group_id or 0, timeout)[0][self.cid]
        if isinstance(result, ClientFailure):
            raise result
        return result

    return call


class FleetProxy(ClientProxy):
    """One client of a fleet. Calling it directly raises `ClientFailure` if the client fails."""

    def __init__(self, cid: str, fleet: Fleet) -> None:
        super().__init__(cid)
        self.fleet = fleet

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
