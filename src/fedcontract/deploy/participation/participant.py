"""What a client does with a contract and a task. It trusts nothing that the server says."""

from __future__ import annotations

import contextlib
import logging
import secrets
from collections.abc import Callable, Sequence
from typing import IO, Any

import attrs
import numpy as np

from fedcontract.audit import admission
from fedcontract.compiler.plan import ClientStage, Exchange, Slot
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy import payloads
from fedcontract.deploy.exchanges import Parameter
from fedcontract.deploy.failures import TaskRefused
from fedcontract.deploy.frozen import FrozenValues
from fedcontract.deploy.participation.authorization import Authorizer, Grant
from fedcontract.deploy.participation.budgets import BudgetStatus
from fedcontract.deploy.participation.client_context import ClientContext
from fedcontract.deploy.participation.ledger import Spent, as_json
from fedcontract.deploy.payloads import Payload
from fedcontract.deploy.secure import crypto
from fedcontract.deploy.secure.layout import Layout
from fedcontract.deploy.secure.masker import Masker
from fedcontract.deploy.site_data.data_sets import DataSet
from fedcontract.executors.stages import StageWork
from fedcontract.fingerprints.arrays import sealed_if_large
from fedcontract.ir import seeds
from fedcontract.ir.noise import KEY_BYTES
from fedcontract.python import generators
from fedcontract.types.algebra import StructType, Type
from fedcontract.types.parts import Array, Elements, PerClient, parts_of

# It opens a task's payload, less the frozen values at these positions.
Fetch = Callable[[Sequence[int]], IO[bytes]]

_log = logging.getLogger("fedcontract")


@attrs.define(eq=False)
class _Round:
    """A call that is under way: the exchange that comes next, and the client's slots so far."""

    call: str
    grant: Grant
    values: dict[Slot, Any] = attrs.field(factory=dict)
    next_exchange: int = 0
    bytes_sent: int = 0


