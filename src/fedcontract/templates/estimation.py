"""A process that keeps an estimate, such as a bound that follows the clients' norms."""

from __future__ import annotations

from typing import Any

from fedcontract.templates.processes import IterativeProcess
from fedcontract.tracing.computation import Computation, closed_body
from fedcontract.tracing.federated import federated_computation
from fedcontract.types.mismatch import expect, mismatch


class EstimationProcess(IterativeProcess):
    """A process whose `next` returns only the state, from which `report` reads an estimate."""

    def __init__(
        self,
        initialize_fn: Computation,
        next_fn: Computation,
        report_fn: Computation,
        next_is_multi_arg: bool | None = None,
    ) -> None:
        super().__init__(initialize_fn, next_fn, next_is_multi_arg)
        expect(self.state_type, next_fn.type_signature.result, "from next, as the new state")
        report = closed_body(report_fn).type_signature
        if report.parameter is None or not report.parameter.is_assignable_from(self.state_type):
            raise mismatch(f"({self.state_type} -> ...)", report, "for report")
        self._report, self._next_is_multi_arg = report_fn, next_is_multi_arg

    @property
    def report(self) -> Computation:
        """The computation that reads the estimate from the state."""
        return self._report

    def map(self, map_fn: Computation) -> EstimationProcess:
        """The same process, but reporting `map_fn(estimate)`. `map_fn` gets the placed estimate."""

        def report(state: Any) -> Any:
            return map_fn(self.report(state))

        mapped = federated_computation(report, self.state_type)
        return EstimationProcess(self.initialize, self.next, mapped, self._next_is_multi_arg)
