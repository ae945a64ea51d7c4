"""A graph that was made by unrolling, as the payload of a leaf."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import tensorflow as tf

from fedcontract.tensorflow.stored import graphs


def needed(roots: Iterable[tf.Operation]) -> set[tf.Operation]:
    """These ops, and all that they read or wait for."""
    found = set(roots)
    waiting = list(found)
    while waiting:
        op = waiting.pop()
        waiting += (new := {*op.control_inputs, *(x.op for x in op.inputs)} - found)
        found |= new
    return found


def bytes_in(tensors: Iterable[tf.Tensor]) -> int:
    """The size of these tensors, as far as it is known."""
    return sum((x.shape.num_elements() or 0) * x.dtype.size for x in tensors)


def payload_of(
    arguments: Iterable[str], results: Mapping[str, tf.Tensor], checks: Sequence[tf.Operation]
) -> bytes:
    """The default graph, with results of these names. None is ready before the checks have run."""
    with tf.control_dependencies(checks):
        effects = tf.no_op(graphs.EFFECTS)
    with tf.control_dependencies([effects]):
        for name, result in results.items():
            tf.raw_ops.Identity(input=result, name=name)
    roots = {name: name for name in (*arguments, graphs.EFFECTS, *results)}
    stored, _ = graphs.canonical(effects.graph.as_graph_def(), roots)
    return bytes(stored.SerializeToString(deterministic=True))
