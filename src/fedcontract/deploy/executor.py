"""The executor whose client stages run on the clients' own machines."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from fedcontract.compiler.machine import ServerMachine
from fedcontract.compiler.plan import Block, Slot
from fedcontract.compiler.staging import plan_of
from fedcontract.deploy.calls import Call
from fedcontract.deploy.contracts import Contracts
from fedcontract.deploy.credentials import Credentials
from fedcontract.deploy.lineage import Lineages
from fedcontract.deploy.members import Members
from fedcontract.deploy.protocol import Limits
from fedcontract.deploy.tasks import TaskQueue
from fedcontract.deploy.terms import Terms
from fedcontract.executors.interface import InProcessExecutor, Invocation
from fedcontract.executors.local import LocalExecutor
from fedcontract.executors.remote import Attendance, QuorumError, ReachesClients, rule_of
from fedcontract.ir import forks


class _WithoutClients(LocalExecutor):
    """Its sums count as masked too, or a private round would show that it was empty."""

    def run_server(
        self, block: Block, values: Mapping[Slot, Any], invocation: Invocation
    ) -> Sequence[Any]:
        machine = ServerMachine(invocation.client_ids, invocation.noise_key, is_masked=True)
        return machine.run(block, (), values)


class DeployedExecutor(InProcessExecutor, ReachesClients):
    """A `Server` makes one, and closes it. Calls that need clients take turns."""

    def __init__(
        self,
        members: Members,
        queue: TaskQueue,
        contracts: Contracts,
        terms: Terms,
        limits: Limits,
        credentials: Credentials | None,
    ) -> None:
        self._members, self._queue, self._contracts = members, queue, contracts
        self.terms, self._limits, self._credentials = terms, limits, credentials
        self._at_the_server = _WithoutClients(workers=1)
        self._turn = threading.Lock()
        self._last = threading.local()
        self._pid = os.getpid()
        self._lineages = Lineages()
        self._refusals: dict[str, dict[str, Exception]] = {}

    def attendance(self) -> Attendance:
        """That of this thread's last call."""
        return getattr(self._last, "attendance", Attendance())

    @contextlib.contextmanager
    def in_a_round(self, *, is_private: bool, needs_quorum: bool) -> Iterator[None]:
        """Within the block, this thread's calls have the terms of a round."""
        self._last.terms = self.terms.of_a_round(is_private=is_private, needs_quorum=needs_quorum)
        try:
            yield
        finally:
            del self._last.terms

    @property
    def current_terms(self) -> Terms:
        """Those of this thread's calls."""
        return getattr(self._last, "terms", self.terms)

    def check_roll(self, present: Collection[str], absent: Mapping[str, Exception]) -> None:
        """Refuse a call that lacks too many clients already, before the others do any work."""
        if reason := self.terms.shortfall(len(present), len(present) + len(absent)):
            self._last.attendance = Attendance(absent)
            raise QuorumError(list(absent.items()), reason)

    def evaluate(self, invocation: Invocation, argument: Any) -> Any:
        forks.check_process(self._pid, "this server")
        plan = plan_of(invocation.body)
        self.check(plan)
        self._last.attendance = Attendance()
        slots = (*plan.parameters, *plan.results)
        is_local = all(isinstance(phase, Block) for phase in plan.phases)
        if not invocation.client_ids or (is_local and not any(x.at_clients for x in slots)):
            return self._at_the_server.evaluate(invocation, argument)
        with self._turn:
            contract = self._contracts.of(invocation.body)
            terms = self.current_terms
            call = Call(
                contract,
                invocation,
                argument,
                queue=self._queue,
                credentials=self._credentials,
                terms=terms,
                lineages=self._lineages,
                max_payload_bytes=self._limits.max_payload_bytes,
            )
            down_before, up_before = self._members.traffic()
            self._members.count_round(started=1)
            try:
                result = call.run()
            finally:
                down, up = self._members.traffic()
                self._last.attendance = Attendance(
                    call.failures, down - down_before, up - up_before
                )
            if terms.is_round and terms.min_clients is not None:
                self._check_willing(contract.sha256, invocation, call, terms.min_clients)
            self._members.count_round(finished=1)
        return result

    def _check_willing(self, sha256: str, invocation: Invocation, call: Call, fewest: int) -> None:
        """A client that refused the contract when it was last asked is not one of the fewest."""
        connected, asked = set(self._members.connected()), set(invocation.client_ids)
        before = self._refusals.get(sha256, {})
        refusals = {x: before[x] for x in before if x in connected and x not in asked}
        refusals |= {x: error for x, error in call.failures.items() if rule_of(error)}
        self._refusals[sha256] = refusals
        if refusals and (willing := len(connected - refusals.keys())) < fewest:
            reason = f"The run needs {fewest} clients that accept the contract, and has {willing}."
            raise QuorumError(list(refusals.items()), reason)

    def close(self) -> None:
        self._at_the_server.close()
