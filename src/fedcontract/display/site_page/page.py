"""A site's log, archive and ledger as one HTML file, which runs nothing and loads nothing."""

from __future__ import annotations

import base64
import datetime
import functools
import hashlib
import importlib.resources
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fedcontract import audit
from fedcontract.audit.epsilon import Event
from fedcontract.audit.views import USUAL_DELTA
from fedcontract.data.schema import Schema
from fedcontract.deploy.participation import activity, ledger
from fedcontract.deploy.participation.activity import Activity, Decision, Study, Time, Use
from fedcontract.deploy.participation.archive import Archive
from fedcontract.deploy.participation.budgets import BudgetStatus
from fedcontract.deploy.participation.log_files import LogFiles
from fedcontract.deploy.site.requests import SHORT_ID, WAITING, ApprovalRequest, RequestFolder
from fedcontract.display.site_page import wording
from fedcontract.display.text import counted, in_units
from fedcontract.escaping import printable
from fedcontract.extras import require
from fedcontract.safe_files import replacing
from fedcontract.version import VERSION


class Finding(NamedTuple):
    """What the audit says of a kept contract. `lines` are its full text."""

    anchor: str
    sha256: str
    name: str
    protection: wording.Term
    outflows: list[wording.Outflow]
    lines: list[str]


class SitePage:
    """All that the template shows. `policy` is None if it is not known.

    It only reads the work folder, so the site may be running.
    """

    def __init__(
        self, work_dir: Path, policy: audit.Policy | None = None, since: Time | None = None
    ) -> None:
        self.work_dir, self.policy, self.since = work_dir, policy, since
        self.delta: float = getattr(policy, "delta", None) or USUAL_DELTA
        self.log, self._archive = LogFiles(work_dir), Archive(work_dir)
        if not (self.log.paths or (work_dir / "id.txt").exists()):
            raise FileNotFoundError(
                f"No site has run in {work_dir}: it has no log.jsonl or id.txt."
            )
        # Before the log, which a round reaches later, so that a new round does not seem to be lost.
        self.spent: ledger.Spent | None
        try:
            self.spent = ledger.read(work_dir / ledger.FILE_NAME)
        except (ledger.LedgerError, OSError):
            self.spent = None
        self.activity = Activity(self.log, since)
        self.waiting: dict[str, ApprovalRequest] | None
        try:  # Not from the log, since a request outlasts its study and its lines.
            self.waiting = {x.id: x for x in RequestFolder(work_dir).all() if x.state == WAITING}
        except (OSError, ValueError):
            self.waiting = None
        self.studies = list(self.activity.studies.values())[::-1]
        self.studies += [self.activity.overflow] * bool(self.activity.overflow.span.count)
        self.model_files = {x.relative_to(work_dir).as_posix() for x in self._archive.models()}
        self._audited: dict[tuple[str, str], Finding | None] = {}

    def write(self, path: Path) -> None:
        """Write the page. Only its owner can read the file."""
        style = _file("page.css")
        pieces = _template().generate(
            page=self,
            wording=wording,
            style=style,
            style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
            now=datetime.datetime.now(datetime.UTC),
            version=VERSION,
            short_id=SHORT_ID,
            most_entries=activity.MOST_ENTRIES,
        )
        with replacing(path, private=True) as file:
            file.writelines(piece.encode() for piece in pieces)

    @functools.cached_property
    def site(self) -> str:
        """The id of the client that owns the folder."""
        file = self.work_dir / "id.txt"
        text = file.read_text(encoding="utf-8", errors="replace") if file.exists() else ""
        return text.partition("\n")[0] or self.work_dir.resolve().name

    @property
    def missing_rounds(self) -> int:
        """The rounds that the ledger counts, and the log no longer has."""
        return max(self.spent.rounds - self.activity.logged_rounds, 0) if self.spent else 0

    @functools.cached_property
    def budget(self) -> BudgetStatus | None:
        """What is spent of the budget, if there is one and the ledger can be read."""
        if self.spent and self.policy and self.policy.has_budget:
            return BudgetStatus.of(self.spent, self.policy)
        return None

    def epsilon(self, noisy_sums: Mapping[Event, int]) -> str:
        """The epsilon of some noisy sums, as text."""
        try:
            return wording.epsilon_in_words(audit.epsilon_of(noisy_sums, self.delta))
        except (ImportError, ValueError):  # The extra is missing, or a line of the log is wrong.
            return "an unknown amount"

    def decisions(self, use: Use) -> list[Decision]:
        """The decisions on a contract, even if they were made for an earlier study."""
        logged = (x for each in use.requests for x in self.activity.decisions.get(each, ()))
        return sorted(logged, key=lambda decision: decision.time)

    def finding(self, use: Use) -> Finding | None:
        """The audit of a contract, or None if the archive cannot give it."""
        if (key := (use.sha256, use.schema)) not in self._audited:
            self._audited[key] = self._audit(*key)
        return self._audited[key]

    @property
    def findings(self) -> list[Finding]:
        """The audits that have been asked for, each once."""
        return list(filter(None, self._audited.values()))

    def protections(self, study: Study) -> list[wording.Term]:
        """What is proved of the contracts that a study ran, the weakest first."""
        found = {x.protection if x else wording.UNKNOWN for x in self._findings_of(study)}
        return [term for term in wording.PROTECTIONS[::-1] if term in found]

    def ways(self, study: Study) -> list[wording.Term]:
        """The ways in which values left for a study."""
        flows = (flow for x in self._findings_of(study) if x for flow in x.outflows)
        return list(dict.fromkeys(flow.way for flow in flows))

    def is_waiting(self, study: Study) -> bool:
        """Whether a study has a contract on which the officer has yet to decide."""
        return any(x in (self.waiting or ()) for use in study.uses.values() for x in use.requests)

    def read(self, study: Study) -> dict[str, dict[str, str]]:
        """For each data set, the columns that a study read, and the file's own name for each."""
        read: dict[str, dict[str, str]] = {}
        for use in study.uses.values():
            for data_set, columns in use.read.items() if use.rounds.count else ():
                read.setdefault(data_set, {}).update((x, use.own_names.get(x, x)) for x in columns)
        return read

    def _findings_of(self, study: Study) -> Iterator[Finding | None]:
        return (self.finding(use) for use in study.uses.values() if use.has_run)

    def _audit(self, sha256: str, schema_hash: str) -> Finding | None:
        try:
            contract, declared = self._archive.contract(sha256), self._archive.schema(schema_hash)
            if contract is None:
                return None
            schema = Schema.from_json(declared) if declared else None
            report = audit.report(contract, schema=schema)
            text = report.to_text(delta=self.delta)
        except (ImportError, OSError, ValueError):
            return None
        text += f"\n\nThe study's schema:\n{schema.to_toml()}" if schema else ""
        protection, outflows = wording.protection_of(report.proof), wording.outflows_of(report)
        anchor = f"audit-{len(self._audited)}"
        return Finding(anchor, sha256, report.name, protection, outflows, text.split("\n"))


@functools.cache
def _template() -> Any:
    jinja2 = require("jinja2", "deploy")
    environment = jinja2.Environment(
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"counted": counted, "in_units": in_units, "time": Time.fromisoformat}
    return environment.from_string(_file("page.html"))


def _file(name: str) -> str:
    return importlib.resources.files(__package__).joinpath(name).read_text("utf-8")


def _as_text(value: Any) -> Any:
    """Show control characters and marks of direction as escapes. The template's own HTML stays."""
    return value if hasattr(value, "__html__") else printable(str(value))
