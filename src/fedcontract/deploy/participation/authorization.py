"""Whether a study may run a contract on a data set, by the client's rules as they are now."""

from __future__ import annotations

import hashlib
from collections.abc import Callable

import attrs

from fedcontract.audit import admission
from fedcontract.audit.columns import columns_read
from fedcontract.audit.policy import Policy
from fedcontract.compiler.staging import plan_of
from fedcontract.data.schema import Schema
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy.contracts import Contract
from fedcontract.deploy.failures import TaskRefused
from fedcontract.deploy.participation.client_context import Request, Rules, SchemaFile
from fedcontract.deploy.participation.logbook import Logbook

_CONTRACTS_KEPT = 8


@attrs.frozen(eq=False)
class Grant:
    """A request that the `rules` allow. `approval` says by whose decision, or which waiver."""

    request: Request
    rules: Rules
    approval: str

    @property
    def contract(self) -> Contract:
        """The contract that may run."""
        return self.request.contract

    @property
    def policy(self) -> Policy:
        """The policy under which it may run."""
        return self.rules.policy


class Authorizer:
    """Checks one study's requests. Each study compiles for itself, so none waits for another."""

    def __init__(
        self,
        study: pb.Study,
        rules: Callable[[], Rules],
        download: Callable[[str], bytes],
        logbook: Logbook,
    ) -> None:
        self._study, self._rules = study, rules
        self._download, self._logbook = download, logbook
        # By the hashes of a contract and a schema, with the policy that last admitted them.
        self._admitted: dict[tuple[str, str], tuple[Request, Policy]] = {}

    def grant(self, sha256: str, reading: pb.Reading) -> Grant:
        """The grant for a contract with this hash, or the error that refuses it."""
        rules = self._rules()
        data_set = rules.data_set_named(reading.data_set)
        key = sha256, reading.schema
        request, policy = self._admitted.get(key, (None, None))
        if request is None:
            request = self._admit(*key, rules.policy)
        elif policy != rules.policy:
            admission.admit(rules.policy, request.contract.file, request.schema)
        self._admitted.pop(key, None)
        kept = [*self._admitted.items(), (key, (request, rules.policy))]
        self._admitted = dict(kept[-_CONTRACTS_KEPT:])
        request = attrs.evolve(request, data_set=data_set)
        return Grant(request, rules, rules.approve(request))

    def renew(self, grant: Grant) -> Grant:
        """The same grant for the next step of a call, if the rules as they are now allow that."""
        new = self.grant(grant.contract.sha256, grant.request.reading)
        if _is_stricter(new.policy, grant.policy):
            raise TaskRefused("This site's policy has become stricter since the call began.")
        return attrs.evolve(new, request=grant.request)

    def _admit(self, sha256: str, schema_sha256: str, policy: Policy) -> Request:
        file = self._fetched(sha256, "contract")
        schema = self._schema(schema_sha256) if schema_sha256 else None
        parsed = schema.parsed if schema else None
        contract = Contract(file, sha256, plan_of(admission.admit(policy, file, parsed).body))
        self._logbook.write("admitted", contract=sha256, name=contract.plan.name)
        return Request(self._study, contract, "", schema, columns_read(contract.plan, parsed))

    def _schema(self, sha256: str) -> SchemaFile:
        file = self._fetched(sha256, "schema")
        try:
            return SchemaFile(Schema.from_json(file), file, sha256)
        except ValueError as error:
            raise TaskRefused(f"This client cannot read the study's schema. {error}") from error

    def _fetched(self, sha256: str, what: str) -> bytes:
        file = self._download(sha256)
        if hashlib.sha256(file).hexdigest() != sha256:
            raise TaskRefused(f"The {what}'s file does not have the hash that was asked for.")
        return file


def _is_stricter(new: Policy, old: Policy) -> bool:
    """Whether what a call has done so far under the old policy might break the new one.

    These rules act while a call runs. The others are checked against the contract for each step.
    """
    has_less_budget = new.max_epsilon is not None and (
        old.max_epsilon is None or new.max_epsilon < old.max_epsilon or new.delta != old.delta
    )
    return has_less_budget or new.min_records > old.min_records or new.min_cohort > old.min_cohort
