"""The one walk of a plan. The executors that use it differ only in where a client stage runs."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract.compiler.machine import ServerMachine
from fedcontract.compiler.plan import Block, ClientStage, Collect, Plan, Slot, Which
from fedcontract.compiler.profiling import section
from fedcontract.compiler.staging import plan_of
from fedcontract.executors.interface import InProcessExecutor, Invocation
from fedcontract.executors.remote import terms_of
from fedcontract.executors.stages import StageResult, StageWork
from fedcontract.executors.turnout import KeepsTurnout, RoundInvocation, Turnout
from fedcontract.fingerprints.arrays import check_unchanged, sealed_if_large
from fedcontract.ir import records, seeds
from fedcontract.ir.failures import ClientError
from fedcontract.types.parts import PerClient, assemble, parts_of, varying_parts


class CompilingExecutor(InProcessExecutor, KeepsTurnout):
    """Compiles a computation and runs the server's steps. A subclass supplies `run_stage`."""

    masks_secure_sums = False
    """Whether `run_stage` really hides the terms of secure sums from the server."""

    @abc.abstractmethod
    def run_stage(self, work: StageWork) -> StageResult:
        """Run a client stage. The simplest way is `work.merge(c.run() for c in work.chunks())`."""

    def run_server(
        self, block: Block, values: Mapping[Slot, Any], invocation: Invocation
    ) -> Sequence[Any]:
        """The results of a block of the server's steps, which reads `block.free` in `values`."""
        machine = ServerMachine(
            invocation.client_ids, invocation.noise_key, is_masked=self.masks_secure_sums
        )
        return machine.run(block, (), values)

    def evaluate(self, invocation: Invocation, argument: Any) -> Any:
        plan = plan_of(invocation.body)
        self.check(plan)
        if isinstance(invocation, RoundInvocation):
            turnout = invocation.turnout
        else:
            turnout = Turnout(invocation.client_ids, terms_of(self))
        parts = self._run_plan(plan, invocation, parts_of(argument), turnout)
        return assemble(invocation.body.type_signature.result, parts)

    def _run_plan(
        self, plan: Plan, invocation: Invocation, arguments: Sequence[Any], turnout: Turnout
    ) -> list[Any]:
        """The parts of the result. A client that was left out has None for each of its own."""
        invited = invocation.client_ids
        first = dict(zip(plan.parameters, arguments, strict=True)) | {plan.seed: invocation.seed}
        for slot in plan.frozen:
            check_unchanged(first[slot])
            # Sealed here once, it goes from each result into the next call as it is.
            first[slot] = sealed_if_large(first[slot])
        if plan.client_seeds is not None:
            first[plan.client_seeds] = PerClient([seeds.from_text(client) for client in invited])
        first |= _site_values(plan, invocation)
        parts = turnout.run(lambda: self._walk(plan, invocation, dict(first), turnout))
        if len(turnout.left) == len(invited):
            return parts
        varying = varying_parts(plan.signature.result)
        return [
            _members(part, turnout.left, invited) if varies else part
            for part, varies in zip(parts, varying, strict=True)
        ]

    def _walk(
        self, plan: Plan, invocation: Invocation, values: dict[Slot, Any], turnout: Turnout
    ) -> list[Any]:
        """One attempt at a call. It returns the parts of the result for the clients left."""
        invocation = _without_the_failed(invocation, values, turnout)
        for phase in plan.phases:
            if isinstance(phase, Block):
                with section("server"):
                    results = self.run_server(phase, values, invocation)
                values.update(zip(phase.results, results, strict=True))
                turnout.has_counted |= any(isinstance(x.op, Collect | Which) for x in phase.steps)
                continue
            with section(f"client stage {plan.stages.index(phase) + 1}"):
                result = self._result_of(phase, invocation.client_ids, values)
            if result.failures and result.client_count != len(invocation.client_ids):
                # The executor may have stopped at a failure, so a round has to start again.
                error = ClientError(result.failures)
                error.follows_an_aggregate = turnout.follows_an_aggregate
                raise error
            if result.failures:
                turnout.leave_out(dict(result.failures))
            values.update(zip(phase.totals, result.totals, strict=True))
            values.update(zip(phase.outputs, result.outputs, strict=True))
            invocation = _without_the_failed(invocation, values, turnout)
            turnout.has_counted = turnout.follows_an_aggregate = True
        return [values[slot] for slot in plan.results]

    def _result_of(
        self, stage: ClientStage, clients: Sequence[str], values: Mapping[Slot, Any]
    ) -> StageResult:
        broadcasts = [values[slot] for slot in stage.broadcasts]
        inputs = [values[slot] for slot in stage.inputs]
        result = self.run_stage(StageWork(stage, clients, broadcasts, inputs))
        if not isinstance(result, StageResult):
            raise TypeError(
                f"Expected a StageResult from {type(self).__name__}.run_stage but got "
                f"{type(result).__name__}. Return work.merge(...) of the chunks' results."
            )
        return result


def _site_values(plan: Plan, invocation: Invocation) -> dict[Slot, Any]:
    """The keys and the rules for record sums. A deployed site never gets these, and has its own."""
    values: dict[Slot, Any] = {}
    key, clients = invocation.noise_key, invocation.client_ids
    min_records, may_fail = np.asarray(invocation.min_records, np.int64), np.asarray(True)
    if site := plan.site:
        values[site.key] = PerClient([records.site_key(key, client) for client in clients])
        values[site.min_records] = PerClient([min_records] * len(clients))
        values[site.may_fail] = PerClient([may_fail] * len(clients))
    if site := plan.server_site:
        values[site.key] = records.site_key(key, None)
        values |= {site.min_records: min_records, site.may_fail: may_fail}
    return values


def _without_the_failed(
    invocation: Invocation, values: dict[Slot, Any], turnout: Turnout
) -> Invocation:
    """The invocation for the clients that are left. The others' parts are taken out of `values`."""
    if len(turnout.left) == len(invocation.client_ids):
        return invocation
    for slot, value in values.items():
        if isinstance(value, PerClient):
            values[slot] = _members(value, invocation.client_ids, turnout.left)
    return attrs.evolve(invocation, client_ids=turnout.left)


def _members(part: Any, holders: Sequence[str], clients: Sequence[str]) -> PerClient:
    """A part that the `holders` have, for these clients. Any other client gets None."""
    members = part.fetch() if isinstance(part, PerClient) else [part] * len(holders)
    by_id = dict(zip(holders, members, strict=True))
    return PerClient([by_id.get(client) for client in clients])
