"""The settings of TensorFlow's graph optimizer, under which every leaf and stage runs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from tensorflow.core.protobuf import config_pb2
from tensorflow.python.eager import context


def config() -> Any:
    """TensorFlow's settings as the user has made them, less the pass that gives wrong results."""
    return config_pb2.ConfigProto.FromString(options().config_proto_serialized)


def options() -> Any:
    """The same settings, as an eager call takes them."""
    return _without_arithmetic(context.context().function_call_options.config_proto_serialized)


@functools.lru_cache(maxsize=4)
def _without_arithmetic(usual: bytes) -> Any:
    """Several of that pass's rewrites mistake an op's later output for its first.

    They are those of `stack([x, x])`, `x * ones` and `max(-x)`, and none can be turned off alone.
    """
    own = config_pb2.ConfigProto.FromString(usual)
    passes = own.graph_options.rewrite_options
    passes.arithmetic_optimization = passes.OFF
    return context.FunctionCallOptions(config_proto=own)


@contextlib.contextmanager
def calling_with(chosen: Any) -> Iterator[None]:
    """Set the options of this thread's calls."""
    own = context.context().function_call_options
    context.context().function_call_options = chosen
    try:
        yield
    finally:
        context.context().function_call_options = own
