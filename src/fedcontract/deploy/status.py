"""What a server reports of its clients, rounds, bytes and failures."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import attrs

from fedcontract.deploy import federation_pb2 as pb
from fedcontract.escaping import printable

_Record = TypeVar("_Record")


@attrs.frozen
class ClientStatus:
    """A client that is enrolled or was heard from. `is_working` means that it owes a task."""

    id: str
    is_connected: bool
    is_working: bool
    answers: int
    failures: int
    bytes_down: int
    bytes_up: int


@attrs.frozen
class Incident:
    """A failure or a refusal. `type` is the name of the exception's class."""

    client: str
    round: int
    type: str
    message: str


@attrs.frozen
class Status:
    """A server's record since it started. A round is any call that needs clients."""

    rounds_started: int
    rounds_finished: int
    bytes_down: int
    bytes_up: int
    clients: Sequence[ClientStatus]
    incidents: Sequence[Incident]

    def __str__(self) -> str:
        connected = sum(client.is_connected for client in self.clients)
        lines = [
            f"Rounds: {self.rounds_finished:,} finished of {self.rounds_started:,} started",
            f"Bytes: {self.bytes_down:,} down and {self.bytes_up:,} up",
            f"Clients: {connected:,} connected of {len(self.clients):,}",
        ]
        if self.clients:
            heading = ["client", "state", "answers", "failures", "bytes down", "bytes up"]
            lines += ["", *_table([heading, *map(_row, self.clients)])]
        if self.incidents:
            lines += ["", "Latest failures:"]
            lines += [
                f"  round {x.round}, {x.client}: {x.type}: {x.message.partition(chr(10))[0]}"
                for x in self.incidents
            ]
        return "\n".join(map(printable, lines))


def status_in(message: pb.Status) -> Status:
    """Convert a status message to a `Status`."""
    return attrs.evolve(
        _record(Status, message),
        clients=tuple(_record(ClientStatus, client) for client in message.clients),
        incidents=tuple(_record(Incident, incident) for incident in message.incidents),
    )


def _record(kind: type[_Record], message: Any) -> _Record:
    fields: Any = attrs.fields(kind)  # type: ignore[arg-type]
    return kind(**{field.name: getattr(message, field.name) for field in fields})


def _row(client: ClientStatus) -> list[str]:
    state = "away" if not client.is_connected else "working" if client.is_working else "idle"
    counts = client.answers, client.failures, client.bytes_down, client.bytes_up
    return [client.id, state, *(f"{count:,}" for count in counts)]


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligned = (zip(row, "<<>>>>", widths, strict=True) for row in rows)
    return ["  ".join(f"{cell:{side}{width}}" for cell, side, width in row) for row in aligned]
