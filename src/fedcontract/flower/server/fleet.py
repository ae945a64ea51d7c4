"""Clients that one call of a contract reaches together, and the proxies that stand for them."""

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
    """One method on some clients. The models that have the `layout` are averaged, not kept."""

    method: str
    instructions: Mapping[str, Message]
    server_round: int
    timeout: float | None
    layout: Layout | None = None

    @property
    def zero(self) -> Message:
        """The mean of no models."""
        return RunningMean(self.layout or Layout(())).to_message()


Replies = dict[str, Message | SetAside | ClientFailure]


class Fleet(abc.ABC):
    """Virtual clients on an executor, or edge clients on a server."""

    @abc.abstractmethod
    def run(self, call: Call) -> tuple[Replies, Message | None]:
        """Each client's reply or failure, and the `RunningMean`, if the call has one."""

    def ask(
        self,
        method: str,
        instructions: Mapping[str, Any],
        server_round: int,
        timeout: float | None,
        layout: Layout | None = None,
    ) -> tuple[dict[str, Any], RunningMean | None]:
        """The same as `run`, with records in the place of messages.

        If a model is set aside, there is no mean: it stands in for each model that went into it.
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
        """Carry on from a `snapshot`."""


class FleetProxy(ClientProxy):
    """A member of a fleet. A call on it alone raises `ClientFailure` if the client fails."""

    def __init__(self, cid: str, fleet: Fleet) -> None:
        super().__init__(cid)
        self.fleet = fleet

    def __repr__(self) -> str:
        return f"<client {self.cid!r}>"

    def get_properties(
        self, ins: Any, timeout: float | None = None, group_id: int | None = None
    ) -> Any:
        return self._ask("get_properties", ins, timeout, group_id)

    def get_parameters(
        self, ins: Any, timeout: float | None = None, group_id: int | None = None
    ) -> Any:
        return self._ask("get_parameters", ins, timeout, group_id)

    def fit(self, ins: Any, timeout: float | None = None, group_id: int | None = None) -> Any:
        return self._ask("fit", ins, timeout, group_id)

    def evaluate(self, ins: Any, timeout: float | None = None, group_id: int | None = None) -> Any:
        return self._ask("evaluate", ins, timeout, group_id)

    def reconnect(
        self, ins: ReconnectIns, timeout: float | None = None, group_id: int | None = None
    ) -> DisconnectRes:
        """Does nothing: a fleet's clients are dismissed together, when the run is over."""
        return DisconnectRes("")

    def _ask(self, method: str, ins: Any, timeout: float | None, group_id: int | None) -> Any:
        result = self.fleet.ask(method, {self.cid: ins}, group_id or 0, timeout)[0][self.cid]
        if isinstance(result, ClientFailure):
            raise result
        return result
