"""The executor whose client stages run on the clients' own machines."""

from __future__ import annotations

import os
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from fedcontract.compiler.plan import Plan
from fedcontract.deploy.calls import Call
from fedcontract.deploy.contracts import Contracts
from fedcontract.deploy.credentials import Credentials
from fedcontract.deploy.lineage import Lineages
from fedcontract.deploy.members import Members
from fedcontract.deploy.protocol import Limits
from fedcontract.deploy.tasks import TaskQueue
from fedcontract.executors.compiling import CompilingExecutor
from fedcontract.executors.interface import Invocation
from fedcontract.executors.remote import Attendance, QuorumError, ReachesClients, rule_of
from fedcontract.executors.stages import StageResult, StageWork
from fedcontract.executors.terms import Terms
from fedcontract.executors.turnout import Turnout
from fedcontract.ir import forks


class DeployedExecutor(CompilingExecutor, ReachesClients):
    """The executor of a `Server`. Calls that need clients run one at a time."""

    # This holds for a call with no clients too, or a private round would show that it was empty.
    masks_secure_sums = True

    def __init__(
        self,
        members: Members,
        tasks: TaskQueue,
        contracts: Contracts,
        terms: Terms,
        limits: Limits,
        credentials: Credentials | None,
    ) -> None:
        self._members, self._tasks, self._contracts = members, tasks, contracts
        self.terms, self._limits, self._credentials = terms, limits, credentials
        self._turn = threading.Lock()
        self._this_thread = threading.local()
        self._pid = os.getpid()
        self._lineages = Lineages()
        self._refusals: dict[str, dict[str, Exception]] = {}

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
                tasks=self._tasks,
                credentials=self._credentials,
                lineages=self._lineages,
                max_payload_bytes=self._limits.max_payload_bytes,
            )
            down_before, up_before = self._members.traffic()
            self._members.count_round(started=1)
            try:
                parts = super()._run_plan(call.plan, invocation, arguments, turnout)
                parts = call.with_states(parts)
            finally:
                # The call holds handles, and clients keep a state for as long as its handle lives.
                del self._this_thread.call
                down, up = self._members.traffic()
                self._this_thread.attendance = Attendance(
                    turnout.failures, down - down_before, up - up_before
                )
            self._check_willing(contract.sha256, invocation.client_ids, turnout)
            self._members.count_round(finished=1)
        return parts

    def _check_willing(self, sha256: str, asked: Collection[str], turnout: Turnout) -> None:
        """Refuse a round if fewer than `min_clients` connected clients accept its contract.

        A client counts as refusing if it refused when it was last asked.
        """
        if not turnout.terms.is_round or (fewest := turnout.terms.min_clients) is None:
            return
        connected = set(self._members.connected())
        before, not_asked = self._refusals.get(sha256, {}), connected.difference(asked)
        refusals = {x: error for x, error in before.items() if x in not_asked}
        refusals |= {x: error for x, error in turnout.failures.items() if rule_of(error)}
        self._refusals[sha256] = refusals
        if refusals and (willing := len(connected - refusals.keys())) < fewest:
            reason = f"The run needs {fewest} clients that accept the contract, and has {willing}."
            raise QuorumError(list(refusals.items()), reason)
