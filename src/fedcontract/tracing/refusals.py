"""Recognising the errors that numerical libraries raise when they are given a `Value`."""

from __future__ import annotations

import re
import traceback
from types import FrameType

from fedcontract.tracing.value import NotATensorError, Value, not_a_tensor
from fedcontract.types.source import Source, explain, is_library

_NUMERICAL = frozenset({"tensorflow", "keras", "numpy"})
_JAX_WORDS = re.compile("JAX|abstract array|requires ndarray")


def refusal_behind(error: Exception) -> NotATensorError | None:
    """A clearer error to raise in place of this one, if the user gave a `Value` to an op.

    Each op fails in its own way, and many catch and reword what a `Value` raises. So the message
    is ignored, and the arguments of the user's last call into such a library are searched. JAX
    hides its frames, but names the class in its message.
    """
    source, calls = None, list[FrameType]()
    for frame, line in traceback.walk_tb(error.__traceback__):
        module = frame.f_globals.get("__name__", "")
        if not is_library(module):
            source, calls = Source(frame.f_code.co_filename, line), []
        elif module.partition(".")[0] in _NUMERICAL:
            calls.append(frame)
    if isinstance(error, TypeError) and f"{Value}" in str(error) and _JAX_WORDS.search(str(error)):
        way_out = "Wrap the op in jax.computation, and pass the value as an argument."
        return NotATensorError(explain("JAX cannot take a traced value.", way_out, source))
    value = _first_value(dict(calls[0].f_locals)) if calls else None
    return None if value is None else not_a_tensor(value, source)


def _first_value(arguments: object, depth: int = 4) -> Value | None:
    if isinstance(arguments, Value):
        return arguments
    if depth and isinstance(arguments, dict | list | tuple):
        for member in arguments.values() if isinstance(arguments, dict) else arguments:
            if (found := _first_value(member, depth - 1)) is not None:
                return found
    return None
