"""The general kinds of process."""

from __future__ import annotations

from typing import Any, NamedTuple

from fedcontract.ir.intrinsics import member_at
from fedcontract.tracing.computation import Computation, closed_body
from fedcontract.types.algebra import CLIENTS, SERVER, FederatedType, Placement, StructType, Type
from fedcontract.types.mismatch import expect, fields_by_path, mismatch
from fedcontract.types.source import type_error


class MeasuredProcessOutput(NamedTuple):
    """What a `MeasuredProcess` returns from `next`."""

    state: Any
    result: Any
    measurements: Any


class IterativeProcess:
    """A pair of computations: `initialize()` makes a state, and `next(state, ...)` updates it.

    `next` returns the state, or a struct that starts with it. If the state's type also fits all the
    parameters of `next` together, set `next_is_multi_arg` to say that it is only the first.
    """

    def __init__(
        self,
        initialize_fn: Computation,
        next_fn: Computation,
        next_is_multi_arg: bool | None = None,
    ) -> None:
        initial = closed_body(initialize_fn).type_signature
        step = closed_body(next_fn).type_signature
        if initial.parameter is not None:
            raise mismatch(
                f"( -> {initial.result})", initial, "for initialize", "It takes no argument."
            )
        if step.parameter is None:
            raise mismatch(
                f"({initial.result} -> ...)", step, "for next", "It takes the state first."
            )
        if next_is_multi_arg is None:
            next_is_multi_arg = not step.parameter.is_assignable_from(initial.result)
        state = _first_field(step.parameter) if next_is_multi_arg else step.parameter
        expect(state, initial.result, "from initialize, as the state that next takes")
        is_state = state.is_assignable_from(step.result)
        returned = step.result if is_state else _first_field(step.result)
        expect(state, returned, "from next, as the state that it takes")
        self._initialize, self._next, self._state_type = initialize_fn, next_fn, state

    @property
    def initialize(self) -> Computation:
        """The computation that makes the first state."""
        return self._initialize

    @property
    def next(self) -> Computation:
        """The computation of one round."""
        return self._next

    @property
    def state_type(self) -> Type:
        """The type of the first parameter of `next`."""
        return self._state_type

    def __repr__(self) -> str:
        return f"<{type(self).__name__} with next: {self.next.type_signature}>"


class MeasuredProcess(IterativeProcess):
    """A process whose `next` returns a `MeasuredProcessOutput`."""

    def __init__(
        self,
        initialize_fn: Computation,
        next_fn: Computation,
        next_is_multi_arg: bool | None = None,
    ) -> None:
        super().__init__(initialize_fn, next_fn, next_is_multi_arg)
        output_of(self, MeasuredProcessOutput)


class AggregationProcess(MeasuredProcess):
    """A process whose `next(state, value, weight?)` brings the clients' values to the server.

    `factory` is the factory whose `create` returned it, if one did.
    """

    factory: Any = None

    def __init__(self, initialize_fn: Computation, next_fn: Computation) -> None:
        super().__init__(initialize_fn, next_fn, next_is_multi_arg=True)
        parameters, output = parameters_of(self), output_of(self, MeasuredProcessOutput)
        if len(parameters) < 2:
            raise mismatch("<state@SERVER,{value}@CLIENTS,...>", parameters, "as next's parameters")
        member_at(SERVER, self.state_type, "the state of an AggregationProcess")
        value = member_at(CLIENTS, parameters[1], "the value of an AggregationProcess")
        for name in ("result", "measurements"):
            check_placed(SERVER, output[name], f"the {name} of an AggregationProcess")
        result = member_at(SERVER, output["result"], "the result of an AggregationProcess")
        if not (result.is_assignable_from(value) or value.is_assignable_from(result)):
            way_out = "An aggregate has the type of the values that it is made of."
            raise mismatch(FederatedType(value, SERVER), output["result"], "as the result", way_out)

    @property
    def is_weighted(self) -> bool:
        """Whether `next` takes the clients' weights after their values."""
        return len(parameters_of(self)) == 3


def parameters_of(process: IterativeProcess) -> StructType:
    """The types of the parameters of a process's `next`, starting with the state."""
    parameter = process.next.type_signature.parameter
    if isinstance(parameter, StructType) and parameter is not process.state_type:
        return parameter
    return StructType([parameter])


def output_of(process: IterativeProcess, *containers: type[NamedTuple]) -> StructType:
    """The result type of a process's `next`, which must return one of the given named tuples.

    A computation that was loaded from a file has the fields, but not the class.
    """
    result = process.next.type_signature.result
    for container in containers:
        if isinstance(result, StructType) and result.field_names == container._fields:
            if result.python_container in (container, None):
                expect(process.state_type, result["state"], "from next, as the state that it takes")
                return result
    name, fields = containers[0].__name__, ", ".join(containers[0]._fields)
    raise type_error(
        f"Expected type {name} but got {result} from the next of a {type(process).__name__}.",
        f"Return {name}({fields}).",
    )


def check_placed(placement: Placement, checked: Type, name: str) -> None:
    """Refuse a type unless it is at the placement, or is a struct of such types."""
    for _, member in fields_by_path(checked, ""):
        member_at(placement, member, name)


def _first_field(whole: Type) -> Type:
    return whole[0] if isinstance(whole, StructType) and len(whole) else whole