class Participant:
    """Runs one study's tasks in turn. It has no network code: `download` gets a file by hash."""

    def __init__(
        self, context: ClientContext, study: pb.Study, download: Callable[[str], bytes]
    ) -> None:
        self.study, self.logbook = study, context.logbook.of_study(study)
        self.last_task: str | None = None
        self._context, self._ledger = context, context.ledger
        self._authorizer = Authorizer(study, context.rules, download, self.logbook)
        self._frozen = FrozenValues()
        self._round: _Round | None = None
        self._sum: tuple[Masker, Grant] | None = None
        # A fit over several calls would be wrong if the data changed between them.
        self._data_sets: dict[str, DataSet] = {}

    def vet(self, sha256: str) -> None:
        """Check a contract against the policy, and the client's data against the contract."""
        grant = self._authorizer.grant(sha256, pb.Reading())
        own = [x for x in grant.contract.parameters if x.in_state is None]
        # Of several parameters, only a task says which are the client's data.
        if len(own) == 1 and self._data_set(grant).source is not None:
            for part in self._from_data(grant, own, pb.Reading()).values():
                if isinstance(part, Elements):
                    part.check()

    def answer(self, task: pb.Task, fetch: Fetch) -> Payload:
        """Do a task, and return all that leaves the client."""
        match task.WhichOneof("kind"):
            case "work":
                return self._work(task, fetch)
            case "offer":
                grant = self._authorizer.grant(task.offer.contract, task.reading)
                _check_budget(grant, self._ledger.read())
                return Payload()
            case "advertise":
                return Payload([self._advertise(task).SerializeToString()])
            case "share":
                letters = self._masker_of(task.share.sum).share(task.share)
                return Payload([letters.SerializeToString()])
            case "unmask":
                return Payload([self._unmask(task.unmask).SerializeToString()])
            case "keep":
                self._keep(task, fetch)
                return Payload()
        raise TaskRefused("This client knows no such task. Upgrade fedcontract.")

    def close(self) -> None:
        """Record that the study has ended. If it is resumed, it starts from the data of then."""
        self.logbook.write("closed")
        if self._context.archive is not None:
            self._context.archive.forget_versions(self.study.id)

    def _work(self, task: pb.Task, fetch: Fetch) -> Payload:
        work, index = task.work, task.work.exchange.index
        grant = self._grant_for(task)
        contract, exchange = grant.contract, grant.contract.plan.exchanges[index]
        held = self._frozen.held(work, exchange)
        bound = list(zip(contract.parameters, work.bindings, strict=False)) if index == 0 else []
        sent = [slot for x, binding in bound if binding.HasField("sent") for slot in x.slots]
        own = {exchange.down[at]: value for at, value in held.items()}
        received = [*(slot for slot in exchange.down if slot not in own), *sent]
        with fetch(list(held)) as payload:
            # After an error, the call cannot go on.
            current, self._round = (self._round if index else None), None
            current = current or self._begin(work, grant)
            values = current.values
            values |= own
            values.update(zip(received, payloads.decode(payload, _types(received)), strict=True))
        self._frozen.keep(work, exchange, values)
        values |= self._own_values(grant, bound, task.reading)
        if index == 0:  # Only now, so that a misspelt column costs no privacy.
            self._spend(grant, work.call)
        values |= self._run(grant, contract.site_stages[index], values)
        current.grant = self._authorizer.renew(grant)  # A stage may have run for an hour.
        answer = self._outgoing(current, exchange.up, f"stage {index + 1}")
        if exchange.masked:
            answer += self._masked(work, exchange, current)
        if index + 1 < len(contract.plan.exchanges):
            current.next_exchange, self._round = index + 1, current
        elif kept := contract.plan.state.results:
            unchanged = set(contract.plan.state.parameters)  # Such as a personal model's base.
            state = [sealed_if_large(values[x]) if x in unchanged else values[x] for x in kept]
            self._context.states.store(self._state_name(work.call), state, _types(kept))
        if self._context.archive is not None:
            self._context.archive.note_work(self.study.id)
        return answer

    def _keep(self, task: pb.Task, fetch: Fetch) -> None:
        keep, archive, folder = task.keep, self._context.archive, self._context.folder
        if archive is None or folder is None:
            raise TaskRefused("This client has no work folder in which to keep a model.")
        archive.check_model(self.study.id, keep, task.payload_bytes)
        with fetch(()) as payload:
            path = archive.keep_model(self.study.id, keep, payload)
        self.logbook.write(
            "kept",
            file=path.relative_to(folder).as_posix(),
            file_name=keep.file_name,
            round=keep.round,
            sha256=keep.sha256,
            bytes=path.stat().st_size,
        )

    def _advertise(self, task: pb.Task) -> pb.Keys:
        sum_id, context = task.advertise, self._context
        grant, spent = self._authorizer.grant(sum_id.contract, task.reading), self._ledger.read()
        _new_sum(sum_id, spent)
        if sum_id.exchange == 0:  # A later refusal could cost the others their sum.
            _check_budget(grant, spent)
        masker = Masker(sum_id, context.client_id, context.credentials, grant.policy.min_cohort)
        self._sum = masker, grant
        return masker.keys()

    def _unmask(self, task: pb.Unmask) -> pb.Shares:
        shares, self._sum = self._masker_of(task.sum).unmask(task), None
        with self._ledger.spending() as spent:
            spent.unmasked.append(name := _new_sum(task.sum, spent))
        self.logbook.write(
            "unmasked", sum=name, survivors=list(task.survivors), dropped=list(task.dropped)
        )
        return shares

    def _masker_of(self, sum_id: pb.SumId) -> Masker:
        if self._sum is None or self._sum[0].sum_id != sum_id:
            raise TaskRefused("This client has no keys for this secure sum.")
        masker, grant = self._sum
        self._authorizer.renew(grant)
        return masker

    def _masked(self, work: pb.Work, exchange: Exchange, current: _Round) -> Payload:
        sum_id = pb.SumId(contract=work.contract, call=work.call, exchange=work.exchange.index)
        masker, policy = self._masker_of(sum_id), current.grant.policy
        layout = Layout(exchange.masked, current.values, masker.cohort_size)
        vector = layout.vector(current.values)
        current.bytes_sent += vector.nbytes
        admission.admit_upload(policy, total_bytes=current.bytes_sent, place="a secure sum")
        masker.mask(vector, work.letters)
        limit = self._context.max_payload_bytes
        return payloads.encode(layout.packed(vector), layout.types, limit)

    def _grant_for(self, task: pb.Task) -> Grant:
        """Check a work task before its payload is fetched."""
        work, index, current = task.work, task.work.exchange.index, self._round
        expected = current and (current.call, current.grant.contract.sha256, current.next_exchange)
        goes_on = expected == (work.call, work.contract, index)
        if current is not None and goes_on:
            grant = self._authorizer.renew(current.grant)
        else:
            grant = self._authorizer.grant(work.contract, task.reading)
        messages = grant.contract.messages
        if index >= len(messages) or work.exchange != messages[index]:
            raise TaskRefused(
                "The task is not what this client compiles from the contract. "
                "Use the same release of fedcontract at both ends."
            )
        if index > 0 and not goes_on:
            raise TaskRefused("This client has not run the exchange before this one.")
        return grant

    def _begin(self, work: pb.Work, grant: Grant) -> _Round:
        contract, policy, request = grant.contract, grant.policy, grant.request
        sources = [binding.WhichOneof("source") for binding in work.bindings]
        if len(sources) != len(contract.parameters) or None in sources:
            raise TaskRefused("The task does not bind each of the contract's parameters.")
        own_columns = self._data_set(grant).own_columns(request.columns)
        if (archive := self._context.archive) is not None:
            archive.keep_contract(contract.sha256, contract.file)
            if request.schema_file is not None:
                archive.keep_schema(request.schema_file.sha256, request.schema_file.file)
        with self._ledger.spending() as spent:
            admission.admit_round(
                policy,
                rounds_run=spent.rounds,
                cohort_size=work.cohort_size,
                place=contract.plan.name,
            )
            _check_budget(grant, spent)
            spent.rounds += 1
            # Without a budget even a proved contract may fail for a record, as its data is read.
            spent.unproved_rounds += not policy.has_budget
        facts = request.facts | {"own_columns": own_columns, "approval": grant.approval}
        self.logbook.write("round", call=work.call, sources=sources, request=request.id, **facts)
        self._context.states.delete(list(map(self._state_name, work.obsolete)))
        current = _Round(work.call, grant)
        if contract.plan.client_seeds is not None:
            current.values[contract.plan.client_seeds] = seeds.from_text(self._context.client_id)
        return current

    def _spend(self, grant: Grant, call: str) -> None:
        """Save all the noisy sums of a call in the ledger, before the first of them runs.

        They count without a budget too, since the site may set one later.
        """
        contract = grant.contract
        if not (noisy_sums := contract.proof.noisy_sums):
            return
        with self._ledger.spending() as spent:
            _check_budget(grant, spent)  # Another study or process may have spent meanwhile.
            spent.noisy_sums.update(noisy_sums)
            spent.first_sums = spent.first_sums or noisy_sums
        sums = as_json(noisy_sums)
        self.logbook.write("spent", contract=contract.sha256, call=call, noisy_sums=sums)
        if grant.policy.has_budget:
            status = BudgetStatus.of(spent, grant.policy)
            _log.info("Client %r: %s", self._context.client_id, status.summary)

    def _own_values(
        self, grant: Grant, bound: Sequence[tuple[Parameter, pb.Binding]], reading: pb.Reading
    ) -> dict[Slot, Any]:
        """Read the parameters that are bound to the client's own data or state.

        The audit tells data from state by the parameter, so neither may pass for the other.
        """
        from_data = [parameter for parameter, binding in bound if binding.HasField("data")]
        if any(parameter.in_state is not None for parameter in from_data):
            raise TaskRefused("The task binds the client's data to a parameter for state.")
        values = self._from_data(grant, from_data, reading) if from_data else {}
        for parameter, binding in bound:
            if binding.HasField("state"):
                if parameter.in_state is None:
                    raise TaskRefused("The task binds the client's state to a parameter for data.")
                # Whether a stored size fits another type would tell the server that size.
                types = _types(grant.contract.plan.state.parameters)
                exactly = grant.policy.has_budget
                name = self._state_name(binding.state)
                state = self._context.states.load(name, types, exactly=exactly)
                values.update(
                    zip(parameter.slots, (state[at] for at in parameter.in_state), strict=True)
                )
        return values

    def _data_set(self, grant: Grant) -> DataSet:
        name = grant.request.data_set
        return self._data_sets.get(name) or grant.rules.data_sets[name]()

    def _from_data(
        self, grant: Grant, parameters: Sequence[Parameter], reading: pb.Reading
    ) -> dict[Slot, Any]:
        expected: Type = StructType(
            [(x.name, x.member) if x.name else x.member for x in parameters]
        )
        expected = parameters[0].member if len(parameters) == 1 else expected
        data_set, request = self._data_set(grant), grant.request
        with self._own_code(callable(data_set.source)):
            value, misfits = data_set.bound_to(
                expected, grant.policy, request.schema, reading, request.columns
            )
        self._keep_to(data_set, request.data_set)
        if grant.policy.has_budget:  # Even with none, so that the time taken does not tell.
            self.logbook.write("read", contract=grant.contract.sha256, misfits=misfits)
        slots = (slot for x in parameters for slot in x.slots)
        return dict(zip(slots, parts_of(value), strict=True))

    def _keep_to(self, data_set: DataSet, name: str) -> None:
        """Keep this version for the study. If a restart has cost it another, fail one call."""
        if name in self._data_sets:
            return
        self._data_sets[name], archive = data_set, self._context.archive
        if (
            self.study.id
            and archive
            and archive.note_version(self.study.id, name, data_set.version)
        ):
            raise TaskRefused(
                "This site has started again with other data than the study read before, so a "
                "result over several calls would mix the two. Later calls get the new data."
            )

    def _state_name(self, token: str) -> str:
        """A state may hold whatever one analyst was allowed to read, so no other can name it."""
        return f"{token} of {self.study.analyst}" if self.study.analyst else token

    def _own_code(self, will_run: bool) -> contextlib.AbstractContextManager[Any]:
        return self._context.own_code if will_run else contextlib.nullcontext()

    def _run(self, grant: Grant, stage: ClientStage, values: dict[Slot, Any]) -> dict[Slot, Any]:
        """Run a stage with seeds that the client draws itself, so that the server chooses none.

        Each leaf has a secret of its own, so that one that gives its seed away betrays no other.
        """
        plan = grant.contract.plan
        drawn = {plan.seed, *plan.secrets.intersection(stage.inputs).difference(values)}
        values = values | {slot: _secret_seed() for slot in drawn}
        if plan.site is not None:
            values[plan.site.key] = np.frombuffer(secrets.token_bytes(KEY_BYTES), np.uint8)
            values[plan.site.min_records] = np.asarray(grant.policy.min_records, np.int64)
            values[plan.site.may_fail] = np.asarray(False)
        broadcasts = [values[slot] for slot in stage.broadcasts]
        inputs = [PerClient([values[slot]]) for slot in stage.inputs]
        with self._own_code("python" in stage.step.leaf_kinds), generators.in_secret():
            result = StageWork(stage, [self._context.client_id], broadcasts, inputs).run()
        for _, error in result.failures:
            raise error
        return {slot: x.fetch()[0] for slot, x in zip(stage.outputs, result.outputs, strict=True)}

    def _outgoing(self, current: _Round, slots: Sequence[Slot], place: str) -> Payload:
        buffers: list[payloads.Buffer] = []
        for slot in slots:
            value, policy = current.values[slot], current.grant.policy
            encoded = payloads.encode([value], [slot.type], self._context.max_payload_bytes)
            # Where the type leaves sizes open, they can carry data too.
            is_fixed = payloads.fixed_size([slot.type]) is not None
            current.bytes_sent += value.nbytes if is_fixed else encoded.size
            admission.admit_upload(
                policy, total_bytes=current.bytes_sent, place=f"{place}, a {slot.type}"
            )
            buffers += encoded.buffers
        return Payload(buffers)


def _check_budget(grant: Grant, spent: Spent) -> None:
    admission.admit_spending(
        grant.policy,
        first=spent.first_sums,
        spent=spent.noisy_sums,
        more=grant.contract.proof.noisy_sums,
        place=grant.contract.plan.name,
    )


def _secret_seed() -> Array:
    return seeds.from_text(secrets.token_hex())


def _new_sum(sum_id: pb.SumId, spent: Spent) -> str:
    """A secure sum's name in the ledger. A sum that the ledger already has is refused."""
    if (name := crypto.context_of(sum_id).hex()) in spent.unmasked:
        raise TaskRefused("This client has helped to unmask this sum already.")
    return name


def _types(slots: Sequence[Slot]) -> list[Type]:
    return [slot.type for slot in slots]
