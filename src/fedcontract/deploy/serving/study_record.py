"""What a server knows about one study while it is open."""

from __future__ import annotations

import numbers
import secrets
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from fedcontract.deploy import federation_pb2 as pb


class StudyStopped(RuntimeError):
    """A study's call or wait was ended from outside."""


@attrs.define(eq=False)
class StudyRecord:
    """A study's progress, and what it waits for. The study's thread writes it, and others read it.

    Fields are replaced and never changed in place, so a reader needs no lock.
    """

    study: pb.Study
    # The only sites that the study asks, if it has chosen some.
    sites: frozenset[str] | None = None
    # The sites that it knew of on an earlier server. They matter only if none are enrolled.
    expects: frozenset[str] = frozenset()
    # Clients keep frozen values under this id, so no study can look for another's.
    server_id: str = attrs.field(factory=lambda: secrets.token_hex(16))
    round: int = 0
    target: int = 0
    metrics: Mapping[str, float] = attrs.field(factory=dict)
    calls: int = 0
    has_begun: bool = False
    is_calling: bool = False
    waiting_for: str = ""
    undecided: Sequence[str] = ()
    # Why each client refused, if it did when it was last asked.
    refusals: Mapping[str, str] = attrs.field(factory=dict)
    stopped_because: str = ""
    cancelled: threading.Event = attrs.field(factory=threading.Event)

    @property
    def subject(self) -> str:
        """What the server's log calls the study."""
        return f"The study {self.study.id}" if self.study.id else "The server"

    @property
    def current_round(self) -> int:
        """The round of training that is under way, or else the number of the last call."""
        return self.round + 1 if self.round < self.target else self.calls

    def check_going(self) -> None:
        """Raise if the study is stopped, or if its present call is to end."""
        if self.stopped_because or self.cancelled.is_set():
            raise StudyStopped(self.stopped_because or "The call was cancelled.")

    def note_progress(self, done: int, target: int, metrics: Mapping[str, Any]) -> None:
        """Record a training's rounds. A metric keeps its value until a later round has one."""
        new = {name: float(x) for name, x in metrics.items() if isinstance(x, numbers.Real)}
        self.metrics = {**self.metrics, **new} if done >= self.round else new
        self.round, self.target = done, target

    def status(self) -> pb.StudyStatus:
        """The study as `fedcontract status` shows it."""
        undecided, waiting_for = self.undecided, self.waiting_for
        if self.stopped_because:
            state, reason = "stopped", self.stopped_because
        elif undecided or waiting_for:
            state, reason = "waiting", waiting_for or "approval"
        else:
            state, reason = "running" if self.is_calling or self.round < self.target else "idle", ""
        return pb.StudyStatus(
            id=self.study.id,
            name=self.study.name,
            analyst=self.study.analyst,
            state=state,
            reason=reason,
            round=self.round,
            target=self.target,
            metrics=self.metrics,
            undecided=undecided,
        )
