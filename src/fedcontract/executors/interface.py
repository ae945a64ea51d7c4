"""What every executor offers."""

from __future__ import annotations

import abc
from collections.abc import Collection, Sequence
from typing import Any

import attrs

from fedcontract.compiler.plan import Plan
from fedcontract.ir import nodes
from fedcontract.types.algebra import StructType, Type
from fedcontract.types.parts import Array


class UnsupportedError(NotImplementedError):
    """An executor cannot run a computation. The message names what it lacks."""


@attrs.frozen(eq=False)
class Invocation:
    """A computation as an executor is given it: with the clients and the seed of one call.

    `noise_key` is the call's secret. It must stay at the server, and be neither logged nor stored.
    `min_records` is the rule for small cells that simulated clients apply to their record sums.
    """

    body: nodes.Body
    client_ids: Sequence[str]
    seed: Array
    noise_key: bytes = attrs.field(repr=False)
    min_records: int = attrs.field(default=1, kw_only=True)


@attrs.frozen(eq=False)
class ExecutorValue:
    """A value that an executor holds. A subclass may keep it elsewhere until it is computed."""

    value: Any
    type_signature: Type

    def compute(self) -> Any:
        """The value, as nested tuples of parts."""
        return self.value


class Executor(abc.ABC):
    """Runs computations. All methods are synchronous, and may be called from several threads."""

    unsupported: Collection[str] = ()
    """The `Plan.features` that this executor cannot run."""

    def check(self, plan: Plan) -> None:
        """Raise `UnsupportedError` if the plan needs something that this executor cannot do."""
        if lacking := sorted(plan.features.intersection(self.unsupported)):
            raise UnsupportedError(
                f"{plan.name} needs {' and '.join(lacking)}, which {type(self).__name__} "
                "cannot run. Nothing was run."
            )

    @abc.abstractmethod
    def create_value(self, value: Any, type_spec: Type) -> ExecutorValue:
        """Take in an `Invocation`, or a value as nested tuples of parts."""

    @abc.abstractmethod
    def create_call(self, comp: ExecutorValue, arg: ExecutorValue | None = None) -> ExecutorValue:
        """Apply a computation to its argument."""

    @abc.abstractmethod
    def create_struct(self, elements: Sequence[ExecutorValue]) -> ExecutorValue:
        """Group values into a struct."""

    @abc.abstractmethod
    def create_selection(self, source: ExecutorValue, index: int) -> ExecutorValue:
        """Take one field of a struct."""

    def close(self) -> None:  # noqa: B027
        """Release the executor's threads, processes and connections."""


class InProcessExecutor(Executor):
    """An executor whose values are Python objects. It leaves only `evaluate`."""

    @abc.abstractmethod
    def evaluate(self, invocation: Invocation, argument: Any) -> Any:
        """The result of a call. The argument is `()` if the computation takes none."""

    def create_value(self, value: Any, type_spec: Type) -> ExecutorValue:
        return ExecutorValue(value, type_spec)

    def create_call(self, comp: ExecutorValue, arg: ExecutorValue | None = None) -> ExecutorValue:
        arguments = [] if arg is None else [arg.type_signature]
        result = nodes.Call().infer(comp.type_signature, *arguments)
        return ExecutorValue(
            self.evaluate(comp.compute(), () if arg is None else arg.compute()), result
        )

    def create_struct(self, elements: Sequence[ExecutorValue]) -> ExecutorValue:
        members = StructType([element.type_signature for element in elements])
        return ExecutorValue(tuple(element.compute() for element in elements), members)

    def create_selection(self, source: ExecutorValue, index: int) -> ExecutorValue:
        member = nodes.Select(index).infer(source.type_signature)
        return ExecutorValue(source.compute()[index], member)
