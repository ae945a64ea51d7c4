"""What a client does with a contract and a task. It trusts nothing that the server says."""

from __future__ import annotations

import hashlib
import logging
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any

import attrs
import numpy as np

from fedcontract.audit import admission
from fedcontract.audit.policy import Policy
from fedcontract.compiler.plan import ClientStage, Exchange, Plan, Slot
from fedcontract.compiler.staging import plan_of
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy import payloads
from fedcontract.deploy.budgets import BudgetStatus
from fedcontract.deploy.contracts import Contract
from fedcontract.deploy.credentials import Credentials
from fedcontract.deploy.data_files import for_a_round
from fedcontract.deploy.exchanges import Parameter
from fedcontract.deploy.failures import TaskRefused
from fedcontract.deploy.frozen import FrozenValues
from fedcontract.deploy.ledger import Ledger, Spent, as_json
from fedcontract.deploy.logbook import Logbook
from fedcontract.deploy.payloads import Payload
from fedcontract.deploy.secure import crypto
from fedcontract.deploy.secure.layout import Layout
from fedcontract.deploy.secure.masker import Masker
from fedcontract.deploy.single_records import SingleRecords
from fedcontract.deploy.states import States
from fedcontract.executors.arguments import Cohort, from_python
from fedcontract.executors.stages import StageWork
from fedcontract.fingerprints.arrays import sealed_if_large
from fedcontract.ir import seeds
from fedcontract.ir.noise import KEY_BYTES
from fedcontract.python import generators
from fedcontract.types.algebra import StructType, Type
from fedcontract.types.parts import Array, Elements, PerClient, parts_of

_CONTRACTS_KEPT = 8

_log = logging.getLogger("fedcontract")


@attrs.define(eq=False)
class _Round:
    """A call that is under way: the exchange that comes next, and the client's slots so far."""

    call: str
    contract: Contract
    values: dict[Slot, Any] = attrs.field(factory=dict)
    next_exchange: int = 0
    bytes_sent: int = 0


