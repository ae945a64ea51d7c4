"""The requests that a site has put before its officer, and the decisions, in the work folder."""

from __future__ import annotations

import contextlib
import datetime
import hashlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path

import attrs
import filelock

from fedcontract.deploy.failures import NotApproved, TaskRefused
from fedcontract.deploy.participation.client_context import Request, request_id
from fedcontract.deploy.participation.logbook import LONGEST_NAME, Logbook
from fedcontract.deploy.site.settings import RECORD_SUMS, WITHIN_BUDGET, Settings
from fedcontract.safe_files import replacing

WAITING, APPROVED, REJECTED, WITHDRAWN = STATES = "waiting", "approved", "rejected", "withdrawn"
FORMAT_VERSION = 1
SHORT_ID = 12

_log = logging.getLogger("fedcontract")


@attrs.frozen(kw_only=True)
class ApprovalRequest:
    """An analyst's wish to run a contract on a data set under a schema, and what became of it.

    A decision covers those four, for any study. `study` and `study_name` tell which asked first.
    `contract` and `schema` are SHA-256 hashes, and `size` is the bytes of their files.
    """

    contract: str
    analyst: str
    data_set: str
    schema: str
    name: str
    columns: tuple[str, ...] = attrs.field(converter=tuple)
    study: str
    study_name: str
    size: int
    asked: str
    state: str = attrs.field(default=WAITING, validator=attrs.validators.in_(STATES))
    decided: str = ""
    by: str = ""
    reason: str = ""

    @property
    def id(self) -> str:
        """The hash of all that a decision covers. Commands take its first digits."""
        return request_id(self.contract, self.analyst, self.data_set, self.schema)


class RequestFolder:
    """The folder `approvals`, which the site and its officer's commands share.

    Every file is named by a hash that the site has computed, and never by the server's words.
    """

    def __init__(self, work_dir: Path) -> None:
        self.path = work_dir / "approvals"

    def all(self) -> list[ApprovalRequest]:
        """Every request, the oldest first."""
        found = (self.get(path.stem) for path in self.path.glob("*.request"))
        return sorted(filter(None, found), key=lambda request: request.asked)

    def get(self, whole_id: str) -> ApprovalRequest | None:
        """The request with this id, if there is one."""
        path = self.path / f"{whole_id}.request"
        try:
            fields = dict(json.loads(path.read_bytes()))
            if fields.pop("format_version") == FORMAT_VERSION:
                if (request := ApprovalRequest(**fields)).id == whole_id:
                    return request
        except FileNotFoundError:
            return None
        except (KeyError, RecursionError, TypeError, ValueError):
            pass
        raise ValueError(
            f"{path} is damaged, or of a newer release. Delete it to be asked again."
        ) from None

    def save(self, request: ApprovalRequest) -> None:
        """Write a request. The folder must be `locked`."""
        fields = {"format_version": FORMAT_VERSION, **attrs.asdict(request)}
        with replacing(self.path / f"{request.id}.request", private=True) as file:
            file.write(json.dumps(fields).encode())

    def file(self, sha256: str) -> bytes:
        """A contract or a schema that a request names."""
        contents = (path := self.path / sha256).read_bytes()
        if hashlib.sha256(contents).hexdigest() != sha256:
            raise ValueError(f"{path} has been changed, so it is not what the analyst would run.")
        return contents

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other threads and processes from writing."""
        self.path.mkdir(mode=0o700, exist_ok=True)
        with filelock.FileLock(self.path / "lock", mode=0o600):
            yield

    def approval_of(self, request: Request, settings: Settings, logbook: Logbook) -> str:
        """On what grounds a request may run. If it has none, it is put before the officer.

        A rejection holds whatever the settings waive.
        """
        known, place = self.get(request.id), request.contract.plan.name
        if known is not None and known.state == APPROVED:
            return "officer"
        if known is not None and known.state != WAITING:
            verb = "rejected it" if known.state == REJECTED else "withdrawn its approval"
            raise NotApproved(request.id, place, f"The site's officer has {verb}. {known.reason}")
        if waiver := _waiver_for(request, settings):
            return waiver
        if known is None:
            self._add(request, settings, logbook)
        reason = f"It waits for the site's officer, as request {request.id[:SHORT_ID]}."
        raise NotApproved(request.id, place, reason, is_pending=True)

    def _add(self, request: Request, settings: Settings, logbook: Logbook) -> None:
        study, rules = request.study, settings.approval
        if max(map(len, (study.id, study.name, study.analyst))) > LONGEST_NAME:
            raise TaskRefused(f"A study's names are limited to {LONGEST_NAME} characters.")
        files = {x.sha256: x.file for x in (request.contract, request.schema_file) if x}
        new = ApprovalRequest(
            **request.facts,
            analyst=study.analyst,
            study=study.id,
            study_name=study.name,
            size=sum(map(len, files.values())),
            asked=now(),
        )
        with self.locked():
            if self.get(new.id) is not None:
                return
            sizes = [x.size for x in self.all() if x.state == WAITING]
            if len(sizes) >= rules.max_waiting or sum(sizes) + new.size > rules.max_waiting_bytes:
                raise TaskRefused(
                    f"This site has no room for a contract of {new.size:,} bytes to wait for "
                    f"approval. It allows {rules.max_waiting:,} contracts (max_waiting) and "
                    f"{rules.max_waiting_bytes:,} bytes (max_waiting_bytes), and has "
                    f"{len(sizes):,} and {sum(sizes):,}. Its officer can decide on those."
                )
            for sha256, contents in files.items():
                with replacing(self.path / sha256, private=True) as file:
                    file.write(contents)
            self.save(new)
        logbook.of_study(study).write(WAITING, request=new.id, **request.facts)
        _log.warning("Request %s waits for approval. See fedcontract approvals.", new.id[:SHORT_ID])


def now() -> str:
    """The time, as a request records it."""
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")


def _waiver_for(request: Request, settings: Settings) -> str | None:
    rules, proof = settings.approval, request.contract.proof
    if not rules.required:
        return "not_required"
    # Each call is checked against what is left of the budget.
    if WITHIN_BUDGET in rules.waive and settings.policy.has_budget and proof.leak is None:
        return WITHIN_BUDGET
    if RECORD_SUMS in rules.waive and proof.beyond_record_sums is None:
        return RECORD_SUMS
    return None
