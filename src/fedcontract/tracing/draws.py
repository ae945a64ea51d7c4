"""Refusing numbers from a global generator that a trace would turn into constants."""

from __future__ import annotations

import contextvars
import random
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from fedcontract.ir import files
from fedcontract.ir.leaves import Leaf
from fedcontract.tracing.signatures import Definition
from fedcontract.types import containers
from fedcontract.types.source import explain, function_line

if TYPE_CHECKING:
    from fedcontract.tracing.computation import Computation

_settled = contextvars.ContextVar[Any]("fedcontract_generators_state")


def watch() -> None:
    """Say during a trace that the model is built, so that any later draw is refused."""
    _settled.set(_state())


def excuse() -> None:
    """Say during a trace that a model is being built, whose first weights may be drawn."""
    _settled.set(None)


def trace_checked(
    trace: Callable[[Definition], Computation], definition: Definition, *, is_local: bool = False
) -> Computation:
    """Trace a function, and refuse it if it draws numbers and is a leaf or `is_local`.

    A function with no parameter may draw, since that is how a state begins.
    """
    outer = _settled.set(_state())
    try:
        computation, settled = trace(definition), _settled.get()
    finally:
        _settled.reset(outer)
    if definition.parameter is None or not (is_local or isinstance(computation.body, Leaf)):
        return computation
    if settled in (None, after := _state()):
        return computation
    # The function may have set a seed of its own, or another thread may have drawn.
    again = contextvars.copy_context().run(trace, definition).body
    if files.write(again) == files.write(computation.body):
        return computation
    source = next(name for name in after if after[name] != settled.get(name))
    problem = (
        f"{definition.name} draws from {source}, but is traced once, "
        "so every client and call would get the same numbers."
    )
    way_out = (
        "Use the random ops of TensorFlow, Keras, JAX or PyTorch, and keep the result a tensor. "
        "Draw a constant outside the function."
    )
    raise TypeError(explain(problem, way_out, function_line(definition.function)))


def _state() -> dict[str, Any]:
    leaves = containers.flatten(np.random.get_state(legacy=False))
    states = {
        "np.random": [x.tobytes() if isinstance(x, np.ndarray) else x for x in leaves],
        "Python's random (as an unseeded Keras initializer does)": random.getstate(),
    }
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        states["PyTorch's global generator"] = generator.get_state().numpy().tobytes()
    return states
