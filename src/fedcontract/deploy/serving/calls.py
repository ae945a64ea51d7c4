"""The tasks that a server hands to its clients for one call, and the answers that it takes in."""

from __future__ import annotations

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from fedcontract.compiler.plan import Exchange, Noise, Plan, Slot, distinct
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy import payloads
from fedcontract.deploy.contracts import Contract
from fedcontract.deploy.credentials import Credentials
from fedcontract.deploy.exchanges import Parameter
from fedcontract.deploy.frozen import hashes_of
from fedcontract.deploy.payloads import Payload
from fedcontract.deploy.secure.graph import SMALLEST_COHORT
from fedcontract.deploy.secure.layout import Layout
from fedcontract.deploy.serving.folding import Folding
from fedcontract.deploy.serving.gathering import Gatherer
from fedcontract.deploy.serving.lineage import Lineages
from fedcontract.deploy.serving.secure_sums import Coordinator
from fedcontract.deploy.serving.tasks import Assignment
from fedcontract.executors.remote import Remote
from fedcontract.executors.stages import StageResult, StageWork
from fedcontract.executors.turnout import Turnout
from fedcontract.types.parts import PerClient, varying_parts


class Call:
    """Runs the client stages of one call, each as an exchange with the clients' machines.

    A stage takes several steps if it has a secure sum. The turnout hears of the failures of each
    step at once, so that no sum is unmasked for a call that will have no result.
    """

    def __init__(
        self,
        contract: Contract,
        turnout: Turnout,
        arguments: Sequence[Any],
        *,
        tasks: Gatherer,
        credentials: Credentials | None,
        lineages: Lineages,
        max_payload_bytes: int,
    ) -> None:
        self.plan = _as_served(contract.plan)
        self._contract, self._turnout = contract, turnout
        self._given = dict(zip(self.plan.parameters, arguments, strict=True))
        self._tasks, self._credentials, self._limit = tasks, credentials, max_payload_bytes
        self._positions = {client: at for at, client in enumerate(turnout.left)}
        self._lineages = lineages
        self._token = ""  # Each attempt has its own, which also names the states that it makes.
        own = (x.fetch()[0] for x in arguments if isinstance(x, PerClient))
        turnout.absent = next((x.absent for x in own if isinstance(x, Remote) and x.absent), {})
        turnout.is_secure = any(exchange.masked for exchange in self.plan.exchanges)
        turnout.could_be_subtracted = any(isinstance(x.op, Noise) for x in self.plan.server_steps)

    def run_stage(self, work: StageWork) -> StageResult:
        """The result of a stage of `plan`. An output that stays with its client is a `Remote`."""
        stage, turnout = work.stage, self._turnout
        exchange = self.plan.exchanges[self.plan.stages.index(stage)]
        if exchange.index == 0:
            turnout.check_secure_cohort(SMALLEST_COHORT)
            self._token = secrets.token_hex(16)
        shared = dict(zip(stage.broadcasts, work.broadcasts, strict=True))
        totals, as_is = self._exchange(exchange, shared)
        kept, failures = dict.fromkeys(turnout.left, Remote()), turnout.failures
        outputs = [as_is.get(slot, kept) for slot in stage.outputs]
        return StageResult(
            [totals[slot] for slot in stage.totals],
            [PerClient([by_id.get(client) for client in work.client_ids]) for by_id in outputs],
            [(client, failures[client]) for client in work.client_ids if client in failures],
            len(work.client_ids),
        )

    def with_states(self, parts: Sequence[Any]) -> list[Any]:
        """The parts of the finished call's result, with handles to the states that clients keep."""
        state, left, parts = self.plan.state, set(self._turnout.left), list(parts)

        def handle(client: str, slot: Slot) -> Any:
            if state.results == state.parameters:  # The call changes no state.
                return self._given_to(client, [slot])[0]
            return self._lineages.handle(client, self._token)

        varying = varying_parts(self.plan.signature.result)
        for position, slot in zip(state.result_positions, state.results, strict=True):
            if varying[position]:
                handles = [handle(x, slot) if x in left else None for x in self._positions]
                parts[position] = PerClient(handles)
        return parts

    def _exchange(
        self, exchange: Exchange, shared: Mapping[Slot, Any]
    ) -> tuple[dict[Slot, Any], dict[Slot, dict[str, Any]]]:
        """The totals of an exchange, and by client the values that came up as they are."""
        sum_id = pb.SumId(contract=self._contract.sha256, call=self._token, exchange=exchange.index)
        sums = Coordinator(sum_id, self._turnout, self._tasks, self._credentials)
        if exchange.masked:
            sums.collect_keys()
            sums.collect_letters()
        layout = Layout(exchange.masked, shared, sums.cohort_size)
        folding = Folding(self._contract, exchange, shared, layout)
        hashes = hashes_of(exchange, shared)
        down, spans = self._encode_down(exchange, shared)
        frozen = {at: spans[at] for at in hashes}
        size = folding.answer_size
        limit = self._limit if size is None else min(size, self._limit)
        assignments = {}
        for client in self._turnout.left:
            work = pb.Work(
                contract=self._contract.sha256,
                call=self._token,
                exchange=self._contract.messages[exchange.index],
                cohort_size=len(self._turnout.left),
                letters=sums.letters_to(client) if exchange.masked else None,
                frozen=hashes,
                server=self._tasks.record.server_id,
            )
            payload = down + self._begin(client, work) if exchange.index == 0 else down
            assignments[client] = Assignment(pb.Task(work=work), payload, limit, frozen)
        self._turnout.leave_out(self._tasks.gather(assignments, folding.take))
        if exchange.masked:
            sums.unmask(folding.masked_total)
        return folding.totals | layout.totals(folding.masked_total), folding.as_is

    def _begin(self, client: str, work: pb.Work) -> Payload:
        """Add what only a client's first task has. It returns the arguments that must be sent."""
        if self.plan.state.results:
            state = self._given_to(client, self.plan.state.parameters)
            work.obsolete.extend(self._lineages.begin(client, self._token, state))
        payload = Payload()
        for parameter in self._contract.parameters:
            payload += self._bind(client, parameter, work.bindings.add())
        return payload

    def _given_to(self, client: str, slots: Sequence[Slot]) -> list[Any]:
        return [self._given[x].fetch()[self._positions[client]] for x in slots if x.at_clients]

    def _bind(self, client: str, parameter: Parameter, binding: pb.Binding) -> Payload:
        """Tell a client where to find a parameter. It returns what must be sent for that."""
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

    def _encode_down(
        self, exchange: Exchange, shared: Mapping[Slot, Any]
    ) -> tuple[Payload, list[range]]:
        """What goes down to every client, and the positions of each value's buffers in it."""
        buffers, spans = list[payloads.Buffer](), []
        for slot in exchange.down:
            start = len(buffers)
            buffers += self._encode([slot], [shared[slot]]).buffers
            spans.append(range(start, len(buffers)))
        payloads.check_size((down := Payload(buffers)).size, self._limit)
        return down, spans

    def _encode(self, slots: Sequence[Slot], values: Sequence[Any]) -> Payload:
        return payloads.encode(values, (slot.type for slot in slots), self._limit)


def _as_served(plan: Plan) -> Plan:
    """The plan with a stage for every exchange, which takes and gives all that crosses in it.

    In one process nothing has to move, so there a plan's stages have only what they compute with.
    """

    def served(exchange: Exchange) -> Exchange:
        stage = attrs.evolve(
            exchange.stage,
            broadcasts=distinct([*exchange.stage.broadcasts, *exchange.down]),
            outputs=distinct([*exchange.stage.outputs, *exchange.as_is]),
        )
        return attrs.evolve(exchange, stage=stage)

    schedule = tuple(served(x) if isinstance(x, Exchange) else x for x in plan.schedule)
    return attrs.evolve(plan, schedule=schedule)
