"""Clients that one call of a contract reaches together, and the proxies that stand for them."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import Any

import attrs

from fedcontract.executors.remote import UpdateRefused
from fedcontract.flower import messages
from fedcontract.flower.common.typing import DisconnectRes, ReconnectIns
from fedcontract.flower.failures import ClientFailure
from fedcontract.flower.messages import METHODS, Message
from fedcontract.flower.server.client_proxy import ClientProxy
from fedcontract.flower.updates import RunningMean, Shapes


@attrs.frozen(eq=False)
class Call:
    """One method on some clients. With `shapes`, their models are averaged and not handed back."""

    method: str
    instructions: Mapping[str, Message]
    server_round: int
    timeout: float | None
    shapes: Shapes | None = None

    @property
    def zero(self) -> Message:
        """The mean of no models."""
        return RunningMean(self.shapes or ()).to_message()


Replies = dict[str, Message | ClientFailure]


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
        shapes: Shapes | None = None,
    ) -> tuple[dict[str, Any], RunningMean | None]:
        """The same as `run`, with records in the place of messages."""
        takes, gives = METHODS[method]
        sent = {client: messages.encode(ins, takes) for client, ins in instructions.items()}
        replies, mean = self.run(Call(method, sent, server_round, timeout, shapes))
        results: dict[str, Any] = dict(replies)
        for client, reply in replies.items():
            if isinstance(reply, Message):
                try:
                    results[client] = messages.decode(reply, gives)
                except ValueError as error:
                    results[client] = ClientFailure.of(client, server_round, UpdateRefused(error))
        return results, None if mean is None else RunningMean.from_message(mean)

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
