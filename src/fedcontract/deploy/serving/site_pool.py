"""What all of a server's studies share: its sites, their tasks, its policy and its limits."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Iterable

import attrs

from fedcontract.audit import admission
from fedcontract.audit.policy import Policy
from fedcontract.compiler.staging import plan_of
from fedcontract.data.schema import Schema
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy import protocol
from fedcontract.deploy.contracts import Contracts
from fedcontract.deploy.credentials import Credentials, Holder, is_revoked
from fedcontract.deploy.protocol import Limits
from fedcontract.deploy.serving.footprint import server_bytes
from fedcontract.deploy.serving.live_study import LiveStudy, Shared
from fedcontract.deploy.serving.members import Members
from fedcontract.deploy.serving.study_record import StudyRecord
from fedcontract.deploy.serving.tasks import TaskQueue
from fedcontract.executors.terms import Terms
from fedcontract.ir import nodes

# The aggregate of fewer sites is one site's input.
_SMALLEST_COHORT = 2


class LimitReached(Exception):
    """A request would take the server past one of its `Limits`."""


class SitePool:
    """A server's sites, and the studies that are open on them. It is thread-safe."""

    def __init__(
        self,
        *,
        credentials: Credentials | None,
        limits: Limits,
        policy: Policy,
        announced: Iterable[nodes.Body],
        deadline: float,
        grace: float,
    ) -> None:
        if policy.max_rounds is not None:
            raise ValueError("max_rounds counts a site's rounds, so a server's policy has none.")
        self.limits, self.policy = limits, policy
        self.members, self.contracts = Members(limits, credentials), Contracts(announced)
        self.tasks = TaskQueue(self.members)
        self._shared = Shared(
            self.members, self.tasks, self.contracts, limits, credentials, deadline, grace
        )
        self._lock = threading.Lock()
        self._studies: dict[str, LiveStudy] = {}

    @property
    def studies(self) -> dict[str, LiveStudy]:
        """The analysts' open studies, by id."""
        with self._lock:
            return dict(self._studies)

    @property
    def min_cohort(self) -> int:
        """The fewest sites that a result for an analyst may cover."""
        return max(self.policy.min_cohort, 1 if self.policy.allow_as_is else _SMALLEST_COHORT)

    def admit(self, file: bytes, schema: Schema | None = None) -> nodes.Body:
        """The computation in an analyst's file, or else a `PolicyError` or `LimitReached`."""
        body = admission.admit(self.policy, file, schema).body
        if (needed := server_bytes(plan_of(body))) > (most := self.limits.max_working_bytes):
            raise LimitReached(
                f"The contract would hold {needed:,} bytes of tensors at the server at once, "
                f"but max_working_bytes is {most:,}."
            )
        self.contracts.note_file(body, file)
        return body

    def is_revoked(self, holder: Holder) -> bool:
        """Whether a certificate is revoked. While the list cannot be read, this is false."""
        credentials = self._shared.credentials
        try:
            return credentials is not None and is_revoked(credentials, holder)
        except ValueError:
            return False

    def status(self, own: LiveStudy) -> pb.Status:
        """The sites and the open studies. The server's `own` study is shown once it has begun."""
        status, studies = self.members.status(), list(self.studies.values())
        studies[:0] = [own] if own.record.calls or own.record.target else []
        status.studies.extend(study.status() for study in studies)
        for client in status.clients:
            owed = self.tasks.all_owed(client.id)
            client.is_working = any(not x.task.HasField("offer") for x in owed)
            refusals = {x.record.refusals.get(client.id, "") for x in studies} - {""}
            if client.state == "idle" and refusals:
                client.state, client.reason = "refusing", "; ".join(sorted(refusals))
            elif client.state == "idle" and client.is_working:
                client.state = "working"
        return status

    def own_study(self, terms: Terms) -> LiveStudy:
        """The study of the program that made the server, which no policy or limit applies to."""
        return LiveStudy(self._shared, StudyRecord(pb.Study()), terms, on_close=lambda: None)

    def open_study(
        self,
        analyst: str,
        name: str,
        *,
        terms: Terms,
        study_id: str | None = None,
        sites: Iterable[str] | None = None,
    ) -> LiveStudy:
        """Open a study for an analyst, or raise `LimitReached`. Close it when it is done."""
        study = pb.Study(
            id=study_id or secrets.token_hex(8), name=protocol.checked_name(name), analyst=analyst
        )
        with self._lock:
            self.members.check_open()
            if study.id in self._studies:
                raise ValueError(f"The study {study.id} is open already.")
            if len(self._studies) >= self.limits.max_studies:
                raise LimitReached(
                    f"The server has {self.limits.max_studies} open studies, which is its limit "
                    "(max_studies). Close or stop one, or try again later."
                )
            self._studies[study.id] = opened = LiveStudy(
                attrs.evolve(self._shared, is_standing=True),
                StudyRecord(study, None if sites is None else frozenset(sites)),
                attrs.evolve(terms, min_cohort=self.min_cohort),
                on_close=lambda: self._forget(study.id),
            )
        return opened

    def _forget(self, study_id: str) -> None:
        with self._lock:
            del self._studies[study_id]
        for client in self.members.connected():
            self.members.tell(client, pb.Notice(closed=study_id))
