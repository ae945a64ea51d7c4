"""One call of a contract on a cohort, at the server."""

from __future__ import annotations

import math
import secrets
from collections.abc import Sequence
from typing import Any

from fedcontract.compiler.machine import ServerMachine
from fedcontract.compiler.plan import Block, Noise, Slot
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy import payloads
from fedcontract.deploy.contracts import Contract
from fedcontract.deploy.desk import Assignment, Desk
from fedcontract.deploy.folding import Folding
from fedcontract.deploy.itinerary import Exchange, Parameter
from fedcontract.deploy.payloads import Payload
from fedcontract.executors.interface import Invocation
from fedcontract.executors.remote import QuorumError, Remote
from fedcontract.types.parts import PerClient, assemble, parts_of, varying_parts


class Call:
    """Goes on without the clients that fail, for as long as a quorum is left.

    Every aggregate of a result covers the same clients. So if one drops out after the first
    exchange, the call starts again without it.
    """

    def __init__(
        self,
        contract: Contract,
        invocation: Invocation,
        argument: Any,
        *,
        desk: Desk,
        quorum: float,
        max_payload_bytes: int,
    ) -> None:
        self._contract, self._itinerary, self._invocation = contract, contract.itinerary, invocation
        self._desk, self._limit = desk, max_payload_bytes
        self._given = dict(zip(self._itinerary.plan.parameters, parts_of(argument), strict=True))
        self._positions = {client: at for at, client in enumerate(invocation.client_ids)}
        self._needed = math.ceil(round(quorum * len(self._positions), 9))
        self._failures: dict[str, Exception] = {}

    @property
    def failures(self) -> dict[str, Exception]:
        """The clients that have been left out, in the order of the cohort."""
        return {x: self._failures[x] for x in self._positions if x in self._failures}

    def run(self) -> Any:
        """The result, in which a client that was left out has None for each of its parts."""
        while (result := self._attempt(secrets.token_hex(16))) is None:
            self._check_may_start_again()
        return assemble(self._invocation.body.type_signature.result, result)

    @property
    def _cohort(self) -> list[str]:
        return [client for client in self._positions if client not in self._failures]

    def _attempt(self, call: str) -> list[Any] | None:
        values = {slot: value for slot, value in self._given.items() if not slot.at_clients}
        values[self._itinerary.plan.seed] = self._invocation.seed
        index = 0
        for phase in self._itinerary.phases:
            if isinstance(phase, Block):
                machine = ServerMachine(self._cohort, self._invocation.noise_key)
                values.update(zip(phase.results, machine.run(phase, (), values), strict=True))
                continue
            failed_before = len(self._failures)
            values |= self._exchange(call, index, phase, values)
            if index > 0 and len(self._failures) > failed_before:
                return None
            index += 1
        return self._results(call, values)

    def _exchange(
        self, call: str, index: int, exchange: Exchange, values: dict[Slot, Any]
    ) -> dict[Slot, Any]:
        shared = self._encode(exchange.down, [values[slot] for slot in exchange.down])
        limit = payloads.fixed_size(slot.type for slot in exchange.up)
        assignments, cohort = {}, self._cohort
        for client in cohort:
            work = pb.Work(
                contract=self._contract.sha256,
                call=call,
                exchange=self._itinerary.messages[index],
                cohort_size=len(cohort),
            )
            payload = shared
            for parameter in self._itinerary.parameters if index == 0 else ():
                payload += self._bind(client, parameter, work.bindings.add())
            answer_limit = self._limit if limit is None else min(limit, self._limit)
            assignments[client] = Assignment(pb.Task(work=work), payload, answer_limit)
        folding = Folding(self._itinerary, exchange, values)
        self._failures |= self._desk.gather(assignments, folding.take)
        self._check_quorum()
        cohort = self._cohort
        return folding.totals | {
            slot: PerClient([members[client] for client in cohort])
            for slot, members in folding.as_is.items()
        }

    def _bind(self, client: str, parameter: Parameter, binding: pb.Binding) -> Payload:
        """Say where a client finds a parameter. Returns what must be sent for that."""
        parts = [self._given[slot].fetch()[self._positions[client]] for slot in parameter.slots]
        if not isinstance(parts[0], Remote):
            binding.sent.SetInParent()
            return self._encode(parameter.slots, parts)
        if (parts[0].token is None) != (parameter.in_state is None):
            given = "data" if parts[0].token is None else "state"
            raise TypeError(
                f"The parameter {parameter.name or parameter.member} cannot take a handle to a "
                f"client's {given}. Only client_states takes state, and it takes no data."
            )
        if parts[0].token is None:
            binding.data.SetInParent()
        else:
            binding.state = parts[0].token
        return Payload()

    def _encode(self, slots: Sequence[Slot], values: Sequence[Any]) -> Payload:
        return payloads.encode(values, (slot.type for slot in slots), self._limit)

    def _results(self, call: str, values: dict[Slot, Any]) -> list[Any]:
        cohort, results = self._cohort, []
        varying = varying_parts(self._invocation.body.type_signature.result)
        for position, slot in enumerate(self._itinerary.plan.results):
            if not varying[position]:
                results.append(values[slot])
                continue
            if position in self._itinerary.state_positions:
                parts = [Remote(call)] * len(cohort)
            else:
                parts = values[slot].fetch() if slot.at_clients else [values[slot]] * len(cohort)
            members = dict(zip(cohort, parts, strict=True))
            results.append(PerClient([members.get(client) for client in self._positions]))
        return results

    def _check_quorum(self) -> None:
        left, invited = len(self._cohort), len(self._positions)
        if left < self._needed:
            reason = f"Only {left} of {invited} clients are left, and the quorum is {self._needed}."
            raise QuorumError(list(self.failures.items()), reason)

    def _check_may_start_again(self) -> None:
        if any(isinstance(step.op, Noise) for step in self._itinerary.server_steps):
            raise QuorumError(
                list(self.failures.items()),
                "A client dropped out between two stages. The call does not start again, "
                "since that would release a second noisy result with no account of it.",
            )
