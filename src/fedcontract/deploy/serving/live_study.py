"""A study that is open on a server: its rosters, which share one turn with the sites."""

from __future__ import annotations

import functools
import hashlib
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import attrs

from fedcontract.data.schema import Schema
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy.contracts import Contracts
from fedcontract.deploy.credentials import Credentials
from fedcontract.deploy.failures import TaskRefused
from fedcontract.deploy.payloads import Payload
from fedcontract.deploy.protocol import Limits, checked_name
from fedcontract.deploy.serving.executor import DeployedExecutor
from fedcontract.deploy.serving.gathering import Gatherer
from fedcontract.deploy.serving.lineage import Lineages
from fedcontract.deploy.serving.members import Members
from fedcontract.deploy.serving.roster import Clients
from fedcontract.deploy.serving.study_record import StudyRecord
from fedcontract.deploy.serving.tasks import Assignment, TaskQueue
from fedcontract.executors.terms import Terms
from fedcontract.tracing.computation import Computation

_ROSTERS_KEPT = 16


@attrs.frozen(eq=False)
class Shared:
    """The parts of a server that every study uses."""

    members: Members
    tasks: TaskQueue
    contracts: Contracts
    limits: Limits
    credentials: Credentials | None
    deadline: float
    grace: float
    is_standing: bool = False


class LiveStudy:
    """One analyst's use of the sites. Its calls run one at a time, beside other studies' calls.

    While `cancelled` is set, its calls and waits raise `StudyStopped`, but the study stays open.
    """

    def __init__(
        self, shared: Shared, record: StudyRecord, terms: Terms, *, on_close: Callable[[], None]
    ) -> None:
        study = record.study
        self.id, self.name, self.analyst = study.id, study.name, study.analyst
        self.record, self.terms, self.cancelled = record, terms, record.cancelled
        self._shared, self._on_close = shared, on_close
        self._turn, self._lineages = threading.RLock(), Lineages()
        self._lock = threading.Lock()
        self._rosters: dict[bytes, Clients] = {}
        self.is_closed = False

    @property
    def undecided(self) -> Sequence[str]:
        """The sites whose officers the study is waiting for."""
        return self.record.undecided

    @property
    def waiting_for(self) -> str:
        """The absent sites that the study is waiting for, as part of a sentence."""
        return self.record.waiting_for

    @property
    def is_stopped(self) -> bool:
        """Whether the study can make no more calls."""
        return bool(self.record.stopped_because)

    def clients(
        self,
        data_set: str = "",
        schema: Schema | None = None,
        batch_size: int | None = None,
        shuffle: bool | None = None,
    ) -> Clients:
        """The sites, as holders of one of their data sets, which they read in this way."""
        shared = self._shared
        file = None if schema is None else shared.contracts.share(schema.to_json().encode())
        reading = pb.Reading(
            data_set=data_set and checked_name(data_set),
            schema=None if file is None else file.sha256,
            batch_size=batch_size,
        )
        if shuffle is not None:
            reading.shuffle = shuffle
        with self._lock:
            key = reading.SerializeToString()
            if (roster := self._rosters.pop(key, None)) is None:
                executor = DeployedExecutor(
                    self._gatherer(reading),
                    contracts=shared.contracts,
                    schema_file=file,
                    terms=self.terms,
                    turn=self._turn,
                    lineages=self._lineages,
                    limits=shared.limits,
                    credentials=shared.credentials,
                )
                recut = functools.partial(self.clients, data_set, schema)
                roster = Clients(executor, schema, recut, shares_sites=shared.is_standing)
                roster.cuts_batches = shared.is_standing or schema is not None
            self._rosters = dict([*self._rosters.items(), (key, roster)][-_ROSTERS_KEPT:])
        return roster

    def offer(self, calls: Iterable[tuple[Computation, Clients]], *, has_run: bool = False) -> None:
        """Once the sites are there, put contracts before their officers. It awaits no decision.

        Contracts that `has_run` on an earlier server will wait only for a quorum of decisions.
        """
        for computation, roster in calls:
            roster.executor.offer(computation.body, roster.ready(), has_run=has_run)

    def hand_over(self, model: Path, round: int, sites: Iterable[str]) -> list[str]:
        """Send a model's file to those of the sites that are connected, and return who is done.

        A site that refuses the file is done too. One that fails, as on a full disk, is not.
        """
        file, members = model.read_bytes(), self._shared.members
        keep = pb.Keep(file_name=model.name, round=round, sha256=hashlib.sha256(file).hexdigest())
        here = sorted(set(members.connected()).intersection(sites))
        asked = [site for site in here if members.hello_of(site).serves_studies]
        tasks = {site: Assignment(pb.Task(keep=keep), Payload([file])) for site in asked}
        with self._turn:
            failed = self._gatherer(pb.Reading()).gather(tasks)
        return [site for site in here if site not in failed or _is_refusal(failed[site])]

    def status(self) -> pb.StudyStatus:
        """The study as `fedcontract status` shows it."""
        return self.record.status()

    def stop(self, reason: str = "The study was stopped.") -> None:
        """Have its present and later calls and waits raise `StudyStopped`."""
        self.record.stopped_because = self.record.stopped_because or reason

    def close(self) -> None:
        """Stop the study, and free its place at the server and at the sites."""
        with self._lock:
            was_closed, self.is_closed, self._rosters = self.is_closed, True, {}
        if not was_closed:
            self.stop("The study is closed.")
            self._on_close()

    def _gatherer(self, reading: pb.Reading) -> Gatherer:
        shared = self._shared
        return Gatherer(
            tasks=shared.tasks,
            members=shared.members,
            record=self.record,
            reading=reading,
            deadline=shared.deadline,
            grace=shared.grace,
        )


def _is_refusal(error: Exception) -> bool:
    return type(error.__cause__).__name__ == TaskRefused.__name__
