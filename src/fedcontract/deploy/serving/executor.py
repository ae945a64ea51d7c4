"""The executor whose client stages run on the clients' own machines."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from fedcontract.compiler.plan import Plan
from fedcontract.deploy.contracts import Contract, Contracts, SharedFile
from fedcontract.deploy.credentials import Credentials
from fedcontract.deploy.protocol import Limits
from fedcontract.deploy.serving.calls import Call
from fedcontract.deploy.serving.gathering import Gatherer
from fedcontract.deploy.serving.lineage import Lineages
from fedcontract.deploy.serving.offers import Offers
from fedcontract.executors.compiling import CompilingExecutor
from fedcontract.executors.interface import Invocation
from fedcontract.executors.remote import Attendance, QuorumError, ReachesClients, rule_of
from fedcontract.executors.stages import StageResult, StageWork
from fedcontract.executors.terms import Terms
from fedcontract.executors.turnout import Turnout
from fedcontract.ir import forks, nodes


class DeployedExecutor(CompilingExecutor, ReachesClients):
    """The executor of a study on a server. Its calls that need clients take a `turn` each."""

    # This holds for a call with no clients too, or a private round would show that it was empty.
    masks_secure_sums = True

    def __init__(
        self,
        gatherer: Gatherer,
        *,
        contracts: Contracts,
        schema_file: SharedFile | None,
        terms: Terms,
        turn: threading.RLock,
        lineages: Lineages,
        limits: Limits,
        credentials: Credentials | None,
    ) -> None:
        self.gatherer, self._members, self._record = gatherer, gatherer.members, gatherer.record
        self._contracts, self._offers = contracts, Offers(gatherer)
        self._schema_file = schema_file  # Clients can fetch it for as long as it is held.
        self.terms, self._limits, self._credentials = terms, limits, credentials
        self._turn, self._lineages = turn, lineages
        self._this_thread = threading.local()
        self._pid = os.getpid()
        self._refusals = weakref.WeakKeyDictionary[Contract, dict[str, Exception]]()

    def run_stage(self, work: StageWork) -> StageResult:
        if not work.client_ids:
            return work.merge([])
        call: Call = self._this_thread.call
        return call.run_stage(work)

    def attendance(self) -> Attendance:
        """Who was left out of this thread's last call, and the bytes that the call moved."""
        return getattr(self._this_thread, "attendance", Attendance())

    def check_roll(self, present: Collection[str], absent: Mapping[str, Exception]) -> None:
        """Refuse a call that lacks too many clients already, before the others do any work."""
        if reason := self.terms.shortfall(len(present), len(present) + len(absent)):
            self._this_thread.attendance = Attendance(absent)
            raise QuorumError(list(absent.items()), reason)

    def offer(self, body: nodes.Body, clients: Sequence[str], *, has_run: bool) -> None:
        """Put a contract before the sites' officers, ahead of its first call, and do not wait.

        A contract that `has_run` on an earlier server will wait only for a quorum of them.
        """
        contract = self._contracts.of(body)
        with self._turn:
            self._offers.make(contract, clients)
            if has_run:
                self._offers.take_as_settled(contract)

    def _run_plan(
        self, plan: Plan, invocation: Invocation, arguments: Sequence[Any], turnout: Turnout
    ) -> list[Any]:
        forks.check_process(self._pid, "this server")
        self._this_thread.attendance = Attendance()
        has_client_values = any(slot.at_clients for slot in (*plan.parameters, *plan.results))
        if not (invocation.client_ids and (plan.stages or has_client_values)):
            return super()._run_plan(plan, invocation, arguments, turnout)
        with self._turn:
            contract = self._contracts.of(invocation.body)
            self._this_thread.call = call = Call(
                contract,
                turnout,
                arguments,
                tasks=self.gatherer,
                credentials=self._credentials,
                lineages=self._lineages,
                max_payload_bytes=self._limits.max_payload_bytes,
            )
            self.gatherer.bytes_down = self.gatherer.bytes_up = 0
            self._record.calls, self._record.is_calling = self._record.calls + 1, True
            self._members.count_round(started=1)
            try:
                self._offers.settle(contract, turnout)
                parts = super()._run_plan(call.plan, invocation, arguments, turnout)
                parts = call.with_states(parts)
            finally:
                # The call holds handles, and clients keep a state for as long as its handle lives.
                del self._this_thread.call
                self._record.is_calling = False
                self._offers.ask_again(contract, turnout.failures)
                self._this_thread.attendance = Attendance(
                    turnout.failures, self.gatherer.bytes_down, self.gatherer.bytes_up
                )
            self._check_willing(contract, invocation.client_ids, turnout)
            self._members.count_round(finished=1)
        return parts

    def _check_willing(self, contract: Contract, asked: Collection[str], turnout: Turnout) -> None:
        """Refuse a round if fewer than `min_clients` connected clients accept its contract.

        A client counts as refusing if it refused when it was last asked.
        """
        if not turnout.terms.is_round or (fewest := turnout.terms.min_clients) is None:
            return
        connected = set(self._members.connected())
        before, not_asked = self._refusals.get(contract, {}), connected.difference(asked)
        refusals = {x: error for x, error in before.items() if x in not_asked}
        refusals |= {x: error for x, error in turnout.failures.items() if rule_of(error)}
        self._refusals[contract] = refusals
        if refusals and (willing := len(connected - refusals.keys())) < fewest:
            reason = f"The run needs {fewest} clients that accept the contract, and has {willing}."
            raise QuorumError(list(refusals.items()), reason)
