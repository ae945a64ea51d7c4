"""The base of executors that run plans. They differ only in where a client stage runs."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import Any

from fedcontract.compiler.machine import ServerMachine
from fedcontract.compiler.plan import Block, Slot
from fedcontract.compiler.profiling import section
from fedcontract.compiler.staging import plan_of
from fedcontract.executors.interface import InProcessExecutor, Invocation
from fedcontract.executors.stages import StageResult, StageWork
from fedcontract.ir import seeds
from fedcontract.ir.failures import ClientError
from fedcontract.types.parts import PerClient, assemble, parts_of


class CompilingExecutor(InProcessExecutor):
    """Compiles a computation and runs the server's steps. A subclass supplies `run_stage`."""

    @abc.abstractmethod
    def run_stage(self, work: StageWork) -> StageResult:
        """Run a client stage. The simplest way is `work.merge(c.run() for c in work.chunks())`."""

    def run_server(
        self, block: Block, values: Mapping[Slot, Any], invocation: Invocation
    ) -> Sequence[Any]:
        """The results of a block of the server's steps, which reads `block.free` in `values`."""
        return ServerMachine(invocation.client_ids, invocation.noise_key).run(block, (), values)

    def evaluate(self, invocation: Invocation, argument: Any) -> Any:
        plan, clients = plan_of(invocation.body), invocation.client_ids
        self.check(plan)
        values: dict[Slot, Any] = {plan.seed: invocation.seed}
        values.update(zip(plan.parameters, parts_of(argument), strict=True))
        if plan.client_seeds is not None:
            values[plan.client_seeds] = PerClient([seeds.from_text(client) for client in clients])
        for phase in plan.phases:
            if isinstance(phase, Block):
                with section("server"):
                    results = self.run_server(phase, values, invocation)
                values.update(zip(phase.results, results, strict=True))
                continue
            broadcasts = [values[slot] for slot in phase.broadcasts]
            inputs = [values[slot] for slot in phase.inputs]
            with section(f"client stage {plan.stages.index(phase) + 1}"):
                result = self.run_stage(StageWork(phase, clients, broadcasts, inputs))
            if not isinstance(result, StageResult):
                raise TypeError(
                    f"Expected a StageResult from {type(self).__name__}.run_stage but got "
                    f"{type(result).__name__}. Return work.merge(...) of the chunks' results."
                )
            if result.failures:
                error = ClientError(result.failures)
                error.follows_an_aggregate = phase is not plan.stages[0]
                raise error
            values.update(zip(phase.totals, result.totals, strict=True))
            values.update(zip(phase.outputs, result.outputs, strict=True))
        return assemble(
            invocation.body.type_signature.result, (values[slot] for slot in plan.results)
        )
