"""Keeping the arithmetic pass of TensorFlow's graph optimizer from giving wrong results.

Its rewrites of `stack([x, x])`, `x * ones` and `max(-x)` mistake an op's later output for its
first. So the pass is off for every leaf and stage. The functions of a dataset, and those that are
not inlined, are optimized under settings that no caller can choose, so the nodes are marked too.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.eager import context

_EXTREMES = frozenset(
    {
        *(
            f"{kind}{end}"
            for kind in ("", "Arg", "Segment", "UnsortedSegment")
            for end in ("Max", "Min")
        ),
        *("FractionalMaxPool", "MaxPool", "MaxPool3D", "MaxPoolV2", "MaxPoolWithArgmax"),
    }
)
_ONE = np.float32(1).tobytes()


def config() -> Any:
    """TensorFlow's settings as the user has made them, less the pass that gives wrong results."""
    return config_pb2.ConfigProto.FromString(options().config_proto_serialized)


def options() -> Any:
    """The same settings, as an eager call takes them."""
    return _without_arithmetic(context.context().function_call_options.config_proto_serialized)


@functools.lru_cache(maxsize=4)
def _without_arithmetic(usual: bytes) -> Any:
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


def protect(graph: Any) -> None:
    """Mark the nodes of a GraphDef at which those rewrites start."""
    for nodes in (graph.node, *(function.node_def for function in graph.library.function)):
        for node in _at_risk(nodes):
            node.attr["_grappler_do_not_remove"].b = True


def _at_risk(nodes: Sequence[Any]) -> Iterator[Any]:
    constants = {node.name for node in nodes if node.op == "Const"}
    for node in nodes:
        if node.op == "Pack":  # Most are shapes, which are safe with a constant, and may be folded.
            inputs = [name.partition(":")[0] for name in node.input]
            if len(inputs) > 1 and constants.isdisjoint(inputs):
                yield node
        elif node.op in _EXTREMES or (
            node.op == "Const" and _may_be_ones(node.attr["value"].tensor)
        ):
            yield node


def _may_be_ones(tensor: Any) -> bool:
    if not tensor.tensor_shape.dim:
        return False
    return bool(tensor.float_val[:1] == [1] or tensor.tensor_content.startswith(_ONE))
