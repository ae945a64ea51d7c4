"""One call of a contract on a cohort, at the server."""

from __future__ import annotations

import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from fedcontract.compiler.machine import ServerMachine
from fedcontract.compiler.plan import Block, Noise, Slot
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy import payloads
from fedcontract.deploy.contracts import Contract
from fedcontract.deploy.credentials import Credentials
from fedcontract.deploy.exchanges import Parameter
from fedcontract.deploy.failures import Revoked
from fedcontract.deploy.folding import Folding
from fedcontract.deploy.lineage import Lineages
from fedcontract.deploy.payloads import Payload
from fedcontract.deploy.secure.coordinator import Coordinator, TooFew
from fedcontract.deploy.secure.graph import SMALLEST_COHORT
from fedcontract.deploy.secure.layout import Layout
from fedcontract.deploy.tasks import Assignment, TaskQueue
from fedcontract.deploy.terms import Terms
from fedcontract.executors.interface import Invocation
from fedcontract.executors.remote import (
    LoneClientError,
    PrivateRoundError,
    QuorumError,
    Remote,
    rule_of,
)
from fedcontract.types.parts import PerClient, assemble, parts_of, varying_parts


class _StartAgain(Exception):
    pass


class Call:
    """Goes on without the clients that fail, for as long as its terms allow.

    Every aggregate of a result covers the same clients. So if one drops out after the first
    exchange, the call starts again without it.
    """

    def __init__(
        self,
        contract: Contract,
        invocation: Invocation,
        argument: Any,
        *,
        queue: TaskQueue,
        credentials: Credentials | None,
        terms: Terms,
        lineages: Lineages,
        max_payload_bytes: int,
    ) -> None:
        self._contract, self._plan, self._invocation = contract, contract.plan, invocation
        self._queue, self._credentials, self._limit = queue, credentials, max_payload_bytes
        self._given = dict(zip(self._plan.parameters, parts_of(argument), strict=True))
        self._positions = {client: at for at, client in enumerate(invocation.client_ids)}
        self._terms, self._lineages = terms, lineages
        self._is_secure = any(exchange.masked for exchange in self._plan.exchanges)
        own = (x.fetch()[0] for x in self._given.values() if isinstance(x, PerClient))
        self._absent = next((x.absent for x in own if isinstance(x, Remote) and x.absent), {})
        self._failures: dict[str, Exception] = {}
        self._has_unmasked = False

    @property
    def failures(self) -> dict[str, Exception]:
        """The clients that have been left out, in the order of the cohort, and then the absent."""
        failed = {x: self._failures[x] for x in self._positions if x in self._failures}
        return {**failed, **self._absent}

    def run(self) -> Any:
        """The result, in which a client that was left out has None for each of its parts."""
        while True:
            if self._is_secure and (left := len(self._cohort)) < SMALLEST_COHORT:
                reason = f"This secure sum needs {SMALLEST_COHORT} clients, and has {left}."
                self._fail(reason, QuorumError if self._failures else LoneClientError)
            try:
                parts = self._attempt(secrets.token_hex(16))
            except _StartAgain:
                continue
            return assemble(self._invocation.body.type_signature.result, parts)

    @property
    def _cohort(self) -> list[str]:
        return [client for client in self._positions if client not in self._failures]

    def _attempt(self, call: str) -> list[Any]:
        values = {slot: value for slot, value in self._given.items() if not slot.at_clients}
        values[self._plan.seed] = self._invocation.seed
        for phase in self._plan.schedule:
            if isinstance(phase, Block):
                machine = ServerMachine(self._cohort, self._invocation.noise_key, is_masked=True)
                values.update(zip(phase.results, machine.run(phase, (), values), strict=True))
                continue
            index, size = phase.index, len(self._cohort)
            try:
                values |= self._exchange(call, index, values)
            except TooFew as error:
                self._failures |= error.failures
                if error.shares_were_asked or len(self._cohort) == size:
                    self._break_off(str(error))
                self._leave_out(error.failures, index)
                # Every vector is still masked, so those who are left can begin with new keys.
                raise _StartAgain from None
        return self._results(call, values)

    def _exchange(self, call: str, index: int, values: dict[Slot, Any]) -> dict[Slot, Any]:
        exchange = self._plan.exchanges[index]
        sum_id = pb.SumId(contract=self._contract.sha256, call=call, exchange=index)
        sums = Coordinator(sum_id, self._queue, self._credentials)
        if exchange.masked:
            self._leave_out(sums.collect_keys(self._cohort), index)
            self._leave_out(sums.collect_letters(), index)
            sums.check_enough(len(self._cohort))
        layout = Layout(exchange.masked, values, sums.cohort_size)
        folding = Folding(self._contract, exchange, values, layout)

        shared = self._encode(exchange.down, [values[slot] for slot in exchange.down])
        limit = (
            self._limit if folding.answer_size is None else min(folding.answer_size, self._limit)
        )
        assignments, cohort = {}, self._cohort
        for client in cohort:
            work = pb.Work(
                contract=self._contract.sha256,
                call=call,
                exchange=self._contract.messages[index],
                cohort_size=len(cohort),
                letters=sums.letters_to(client) if exchange.masked else None,
            )
            if index == 0 and self._plan.state.results:
                state = self._given_to(client, self._plan.state.parameters)
                work.obsolete.extend(self._lineages.begin(client, call, state))
            payload = shared
            for parameter in self._contract.parameters if index == 0 else ():
                payload += self._bind(client, parameter, work.bindings.add())
            assignments[client] = Assignment(pb.Task(work=work), payload, limit)
        self._leave_out(self._queue.gather(assignments, folding.take), index)

        cohort = self._cohort
        if exchange.masked:
            sums.unmask(folding.masked_total, cohort)
            self._has_unmasked = True
        as_is = {slot: PerClient([own[x] for x in cohort]) for slot, own in folding.as_is.items()}
        return folding.totals | layout.totals(folding.masked_total) | as_is

    def _leave_out(self, failures: Mapping[str, Exception], exchange: int) -> None:
        self._failures |= failures
        for rule in map(rule_of, failures.values()) if self._terms.is_private else ():
            # A secure sum that starts again uses up another round at each client that is left.
            if rule == "min_cohort" or (rule == "max_rounds" and self._is_secure):
                self._break_off(f"A client refuses by {rule}, which other clients can bring about.")
        is_between_stages = bool(failures) and exchange > 0
        is_noisy = any(isinstance(step.op, Noise) for step in self._plan.server_steps)
        if is_between_stages and (is_noisy or self._has_unmasked):
            self._break_off(
                "A client dropped out between two stages. The call does not start again, since "
                "two noisy or secure sums over nearly the same clients could be subtracted."
            )
        invited = len(self._positions) + len(self._absent)
        if self._terms.is_round:
            invited -= sum(isinstance(x.__cause__, Revoked) for x in self._failures.values())
        if reason := self._terms.shortfall(len(self._cohort), invited):
            self._fail(reason)
        if is_between_stages:
            raise _StartAgain

    def _break_off(self, reason: str) -> NoReturn:
        """Fail where clients that did their part lose it, because of what others did."""
        if self._terms.is_private:
            raise PrivateRoundError.of(self.failures, reason)
        self._fail(reason)

    def _fail(self, reason: str, kind: type[QuorumError] = QuorumError) -> NoReturn:
        raise kind(list(self.failures.items()), reason)

    def _given_to(self, client: str, slots: Sequence[Slot]) -> list[Any]:
        return [self._given[x].fetch()[self._positions[client]] for x in slots if x.at_clients]

    def _bind(self, client: str, parameter: Parameter, binding: pb.Binding) -> Payload:
        """Say where a client finds a parameter. Returns what must be sent for that."""
        parts = self._given_to(client, parameter.slots)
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
        for position, slot in enumerate(self._plan.results):
            if not varying[position]:
                results.append(values[slot])
                continue
            is_state = position in self._plan.state.result_positions
            if is_state and self._plan.state.results == self._plan.state.parameters:
                parts = [self._given_to(x, [slot])[0] for x in cohort]  # The call changes none.
            elif is_state:
                parts = [self._lineages.handle(x, call) for x in cohort]
            else:
                parts = values[slot].fetch() if slot.at_clients else [values[slot]] * len(cohort)
            members = dict(zip(cohort, parts, strict=True))
            results.append(PerClient([members.get(client) for client in self._positions]))
        return results
