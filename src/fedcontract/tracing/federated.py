"""The `federated_computation` decorator."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any, overload

from fedcontract.ir import nodes
from fedcontract.tracing.computation import Computation, decorate
from fedcontract.tracing.context import use_context
from fedcontract.tracing.refusals import refusal_behind
from fedcontract.tracing.signatures import Definition
from fedcontract.tracing.value import NotATensorError, Trace, Value, is_tensor, to_value
from fedcontract.types import containers
from fedcontract.types.algebra import Type
from fedcontract.types.source import explain, function_line, type_error

_log = logging.getLogger("fedcontract")


@overload
def federated_computation(
    first: Type | type, /, *others: Any
) -> Callable[[Callable[..., Any]], Computation]: ...
@overload
def federated_computation(*args: Any) -> Any: ...
def federated_computation(*args: Any) -> Any:
    """Make a computation from a function that composes intrinsics and other computations.

    Give the types of the parameters, or none to have them inferred at each call. The function
    runs once, on `Value`s, and a type error is raised at once on the line that causes it.

    >>> @fc.federated_computation(fc.FederatedType(np.float32, fc.CLIENTS))
    ... def average(readings):
    ...     return fc.federated_mean(readings)
    >>> print(average.type_signature, average([1.0, 2.0, 6.0]))
    ({float32}@CLIENTS -> float32@SERVER) 3.0
    """
    return decorate(trace_federated, args)


def trace_federated(definition: Definition, trace: Trace | None = None) -> Computation:
    """Run a function on symbolic values, and keep what it did as a program."""
    trace = trace or Trace(definition.name)
    try:
        with use_context(trace):
            argument = None
            if definition.parameter is not None:
                argument = trace.emit(nodes.Parameter(definition.parameter))
            result = trace.index_of(_returned(definition.call(argument), definition))
    except Exception as error:
        if isinstance(error, TypeError) and "'Value' does not support ufuncs" in str(error):
            error.add_note("NumPy cannot be traced. Use fedcontract.arrays, or python_computation.")
        refusal = refusal_behind(error)
        if refusal is None:
            raise
        raise refusal from None
    finally:
        trace.is_open = False
    program = trace.builder.finish(result)
    _log.debug("parse: %s has type %s", program.name, program.type_signature)
    return Computation(program, tuple(trace.captured), definition.keyword)


def _returned(result: Any, definition: Definition) -> Value:
    for leaf in containers.flatten(result):
        if leaf is None:
            raise type_error(
                f"{definition.name} returns None.", "Return a value, or () for nothing."
            )
        if is_tensor(leaf):
            problem = f"Cannot infer the placement of the tensor that {definition.name} returns."
            way_out = (
                "Place it with federated_value(tensor, SERVER), or compute it in a tf_computation."
            )
            raise NotATensorError(
                explain(problem, way_out, function_line(definition.function, last=True))
            )
    return to_value(result)