@attrs.define(kw_only=True, eq=False)
class Participant:
    """Runs a client's tasks. It has no network code: `download` fetches a contract by its hash."""

    client_id: str
    data: Any
    policy: Policy
    credentials: Credentials | None
    states: States
    ledger: Ledger
    logbook: Logbook
    max_payload_bytes: int
    download: Callable[[str], bytes]
    _admitted: dict[str, Contract] = attrs.field(factory=dict, init=False)
    _frozen: FrozenValues = attrs.field(factory=FrozenValues, init=False)
    _round: _Round | None = attrs.field(default=None, init=False)
    _masker: Masker | None = attrs.field(default=None, init=False)

    def __attrs_post_init__(self) -> None:
        if self.policy.has_budget and self.data is not None:
            self.data = SingleRecords(self.data, self.policy.columns)

    def vet(self, sha256: str) -> None:
        """Check a contract against the policy, and the client's data against the contract."""
        own = [x for x in self.admitted(sha256).parameters if x.in_state is None]
        # Of several parameters, only a task says which are the client's data.
        if len(own) == 1 and self.data is not None:
            for part in self._from_data(own).values():
                if isinstance(part, Elements):
                    part.check()

    def admitted(self, sha256: str) -> Contract:
        """The contract with this hash, if the policy allows it."""
        contract = self._admitted.pop(sha256, None)
        if contract is None:
            file = self.download(sha256)
            if hashlib.sha256(file).hexdigest() != sha256:
                raise TaskRefused("The contract's file does not have the hash that was asked for.")
            contract = Contract(file, sha256, plan_of(admission.admit(self.policy, file).body))
            self.logbook.write("admitted", contract=sha256, name=contract.plan.name)
        self._admitted = dict([*self._admitted.items(), (sha256, contract)][-_CONTRACTS_KEPT:])
        return contract

    def held(self, work: pb.Work) -> dict[int, Array]:
        """The frozen values of a task that the client has already, by their positions."""
        return self._frozen.held(work, self._checked(work).plan.exchanges[work.exchange.index])

    def work(
        self, work: pb.Work, payload: IO[bytes], held: Mapping[int, Array] | None = None
    ) -> Payload:
        """Run one exchange, and return all that leaves the client. The payload lacks `held`."""
        current, self._round = self._enter(work), None  # After an error, the call cannot go on.
        contract, values, index = current.contract, current.values, work.exchange.index
        exchange = contract.plan.exchanges[index]
        bound = list(zip(contract.parameters, work.bindings, strict=False)) if index == 0 else []
        sent = [slot for x, binding in bound if binding.HasField("sent") for slot in x.slots]
        own = {exchange.down[at]: value for at, value in (held or {}).items()}
        received = [*(slot for slot in exchange.down if slot not in own), *sent]
        values |= own
        values.update(zip(received, payloads.decode(payload, _types(received)), strict=True))
        self._frozen.keep(work, exchange, values)
        values |= self._own_values(contract, bound)
        if index == 0:  # Only now, so that a misspelt column costs no privacy.
            self._spend(contract, work.call)
        values |= self._run(contract.plan, contract.site_stages[index], values)
        answer = self._outgoing(current, exchange.up, f"stage {index + 1}")
        if exchange.masked:
            answer += self._masked(work, exchange, current)
        if index + 1 < len(contract.plan.exchanges):
            current.next_exchange, self._round = index + 1, current
        elif kept := contract.plan.state.results:
            unchanged = set(contract.plan.state.parameters)  # Such as a personal model's base.
            state = [sealed_if_large(values[x]) if x in unchanged else values[x] for x in kept]
            self.states.store(work.call, state, _types(kept))
        return answer

    def take_step(self, task: pb.Task) -> Payload:
        """The answer to one of the steps of a secure sum that come before and after the work."""
        answer: pb.Keys | pb.Letters | pb.Shares
        match task.WhichOneof("kind"):
            case "advertise":
                contract, spent = self.admitted(task.advertise.contract), self.ledger.read()
                _new_sum(task.advertise, spent)
                if task.advertise.exchange == 0:  # A later refusal could cost the others their sum.
                    self._check_budget(contract, spent)
                self._masker = Masker(
                    task.advertise,
                    self.client_id,
                    self.credentials,
                    min_cohort=self.policy.min_cohort,
                )
                answer = self._masker.keys()
            case "share":
                answer = self._masker_of(task.share.sum).share(task.share)
            case "unmask":
                answer = self._masker_of(task.unmask.sum).unmask(task.unmask)
                self._masker = None
                with self.ledger.spending() as spent:
                    spent.unmasked.append(name := _new_sum(task.unmask.sum, spent))
                self.logbook.write(
                    "unmasked",
                    sum=name,
                    survivors=list(task.unmask.survivors),
                    dropped=list(task.unmask.dropped),
                )
            case _:
                raise TaskRefused("This client knows no such task. Upgrade fedcontract.")
        return Payload([answer.SerializeToString()])

    def _masker_of(self, sum_id: pb.SumId) -> Masker:
        if self._masker is None or self._masker.sum_id != sum_id:
            raise TaskRefused("This client has no keys for this secure sum.")
        return self._masker

    def _masked(self, work: pb.Work, exchange: Exchange, current: _Round) -> Payload:
        sum_id = pb.SumId(contract=work.contract, call=work.call, exchange=work.exchange.index)
        masker = self._masker_of(sum_id)
        layout = Layout(exchange.masked, current.values, masker.cohort_size)
        vector = layout.vector(current.values)
        current.bytes_sent += vector.nbytes
        admission.admit_upload(self.policy, total_bytes=current.bytes_sent, place="a secure sum")
        masker.mask(vector, work.letters)
        return payloads.encode(layout.packed(vector), layout.types, self.max_payload_bytes)

    def _checked(self, work: pb.Work) -> Contract:
        contract, index = self.admitted(work.contract), work.exchange.index
        if index >= len(contract.messages) or work.exchange != contract.messages[index]:
            raise TaskRefused(
                "The task is not what this client compiles from the contract. "
                "Use the same release of fedcontract at both ends."
            )
        return contract

    def _enter(self, work: pb.Work) -> _Round:
        contract, index = self._checked(work), work.exchange.index
        if index > 0:
            current = self._round
            expected = current and (current.call, current.contract, current.next_exchange)
            if current is None or expected != (work.call, contract, index):
                raise TaskRefused("This client has not run the exchange before this one.")
            return current
        sources = [binding.WhichOneof("source") for binding in work.bindings]
        if len(sources) != len(contract.parameters) or None in sources:
            raise TaskRefused("The task does not bind each of the contract's parameters.")
        with self.ledger.spending() as spent:
            admission.admit_round(
                self.policy,
                rounds_run=spent.rounds,
                cohort_size=work.cohort_size,
                place=contract.plan.name,
            )
            self._check_budget(contract, spent)
            spent.rounds += 1
            # Without a budget even a proved contract may fail for a record, as its data is read.
            spent.unproved_rounds += not self.policy.has_budget
        self.logbook.write("round", contract=work.contract, call=work.call, sources=sources)
        self.states.delete(work.obsolete)
        current = _Round(work.call, contract)
        if contract.plan.client_seeds is not None:
            current.values[contract.plan.client_seeds] = seeds.from_text(self.client_id)
        return current

    def _check_budget(self, contract: Contract, spent: Spent) -> None:
        admission.admit_spending(
            self.policy,
            first=spent.first_sums,
            spent=spent.noisy_sums,
            more=contract.proof.noisy_sums,
            place=contract.plan.name,
        )

    def _spend(self, contract: Contract, call: str) -> None:
        """Save all the noisy sums of a call in the ledger, before the first of them runs.

        They count without a budget too, since the site may set one later.
        """
        if not (noisy_sums := contract.proof.noisy_sums):
            return
        with self.ledger.spending() as spent:
            self._check_budget(contract, spent)  # Another process may have spent meanwhile.
            spent.noisy_sums.update(noisy_sums)
            spent.first_sums = spent.first_sums or noisy_sums
        self.logbook.write("spent", call=call, noisy_sums=as_json(noisy_sums))
        if self.policy.has_budget:
            status = BudgetStatus.of(spent, self.policy)
            _log.info("Client %r: %s", self.client_id, status.summary)

    def _own_values(
        self, contract: Contract, bound: Sequence[tuple[Parameter, pb.Binding]]
    ) -> dict[Slot, Any]:
        """Read the parameters that are bound to the client's own data or state.

        The audit tells data from state by the parameter, so neither may pass for the other.
        """
        from_data = [parameter for parameter, binding in bound if binding.HasField("data")]
        if any(parameter.in_state is not None for parameter in from_data):
            raise TaskRefused("The task binds the client's data to a parameter for state.")
        values = self._from_data(from_data) if from_data else {}
        for parameter, binding in bound:
            if binding.HasField("state"):
                if parameter.in_state is None:
                    raise TaskRefused("The task binds the client's state to a parameter for data.")
                # Whether a stored size fits another type would tell the server that size.
                types, exactly = _types(contract.plan.state.parameters), self.policy.has_budget
                state = self.states.load(binding.state, types, exactly=exactly)
                values.update(
                    zip(parameter.slots, (state[at] for at in parameter.in_state), strict=True)
                )
        return values

    def _from_data(self, parameters: Sequence[Parameter]) -> dict[Slot, Any]:
        if self.data is None:
            raise TaskRefused("The contract reads data, and this client was started without any.")
        expected: Type = StructType(
            [(x.name, x.member) if x.name else x.member for x in parameters]
        )
        expected = parameters[0].member if len(parameters) == 1 else expected
        if isinstance(self.data, SingleRecords):
            value = self.data.bound_to(expected)
        else:
            value = from_python(for_a_round(self.data, expected), expected, Cohort(), "data")
        slots = (slot for x in parameters for slot in x.slots)
        return dict(zip(slots, parts_of(value), strict=True))

    def _run(self, plan: Plan, stage: ClientStage, values: dict[Slot, Any]) -> dict[Slot, Any]:
        """Run a stage with seeds that the client draws itself, so that the server chooses none.

        Each leaf has a secret of its own, so that one that gives its seed away betrays no other.
        """
        drawn = {plan.seed, *plan.secrets.intersection(stage.inputs).difference(values)}
        values = values | {slot: _secret_seed() for slot in drawn}
        if plan.site is not None:
            values[plan.site.key] = np.frombuffer(secrets.token_bytes(KEY_BYTES), np.uint8)
            values[plan.site.min_records] = np.asarray(self.policy.min_records, np.int64)
            values[plan.site.may_fail] = np.asarray(False)
        broadcasts = [values[slot] for slot in stage.broadcasts]
        inputs = [PerClient([values[slot]]) for slot in stage.inputs]
        with generators.in_secret():
            result = StageWork(stage, [self.client_id], broadcasts, inputs).run()
        for _, error in result.failures:
            raise error
        return {slot: x.fetch()[0] for slot, x in zip(stage.outputs, result.outputs, strict=True)}

    def _outgoing(self, current: _Round, slots: Sequence[Slot], place: str) -> Payload:
        buffers: list[payloads.Buffer] = []
        for slot in slots:
            value = current.values[slot]
            encoded = payloads.encode([value], [slot.type], self.max_payload_bytes)
            # Where the type leaves sizes open, they can carry data too.
            is_fixed = payloads.fixed_size([slot.type]) is not None
            current.bytes_sent += value.nbytes if is_fixed else encoded.size
            admission.admit_upload(
                self.policy, total_bytes=current.bytes_sent, place=f"{place}, a {slot.type}"
            )
            buffers += encoded.buffers
        return Payload(buffers)


def _secret_seed() -> Array:
    return seeds.from_text(secrets.token_hex())


def _new_sum(sum_id: pb.SumId, spent: Spent) -> str:
    """A secure sum's name in the ledger. A sum that the ledger already has is refused."""
    if (name := crypto.context_of(sum_id).hex()) in spent.unmasked:
        raise TaskRefused("This client has helped to unmask this sum already.")
    return name


def _types(slots: Sequence[Slot]) -> list[Type]:
    return [slot.type for slot in slots]
