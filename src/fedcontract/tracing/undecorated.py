"""Tracing a function that has no decorator to say which framework it is written in.

Such a function is given to an intrinsic, or is part of an optimizer or of a metric. As in TFF, it
means what it would mean in TensorFlow. But TensorFlow is imported only if neither the IR nor
another framework can stand in for it. A backend is known by the package that has its kind's name.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any

import attrs

from fedcontract.ir.leaves import KINDS, kind_named
from fedcontract.tracing import draws
from fedcontract.tracing.computation import Computation, Polymorphic
from fedcontract.tracing.federated import trace_federated
from fedcontract.tracing.signatures import Definition
from fedcontract.tracing.value import NeedsTensorsError, NoTraceError, Trace, unpacked
from fedcontract.types.algebra import StructType
from fedcontract.types.parts import tensor_types
from fedcontract.types.source import code_in

_TENSORFLOW = "tensorflow"


def trace_undecorated(definition: Definition) -> Computation:
    """A function that was given to an intrinsic, as IR or else as a function on tensors."""
    return draws.trace_checked(_trace_either_way, definition, is_local=True)


def _trace_either_way(definition: Definition) -> Computation:
    trace = Trace(definition.name)
    try:
        return _unfrozen(definition, trace_federated(definition, trace), trace)
    except NeedsTensorsError:
        with contextlib.suppress(NoTraceError):  # It uses intrinsics too, so it cannot be a leaf.
            return _trace_on_tensors(definition, definition, [definition.function])
        raise


def local_computation(function: Callable[..., Any], users: Iterable[Callable[..., Any]]) -> Any:
    """A computation from a function on containers of tensors, which calls the `users` functions."""

    @functools.wraps(function)
    def on_containers(*args: Any, **kwargs: Any) -> Any:
        return function(*unpacked(args), **unpacked(kwargs))

    def trace(definition: Definition) -> Computation:
        on_values = attrs.evolve(definition, function=on_containers)
        return _trace_on_tensors(definition, on_values, users)

    return Polymorphic(function, functools.partial(draws.trace_checked, trace, is_local=True))


def trace_leaf(
    definition: Definition, failure: BaseException | None, named: Iterable[str] = (_TENSORFLOW,)
) -> Computation:
    """A function that failed as IR or has `named` a kind, as a leaf of the first kind that fits.

    If none can, the first kind's error is raised.
    """
    loaded = [kind for kind in KINDS if sys.modules.get(kind)]
    preferred = _kinds_among(_packages_behind(failure) if failure else named)
    # No other framework can trace PyTorch's ops, so none is imported to try.
    others = [] if "torch" in preferred else [_TENSORFLOW, *loaded]
    # Frameworks differ in how they divide integers, and in what an index out of range does.
    takes_integers = any(
        tensor.dtype.kind in "iu" for tensor in tensor_types(definition.parameter or StructType([]))
    )
    if not (preferred or takes_integers or _TENSORFLOW in loaded):
        preferred = loaded
    errors = []
    for kind in dict.fromkeys([*preferred, *others]):
        try:
            return Computation(kind_named(kind).trace(definition), keyword=definition.keyword)
        except Exception as error:  # Each framework refuses another's code in its own way.
            errors.append(error)
    raise errors[0]


def _trace_on_tensors(
    definition: Definition, on_values: Definition, users: Iterable[Callable[..., Any]]
) -> Computation:
    # Outside a graph, TensorFlow's ops would run once, and their effects and draws would be lost.
    if _is_for_tensorflow(users):
        return trace_leaf(definition, None)
    trace = Trace(definition.name, acts_as_tensors=True)
    try:
        return _unfrozen(definition, trace_federated(on_values, trace), trace)
    except Exception as error:
        with contextlib.suppress(ImportError):
            return trace_leaf(definition, error)
        raise


def _unfrozen(definition: Definition, program: Computation, trace: Trace) -> Computation:
    """A tensor that became a constant may be random, and only a leaf draws it for each client."""
    if trace.frozen_kinds:
        with contextlib.suppress(TypeError):
            return trace_leaf(definition, None, trace.frozen_kinds)
    return program


def _is_for_tensorflow(functions: Iterable[Callable[..., Any]]) -> bool:
    """Whether functions name TensorFlow, or name no framework and their modules have it."""
    named, imported = set[str](), set[str]()
    for function in map(inspect.unwrap, functions):
        if hasattr(function, "__code__") and hasattr(function, "__globals__"):
            named.update(_packages_named(function.__code__, function.__globals__))
            imported.update(map(_package_of, function.__globals__.values()))
    return _TENSORFLOW in (_kinds_among(named) or imported)


def _packages_behind(error: BaseException | None) -> Iterator[str]:
    """The packages that are named by the code which was running when an error was raised."""
    while error is not None:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if not frame.f_globals.get("__name__", "").startswith("fedcontract."):
                yield from _packages_named(frame.f_code, frame.f_globals)
                yield from map(_package_of, frame.f_locals.values())
        error = error.__context__


def _packages_named(code: CodeType, scope: dict[str, Any]) -> Iterator[str]:
    for part in code_in(code):
        for name in part.co_names:  # A name that is no global may be that of an import in the code.
            yield _package_of(scope[name]) if name in scope else name.partition(".")[0]


def _package_of(value: Any) -> str:
    owner = value if inspect.isfunction(value) or inspect.isclass(value) else type(value)
    return str(value.__name__ if inspect.ismodule(value) else owner.__module__).partition(".")[0]


def _kinds_among(packages: Iterable[str]) -> list[str]:
    """The kinds of leaf that have these names, with TensorFlow first."""
    # An attribute can share its name with a kind that is no package, such as "python".
    kinds = filter(importlib.util.find_spec, KINDS.keys() & packages)
    return sorted(kinds, key=lambda kind: (kind != _TENSORFLOW, kind))
