"""The executor whose client stages run on the clients' own machines."""

from __future__ import annotations

import os
import threading
from typing import Any

from fedcontract.compiler.plan import Block
from fedcontract.compiler.staging import plan_of
from fedcontract.deploy.calls import Call
from fedcontract.deploy.contracts import Contracts
from fedcontract.deploy.credentials import Credentials
from fedcontract.deploy.desk import Desk
from fedcontract.deploy.members import Members
from fedcontract.deploy.protocol import Limits
from fedcontract.executors.interface import InProcessExecutor, Invocation
from fedcontract.executors.local import LocalExecutor
from fedcontract.executors.remote import Attendance, ReachesClients
from fedcontract.ir import forks


class DeployedExecutor(InProcessExecutor, ReachesClients):
    """A `Server` makes one, and closes it. Calls that need clients take turns."""

    def __init__(
        self,
        members: Members,
        desk: Desk,
        contracts: Contracts,
        quorum: float,
        limits: Limits,
        credentials: Credentials | None,
    ) -> None:
        self._members, self._desk, self._contracts = members, desk, contracts
        self._quorum, self._limits, self._credentials = quorum, limits, credentials
        self._at_the_server = LocalExecutor(workers=1)
        self._turn = threading.Lock()
        self._last = threading.local()
        self._pid = os.getpid()

    def attendance(self) -> Attendance:
        """That of this thread's last call."""
        return getattr(self._last, "attendance", Attendance())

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
            call = Call(
                self._contracts.of(invocation.body),
                invocation,
                argument,
                desk=self._desk,
                credentials=self._credentials,
                quorum=self._quorum,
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
            self._members.count_round(finished=1)
        return result

    def close(self) -> None:
        self._at_the_server.close()
