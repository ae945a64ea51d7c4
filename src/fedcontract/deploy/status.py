"""What a server reports of its studies, clients, rounds, bytes and failures."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import attrs

from fedcontract.deploy import federation_pb2 as pb
from fedcontract.escaping import printable

_MOST_NAMED = 10

_Record = TypeVar("_Record")


@attrs.frozen
class ClientStatus:
    """A client that is enrolled, revoked or was heard from. `is_working` means that it owes a task.

    Its `state` is "working", "idle", "refusing", "away" or "revoked", and `reason` may say why.
    `certificate_ends` is in seconds since 1970, and is 0 if the server has seen no certificate.
    """

    id: str
    is_connected: bool
    is_working: bool
    answers: int
    failures: int
    bytes_down: int
    bytes_up: int
    state: str
    reason: str
    certificate_ends: int


@attrs.frozen
class StudyStatus:
    """A study, with the rounds of training that are done out of its `target`.

    `reason` says what it waits for or why it has ended, and `undecided` are the sites that have yet
    to decide on a contract. Unless it `is_submitted`, it ends with its analyst's connection.
    """

    id: str
    name: str
    analyst: str
    state: str
    reason: str
    round: int
    target: int
    metrics: Mapping[str, float]
    undecided: Sequence[str]
    is_submitted: bool


@attrs.frozen
class Incident:
    """A failure or a refusal. `type` is the name of the exception's class, and `study` an id."""

    client: str
    round: int
    type: str
    message: str
    study: str


@attrs.frozen
class Status:
    """A server's studies, and its record since it started, in which a round is any call."""

    rounds_started: int
    rounds_finished: int
    bytes_down: int
    bytes_up: int
    clients: Sequence[ClientStatus]
    incidents: Sequence[Incident]
    studies: Sequence[StudyStatus] = ()
    warnings: Sequence[str] = ()

    def __str__(self) -> str:
        members = [client for client in self.clients if client.state != "revoked"]
        totals = [
            f"Rounds: {self.rounds_finished:,} finished of {self.rounds_started:,} started"
            + (", in all studies since the server started" if self.studies else ""),
            f"Bytes: {self.bytes_down:,} down and {self.bytes_up:,} up",
            f"Clients: {sum(x.is_connected for x in members):,} connected of {len(members):,}",
        ]
        failures = [printable(_failure_line(incident)) for incident in self.incidents]
        parts = [
            "\n".join(printable(f"Warning: {warning}") for warning in self.warnings),
            "\n".join(totals),
            studies_table(self.studies),
            _clients_table(self.clients),
            "\n".join(["Latest failures:", *failures]) if failures else "",
        ]
        return "\n\n".join(filter(None, parts))


def status_in(message: pb.Status) -> Status:
    """Convert a status message to a `Status`."""
    return attrs.evolve(
        _record(Status, message),
        clients=tuple(map(_client_in, message.clients)),
        incidents=tuple(_record(Incident, incident) for incident in message.incidents),
        studies=tuple(map(study_in, message.studies)),
        warnings=tuple(message.warnings),
    )


def study_in(message: pb.StudyStatus) -> StudyStatus:
    """Convert a study's status message to a `StudyStatus`."""
    return attrs.evolve(
        _record(StudyStatus, message),
        metrics=dict(sorted(message.metrics.items())),
        undecided=tuple(message.undecided),
    )


def studies_table(studies: Iterable[StudyStatus]) -> str:
    """A table of studies that is safe to print. It is empty if there are none."""
    rows = []
    for x in studies:
        progress = f"{x.round:,} of {x.target:,}" if x.target else "-"
        metrics = ", ".join(f"{name} {value:.4g}" for name, value in x.metrics.items())
        undecided = ", ".join(x.undecided[:_MOST_NAMED])
        if others := len(x.undecided[_MOST_NAMED:]):
            undecided += f" and {others:,} more"
        notes = {"metrics": metrics, "still to decide": undecided, "reason": _first_line(x.reason)}
        rows.append(([x.id, x.name, x.analyst, x.state, progress], notes))
    return table(["study", "name", "analyst", "state", "round"], "<<<<>", rows)


def as_json(record: Status | StudyStatus) -> str:
    """A record as JSON that is safe to print. A metric that is not finite becomes null."""

    def plain(_: object, __: object, value: object) -> object:
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(attrs.asdict(record, value_serializer=plain), indent=2, allow_nan=False)


def _client_in(message: pb.Status.Client) -> ClientStatus:
    # A server of an earlier release gives no state.
    state = "away" if not message.is_connected else "working" if message.is_working else "idle"
    return attrs.evolve(_record(ClientStatus, message), state=message.state or state)


def _record(kind: type[_Record], message: Any) -> _Record:
    fields: Any = attrs.fields(kind)  # type: ignore[arg-type]
    return kind(**{field.name: getattr(message, field.name) for field in fields})


def _clients_table(clients: Sequence[ClientStatus]) -> str:
    rows = []
    for x in clients:
        counts = (f"{count:,}" for count in (x.answers, x.failures, x.bytes_down, x.bytes_up))
        rows.append(([x.id, x.state, *counts], {"reason": _first_line(x.reason)}))
    heading = ["client", "state", "answers", "failures", "bytes down", "bytes up"]
    return table(heading, "<<>>>>", rows)


def _failure_line(incident: Incident) -> str:
    study = f"study {incident.study}, " if incident.study else ""
    place = f"{study}round {incident.round}, {incident.client}"
    return f"  {place}: {incident.type}: {_first_line(incident.message)}"


def table(heading: list[str], sides: str, rows: Sequence[tuple[list[str], dict[str, str]]]) -> str:
    """Aligned rows, each with its notes below it. Without rows, there is no heading either."""
    escaped = [([*map(printable, cells)], notes) for cells, notes in [(heading, {}), *rows]]
    widths = [max(len(cells[at]) for cells, _ in escaped) for at in range(len(heading))]
    lines = []
    for cells, notes in escaped:
        aligned = zip(cells, sides, widths, strict=True)
        lines.append("  ".join(f"{cell:{side}{width}}" for cell, side, width in aligned))
        lines += [f"  {label}: {printable(x)}" for label, x in notes.items() if x]
    return "\n".join(lines) if rows else ""


def _first_line(text: str) -> str:
    return text.partition("\n")[0]
