"""What a site's officer does: see what waits, read its audit, and decide."""

from __future__ import annotations

import getpass
import os
import tempfile
from collections.abc import Iterator

import attrs

from fedcontract import audit
from fedcontract.audit.reports import examine
from fedcontract.audit.views import USUAL_DELTA
from fedcontract.compiler.staging import plan_of
from fedcontract.data.schema import Schema
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy.participation.logbook import Logbook
from fedcontract.deploy.site import checking, requests
from fedcontract.deploy.site.requests import ApprovalRequest, RequestFolder
from fedcontract.deploy.site.settings import Settings
from fedcontract.escaping import as_word, printable
from fedcontract.types.algebra import SequenceType

_SHORTEST_ID = 6
_STATE = (
    "It uses state at this site, which may hold anything that this analyst's other contracts "
    "have read."
)


class Approvals:
    """The requests of the site that has this file. It may be running, and follows each decision.

    A request is named by its `id`, or by the first six or more digits of that.
    """

    def __init__(self, file: str | os.PathLike[str]) -> None:
        self._settings = Settings.read(file)
        self._folder = RequestFolder(self._settings.work_dir)
        if self._settings.work_dir.exists():  # A glob takes a forbidden folder for an empty one.
            os.scandir(self._settings.work_dir).close()

    def requests(self) -> list[ApprovalRequest]:
        """Every request, decided or not, the oldest first."""
        return self._folder.all()

    def waiting(self) -> list[ApprovalRequest]:
        """The requests that have no decision yet."""
        return [request for request in self.requests() if request.state == requests.WAITING]

    def find(self, request_id: str) -> ApprovalRequest:
        """The one request whose id starts like this."""
        if len(start := request_id.strip().lower()) < _SHORTEST_ID:
            raise ValueError(f"Give at least {_SHORTEST_ID} digits of an id, not {request_id!r}.")
        found = [request for request in self.requests() if request.id.startswith(start)]
        if not found:
            raise ValueError(f"This site has no request {request_id!r:.100}.")
        if len(found) > 1:
            raise ValueError(f"{start} is the start of {' and of '.join(x.id for x in found)}.")
        return found[0]

    def audit(self, request_id: str) -> str:
        """Who asks for what, and the audit of the contract, as text that is safe to print."""
        request, policy = self.find(request_id), self._settings.policy
        schema, file = self._schema(request), self._folder.file(request.contract)
        report = audit.report(file, schema=schema)
        heading = [*self._heading(request), *[_STATE] * bool(report.client_state)]
        parts = ["\n".join(heading), report.to_text(delta=policy.delta or USUAL_DELTA)]
        if schema is not None:
            lines = (f"  {printable(line)}".rstrip() for line in schema.to_toml().split("\n"))
            parts.append("\n".join(["The study's schema", *lines]).rstrip())
        return "\n\n".join(parts)

    def misfits(self, request_id: str) -> list[str]:
        """Where the site's data does not fit a request's schema. This reads the data."""
        request = self.find(request_id)
        schema = self._schema(request)
        plan = plan_of(examine(self._folder.file(request.contract), schema)[0])
        data = (x.type for x in plan.parameters if x.at_clients and x not in plan.state.parameters)
        for_model = schema is not None and any(
            isinstance(x, SequenceType) and not schema.takes_cells(x.element) for x in data
        )
        return checking.faults_of(
            self._settings, request.data_set, schema, request.columns, for_model=for_model
        )

    def approve(self, request_id: str) -> ApprovalRequest:
        """Let this analyst run this contract on this data set, under this schema."""
        return self._decide(request_id, requests.APPROVED, "")

    def reject(self, request_id: str, reason: str = "") -> ApprovalRequest:
        """Refuse a request. The analyst is told the reason."""
        return self._decide(request_id, requests.REJECTED, reason)

    def withdraw(self, request_id: str, reason: str = "") -> ApprovalRequest:
        """Take an approval back. Nothing more leaves for it, even from a call that is under way."""
        if (request := self.find(request_id)).state != requests.APPROVED:
            raise ValueError(f"Request {request_id} is {request.state}, and so has no approval.")
        return self._decide(request_id, requests.WITHDRAWN, reason)

    def _decide(self, request_id: str, state: str, reason: str) -> ApprovalRequest:
        by = os.environ.get("SUDO_USER") or _user()
        request = attrs.evolve(
            self.find(request_id), state=state, decided=requests.now(), by=by, reason=reason
        )
        self._check_user()
        with self._folder.locked():
            self._folder.save(request)
        study = pb.Study(id=request.study, name=request.study_name, analyst=request.analyst)
        logbook = Logbook(self._settings.work_dir / "log.jsonl", self._settings.client_id)
        logged = ("contract", "name", "data_set", "schema", "columns", "by", "reason")
        facts = {key: getattr(request, key) for key in logged}
        logbook.of_study(study).write(state, request=request.id, **facts)
        return request

    def _check_user(self) -> None:
        """The files are private, so the site could not read a decision that root had written."""
        with tempfile.TemporaryFile(dir=self._folder.path) as new:
            if os.fstat(new.fileno()).st_uid != self._folder.path.stat().st_uid:
                raise PermissionError(
                    f"{self._folder.path} is another user's. Decide as the user that runs the "
                    "site, as with sudo -u USER fedcontract approvals."
                )

    def _schema(self, request: ApprovalRequest) -> Schema | None:
        return Schema.from_json(self._folder.file(request.schema)) if request.schema else None

    def _heading(self, request: ApprovalRequest) -> Iterator[str]:
        source = self._settings.data.get(request.data_set)
        place = "no longer in the site's file" if source is None else source.path or source.loader
        own = {agreed: own for own, agreed in (source.aliases if source else {}).items()}
        columns = [f"{x!r} (here {own[x]!r})" if x in own else repr(x) for x in request.columns]
        decision = f" on {shown_time(request.decided)} by {request.by}" if request.decided else ""
        rows = {
            "Request": request.id,
            "State": request.state + decision + (f": {request.reason}" if request.reason else ""),
            "Analyst": repr(request.analyst) if request.analyst else "not named by the server",
            "Study": f"{request.study_name!r} ({as_word(request.study)})" if request.study else "-",
            "Asked": shown_time(request.asked),
            "Data set": f"{request.data_set} ({place})",
            "Columns": ", ".join(columns) or "none",
        }
        yield from (printable(f"{title:<9} {text}") for title, text in rows.items())
        yield "An approval holds for any number of calls, also in this analyst's later studies."


def shown_time(time: str) -> str:
    """A request's time, to the minute."""
    return f"{time[:16].replace('T', ' ')} UTC"


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return "unknown"
