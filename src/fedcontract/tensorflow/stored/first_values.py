"""A stored graph without what differs when the same script builds it again."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from fedcontract.tensorflow.stored import graphs

_INTEGERS = {x.as_datatype_enum for x in (tf.int32, tf.int64, tf.uint32, tf.uint64)}
# The inputs that hold a seed, for an op that draws no numbers of a given shape.
_SEED_INPUTS = {
    "StatelessRandomGetKeyCounter": slice(0, 1),
    "StatelessRandomGetKeyCounterAlg": slice(0, 1),
    "StatelessMultinomial": slice(2, 3),
    "StatelessSampleDistortedBoundingBox": slice(3, 4),
    "ShuffleDatasetV3": slice(2, 4),
}


def without_first_values(graph: graphs.GraphDef) -> bytes:
    """Clear a graph's first values of variables, its seeds and its messages, and return its bytes.

    A model that is built inside a graph leaves its random first weights there, and the names that
    Keras numbered its layers with. A float that a variable keeps, such as a learning rate, stays.
    """
    for scope in (graph.node, *(function.node_def for function in graph.library.function)):
        nodes = {node.name: node for node in scope}
        for constant in list(_accidental(nodes)):
            constant.attr["value"].Clear()
    stored: bytes = graph.SerializeToString(deterministic=True)
    return stored


def _accidental(nodes: Mapping[str, Any]) -> Iterator[Any]:
    assigned, seeds, messages = collections.defaultdict(list), [], []
    uses = collections.Counter(name for node in nodes.values() for name in node.input)
    for node in nodes.values():
        if node.op == "AssignVariableOp":
            assigned[node.input[0]].append(node.input[1])
        elif node.op in _SEED_INPUTS or node.op.startswith(("StatelessRandom", "StatelessTrunc")):
            seeds += node.input[_SEED_INPUTS.get(node.op, slice(1, 2))]
        elif node.op in ("Assert", "PrintV2"):
            messages += node.input[node.op == "Assert" :]
    made = {x: values for x, values in assigned.items() if _op(nodes, x) == "VarHandleOp"}
    # A first value counts for nothing if it is overwritten, or if nothing reads the variable.
    yield from _constants(nodes, (x[0] for name, x in made.items() if x[1:] or uses[name] == 1))
    for constant in _constants(nodes, (values[0] for values in made.values())):
        if not _is_scalar(constant) or constant.attr["dtype"].type in _INTEGERS:
            yield constant
    yield from (x for x in _constants(nodes, seeds) if x.attr["dtype"].type in _INTEGERS)
    yield from (x for x in _constants(nodes, messages) if x.attr["value"].tensor.string_val)


def _constants(nodes: Mapping[str, Any], references: Iterable[str]) -> Iterator[Any]:
    """The constants from which these tensors are computed."""
    found = graphs.ancestors(nodes, references, controls=False)
    return (node for node in found.values() if node.op == "Const")


def _op(nodes: Mapping[str, Any], reference: str) -> str | None:
    return getattr(nodes.get(reference.partition(":")[0]), "op", None)


def _is_scalar(constant: Any) -> bool:
    return not constant.attr["value"].tensor.tensor_shape.dim
