"""Looking at a computation after each stage of its way to an executor."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import attrs

from fedcontract.compiler.plan import Plan
from fedcontract.compiler.staging import plan_of
from fedcontract.ir import computation_pb2, files, nodes, printer
from fedcontract.tracing.computation import Computation, Polymorphic, closed_body
from fedcontract.tracing.federated import federated_computation
from fedcontract.types.algebra import FunctionType, Type, to_type


@attrs.frozen(repr=False)
class ParsingResult:
    """A computation as typed IR. It prints one node a line."""

    body: nodes.Body

    @property
    def type_signature(self) -> FunctionType:
        """The inferred type."""
        return self.body.type_signature

    def walk(self) -> Iterator[tuple[nodes.Program, nodes.Node]]:
        """Each node once, with its program. A program comes after those that it holds."""
        for body in nodes.bodies_in(self.body):
            if isinstance(body, nodes.Program):
                yield from ((body, node) for node in body.nodes)

    def compile(self) -> CompiledComputation:
        """The computation, compiled."""
        return CompiledComputation(self.body, plan_of(self.body))

    def __repr__(self) -> str:
        return printer.show(self.body)


@attrs.frozen(repr=False)
class CompiledComputation:
    """A computation with the plan that executors run. It prints as that plan, and can be called."""

    body: nodes.Body
    plan: Plan

    @property
    def type_signature(self) -> FunctionType:
        """The inferred type."""
        return self.body.type_signature

    @property
    def proto(self) -> computation_pb2.Computation:
        """The computation as `serialize_computation` gives it."""
        return files.write(self.body)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return Computation(self.body)(*args, **kwargs)

    def __repr__(self) -> str:
        return str(self.plan)


def parse(function: Any, *types: Any) -> ParsingResult:
    """The typed IR of a computation, or of a Python function with parameters of the given types."""
    if isinstance(function, Polymorphic) and types:
        parameter: Type = to_type(types[0] if len(types) == 1 else list(types))
        function = function.fn_for_argument_type(parameter)
    elif callable(function) and not isinstance(function, Computation | Polymorphic):
        function = federated_computation(function, *types)
    return ParsingResult(closed_body(function))


def compile(computation: Any, *types: Any) -> CompiledComputation:
    """Compile a `ParsingResult`, or anything that `parse` takes."""
    parsed = computation if isinstance(computation, ParsingResult) else parse(computation, *types)
    return parsed.compile()
