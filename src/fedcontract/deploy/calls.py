"""One call of a contract on a cohort, at the server."""

from __future__ import annotations

import math
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from fedcontract.compiler.machine import ServerMachine
from fedcontract.compiler.plan import Block, Noise, Slot
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy import payloads
from fedcontract.deploy.contracts import Contract
from fedcontract.deploy.credentials import Credentials
from fedcontract.deploy.desk import Assignment, Desk
from fedcontract.deploy.folding import Folding
from fedcontract.deploy.itinerary import Parameter
from fedcontract.deploy.payloads import Payload
from fedcontract.deploy.secure.coordinator import Coordinator, TooFew
from fedcontract.deploy.secure.layout import Layout
from fedcontract.executors.interface import Invocation
from fedcontract.executors.remote import QuorumError, Remote
from fedcontract.types.parts import PerClient, assemble, parts_of, varying_parts


class _StartAgain(Exception):
    pass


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
        credentials: Credentials | None,
        quorum: float,
        max_payload_bytes: int,
    ) -> None:
        self._contract, self._itinerary, self._invocation = contract, contract.itinerary, invocation
        self._desk, self._credentials, self._limit = desk, credentials, max_payload_bytes
        self._given = dict(zip(self._itinerary.plan.parameters, parts_of(argument), strict=True))
        self._positions = {client: at for at, client in enumerate(invocation.client_ids)}
        self._needed = math.ceil(round(quorum * len(self._positions), 9))
        self._failures: dict[str, Exception] = {}
        self._has_unmasked = False

    @property
    def failures(self) -> dict[str, Exception]:
        """The clients that have been left out, in the order of the cohort."""
        return {x: self._failures[x] for x in self._positions if x in self._failures}

    def run(self) -> Any:
        """The result, in which a client that was left out has None for each of its parts."""
        while True:
            try:
                parts = self._attempt(secrets.token_hex(16))
            except _StartAgain:
                continue
            except TooFew as error:
                self._failures |= error.failures
                self._fail(str(error))
            return assemble(self._invocation.body.type_signature.result, parts)

    @property
    def _cohort(self) -> list[str]:
        return [client for client in self._positions if client not in self._failures]

    def _attempt(self, call: str) -> list[Any]:
        values = {slot: value for slot, value in self._given.items() if not slot.at_clients}
        values[self._itinerary.plan.seed] = self._invocation.seed
        for phase in self._itinerary.phases:
            if isinstance(phase, Block):
                machine = ServerMachine(self._cohort, self._invocation.noise_key, is_masked=True)
                values.update(zip(phase.results, machine.run(phase, (), values), strict=True))
            else:
                values |= self._exchange(call, self._itinerary.exchanges.index(phase), values)
        return self._results(call, values)

    def _exchange(self, call: str, index: int, values: dict[Slot, Any]) -> dict[Slot, Any]:
        exchange = self._itinerary.exchanges[index]
        sum_id = pb.SumId(contract=self._contract.sha256, call=call, exchange=index)
        sums = Coordinator(sum_id, self._desk, self._credentials)
        if exchange.masked:
            self._leave_out(sums.collect_keys(self._cohort), index)
            self._leave_out(sums.collect_letters(), index)
            sums.check_enough(len(self._cohort))
        layout = Layout(exchange.masked, values, sums.cohort_size)
        folding = Folding(self._itinerary, exchange, values, layout)

        shared = self._encode(exchange.down, [values[slot] for slot in exchange.down])
        limit = (
            self._limit if folding.answer_size is None else min(folding.answer_size, self._limit)
        )
        assignments, cohort = {}, self._cohort
        for client in cohort:
            work = pb.Work(
                contract=self._contract.sha256,
                call=call,
                exchange=self._itinerary.messages[index],
                cohort_size=len(cohort),
                letters=sums.letters_to(client) if exchange.masked else None,
            )
            payload = shared
            for parameter in self._itinerary.parameters if index == 0 else ():
                payload += self._bind(client, parameter, work.bindings.add())
            assignments[client] = Assignment(pb.Task(work=work), payload, limit)
        self._leave_out(self._desk.gather(assignments, folding.take), index)

        cohort = self._cohort
        if exchange.masked:
            self._has_unmasked = True
            sums.unmask(folding.masked_total, cohort)
        as_is = {slot: PerClient([own[x] for x in cohort]) for slot, own in folding.as_is.items()}
        return folding.totals | layout.totals(folding.masked_total) | as_is

    def _leave_out(self, failures: Mapping[str, Exception], exchange: int) -> None:
        self._failures |= failures
        left, invited = len(self._cohort), len(self._positions)
        if left < self._needed:
            self._fail(
                f"Only {left} of {invited} clients are left, and the quorum is {self._needed}."
            )
        if failures and exchange > 0:
            is_noisy = any(isinstance(step.op, Noise) for step in self._itinerary.server_steps)
            if is_noisy or self._has_unmasked:
                self._fail(
                    "A client dropped out between two stages. The call does not start again, since "
                    "two noisy or secure sums over nearly the same clients could be subtracted."
                )
            raise _StartAgain

    def _fail(self, reason: str) -> NoReturn:
        raise QuorumError(list(self.failures.items()), reason)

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
