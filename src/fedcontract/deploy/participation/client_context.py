"""What all the studies at one client share: its rules, its data and its records."""

from __future__ import annotations

import hashlib
import json
import logging
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs

from fedcontract.audit.policy import Policy
from fedcontract.data.schema import Schema
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy.contracts import Contract
from fedcontract.deploy.credentials import Credentials
from fedcontract.deploy.failures import TaskRefused
from fedcontract.deploy.participation import work_folder
from fedcontract.deploy.participation.archive import Archive
from fedcontract.deploy.participation.budgets import BudgetStatus
from fedcontract.deploy.participation.ledger import Ledger
from fedcontract.deploy.participation.logbook import Logbook
from fedcontract.deploy.participation.states import States
from fedcontract.deploy.site_data.data_sets import DataSet

_NOT_REQUIRED = "not_required"

_log = logging.getLogger("fedcontract")


@attrs.frozen(eq=False)
class SchemaFile:
    """A study's schema, with the JSON in which it came and the hash of that."""

    parsed: Schema
    file: bytes
    sha256: str


@attrs.frozen(eq=False)
class Request:
    """What a study asks of a client: to run a contract on some columns of a data set."""

    study: pb.Study
    contract: Contract
    data_set: str
    schema_file: SchemaFile | None
    columns: tuple[str, ...]

    @property
    def schema(self) -> Schema | None:
        """The schema under which the data is read, if the study has one."""
        return self.schema_file.parsed if self.schema_file else None

    @property
    def reading(self) -> pb.Reading:
        """The data set and the schema, as a task names them."""
        schema = self.schema_file.sha256 if self.schema_file else ""
        return pb.Reading(data_set=self.data_set, schema=schema)

    @property
    def id(self) -> str:
        """The name under which an officer decides on it."""
        names = self.contract.sha256, self.study.analyst, self.data_set
        return request_id(*names, self.reading.schema)

    @property
    def facts(self) -> dict[str, Any]:
        """The request as the log has it."""
        return {
            "contract": self.contract.sha256,
            "name": self.contract.plan.name,
            "data_set": self.data_set,
            "schema": self.reading.schema,
            "columns": self.columns,
        }


def request_id(contract: str, analyst: str, data_set: str, schema: str) -> str:
    """The hash of all that a decision covers."""
    return hashlib.sha256(json.dumps([contract, analyst, data_set, schema]).encode()).hexdigest()


@attrs.frozen(eq=False)
class Rules:
    """What a client offers at one moment, and under which rules.

    `data_sets` has a function for each name, which gives that data set's latest version. `approve`
    raises for a request that lacks a person's approval, or else says on what grounds it may run.
    """

    policy: Policy
    data_sets: Mapping[str, Callable[[], DataSet]]
    default_data: str = ""
    approve: Callable[[Request], str] = lambda _: _NOT_REQUIRED

    @classmethod
    def fixed(cls, policy: Policy, data: Any, check: Callable[[str], None] | None = None) -> Rules:
        """The rules of a client that has one data set, with no name, and asks nobody.

        `check` is given each contract's name, and may refuse it by raising.
        """

        def approve(request: Request) -> str:
            if check is not None:
                check(request.contract.plan.name)
            return _NOT_REQUIRED

        data_set = DataSet(data)
        data_set.prepare(policy)
        return cls(policy, {"": lambda: data_set}, approve=approve)

    def data_set_named(self, wanted: str) -> str:
        """The name of the data set that a task means."""
        if (name := wanted or self.default_data) in self.data_sets:
            return name
        if "" in self.data_sets:
            raise TaskRefused(
                f"This client has no data set {name!r:.100}, but only one without a name. "
                "A site names its data sets in the file for fedcontract site."
            )
        lacking = f"no data set {name!r:.100}" if name else "no default data set"
        raise TaskRefused(f"This site has {lacking}. It has {sorted(self.data_sets)}.")


@attrs.define(kw_only=True, eq=False)
class ClientContext:
    """The parts of a client that outlast a study. Several threads may use each at once."""

    client_id: str
    rules: Callable[[], Rules]
    max_payload_bytes: int
    ledger: Ledger
    states: States
    logbook: Logbook
    folder: Path | None
    archive: Archive | None
    credentials: Credentials | None = None
    share_errors: bool = False
    # Loaders and Python leaves take turns. They were not written for threads, and they share the
    # global random generators, so one could reseed those under another's noise.
    own_code: threading.Lock = attrs.field(factory=threading.Lock, init=False)

    @classmethod
    def open(
        cls,
        folder: Path | None,
        client_id: str,
        rules: Callable[[], Rules],
        *,
        policy: Policy,
        max_payload_bytes: int,
    ) -> ClientContext:
        """Claim a work folder. Without one, all is kept in memory and nothing is logged."""
        ledger, states = Ledger(None), None
        if folder is not None:
            ledger, states = work_folder.claim(folder, client_id, has_budget=policy.has_budget)
        if policy.has_budget:
            status = BudgetStatus.of(ledger.read(), policy)
            _log.log(logging.WARNING if status.unproved_rounds else logging.INFO, "%s", status)
        return cls(
            client_id=client_id,
            rules=rules,
            max_payload_bytes=max_payload_bytes,
            ledger=ledger,
            states=States(states, max_payload_bytes),
            logbook=Logbook(folder and folder / "log.jsonl", client_id),
            folder=folder,
            archive=Archive(folder) if folder else None,
        )
