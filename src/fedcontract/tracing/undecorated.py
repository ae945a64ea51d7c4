"""Tracing a function that has no decorator to say which framework it is written in.

Such a function is given to an intrinsic, or is part of an optimizer or of a metric. TensorFlow is
imported for it only if nothing else can trace it.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from types import CodeType
from typing import Any

from fedcontract.ir.leaves import kind_named
from fedcontract.tracing import draws
from fedcontract.tracing.computation import Computation, Polymorphic
from fedcontract.tracing.federated import trace_federated
from fedcontract.tracing.signatures import Definition
from fedcontract.tracing.value import NeedsTensorsError, NoTraceError, Trace, unpacked

# The packages by which code is known to be written for a kind of leaf.
_PACKAGES = {"tensorflow": {"tensorflow", "keras"}, "jax": {"jax", "flax", "optax"}}


def kinds_used_by(*functions: Callable[..., Any]) -> list[str]:
    """The kinds of leaf whose packages the functions name, or else their modules have imported."""
    named: list[Any] = []
    imported: list[Any] = []
    for function in map(inspect.unwrap, functions):
        if hasattr(function, "__code__") and hasattr(function, "__globals__"):
            named += map(function.__globals__.get, _names_in(function.__code__))
            imported += function.__globals__.values()
    return _kinds_of(named) or _kinds_of(imported)


def trace_undecorated(definition: Definition, kinds: Sequence[str] | None = None) -> Computation:
    """A function as IR, or as a leaf if it works on real tensors.

    If it is known to be written for some `kinds`, any failure as IR leads to a leaf.
    """
    trace = Trace(definition.name)
    try:
        program = trace_federated(definition, trace)
    except Exception as error:
        if not (kinds or isinstance(error, NeedsTensorsError)):
            raise
        if not (kinds or kinds_used_by(definition.function)):
            # Indexing alone is no reason to import a framework.
            trace = Trace(definition.name, takes_rows=True)
            with contextlib.suppress(Exception):
                program = trace_federated(definition, trace)
                if not trace.froze_a_tensor:
                    return program
        with contextlib.suppress(NoTraceError):  # It uses intrinsics too, so it cannot be a leaf.
            return trace_leaf(definition, kinds)
        raise
    if trace.froze_a_tensor:
        # The tensor may be random, and only a leaf would draw it again for each client.
        with contextlib.suppress(TypeError):
            return trace_leaf(definition, ["tensorflow"])
    return program


def trace_leaf(definition: Definition, kinds: Sequence[str] | None = None) -> Computation:
    """A function as a leaf of the first kind that can trace it, or the first kind's error."""
    own = kinds_used_by(definition.function) if kinds is None else kinds
    loaded = [kind for kind in _PACKAGES if sys.modules.get(kind)]
    errors = []
    for kind in dict.fromkeys([*own, *loaded[:1], "tensorflow"]):
        try:
            return Computation(kind_named(kind).trace(definition), keyword=definition.keyword)
        except Exception as error:  # Each framework refuses another's code in its own way.
            errors.append(error)
    raise errors[0]


def local_computation(function: Callable[..., Any], kinds: Sequence[str]) -> Any:
    """A computation from a user's function on containers of tensors, written for `kinds`.

    Code for TensorFlow is always a leaf, even where it has only operators, because those differ
    from the IR's: in TensorFlow, one int32 over another is a float64.
    """

    @functools.wraps(function)
    def on_containers(*args: Any, **kwargs: Any) -> Any:
        return function(*unpacked(args), **unpacked(kwargs))

    is_leaf = "tensorflow" in kinds
    trace = functools.partial(trace_leaf if is_leaf else trace_undecorated, kinds=kinds)
    checked = functools.partial(draws.trace_checked, trace, is_local=True)
    return Polymorphic(function if is_leaf else on_containers, checked)


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(x) for x in code.co_consts if isinstance(x, CodeType))
    return set(code.co_names).union(*inner)


def _kinds_of(values: Iterable[Any]) -> list[str]:
    modules = [
        x.__name__ if inspect.ismodule(x) else x.__module__
        for x in values
        if inspect.ismodule(x) or inspect.isfunction(x) or inspect.isclass(x)
    ]
    packages = {str(module).partition(".")[0] for module in modules}
    return [kind for kind, own in _PACKAGES.items() if own & packages]
