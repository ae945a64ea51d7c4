"""oneDNN's kernels for products of matrices, and for the backward pass of a convolutional network.

TensorFlow ships them, but uses them by itself only on some processors. Its own product first copies
both matrices, which for a small batch can take longer than multiplying them. Forward convolutions
are left to code that knows their shapes: on a batch of one, oneDNN's can be 100 times slower.
"""

from __future__ import annotations

import functools
import logging
import os
import platform
from collections.abc import Iterable, Sequence

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import attributes
from tensorflow.python.framework import kernels

from fedcontract.tensorflow.stored.graphs import GraphDef, NodeDef, all_nodes

_GRADIENTS = ("Conv2DBackpropFilter", "Conv2DBackpropInput")
_WINDOWED = (*_GRADIENTS, "Conv2D", "MaxPool", "MaxPoolGrad")
_KERNELS = {
    **{op: f"_MklNative{op}" for op in _WINDOWED},
    **{op: f"_Mkl{op}" for op in ("BatchMatMulV2", "MatMul")},
}

_log = logging.getLogger("fedcontract")


def rewrite(graph: GraphDef) -> bool:
    """Put oneDNN's kernels into a graph where they apply, and return whether any did.

    The graph must then go through `old_memory.exclude`, which checks those kernels' inputs.
    """
    plain = {node.name: node for node in graph.node if is_plain(node)}
    products = list(filter(_is_product, _outside_xla(graph)))
    emitted = [node for node in all_nodes(graph) if node.op in _KERNELS.values()]
    if not (plain or products or emitted) or not are_available():
        return False
    chosen = [*emitted, *products, *(node for node in plain.values() if node.op in _GRADIENTS)]
    for gradient in (node for node in plain.values() if node.op == "MaxPoolGrad"):
        pool = plain.get(gradient.input[1])
        if pool is not None and _is_gradient_of(gradient, pool):
            # The pool notes where each maximum was, which saves the gradient a second search.
            gradient.input.insert(3, f"{pool.name}:1")
            pool.attr["workspace_enabled"].b = gradient.attr["workspace_enabled"].b = True
            chosen += pool, gradient
    for node in chosen:
        node.op = _KERNELS.get(node.op, node.op)  # A pool with two gradients is chosen twice.
        node.attr["_kernel"].s = b"MklNameChangeOp"
    return bool(chosen)


def emit(node: NodeDef, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
    """Add oneDNN's form of a node to the default graph, which must later go through `rewrite`."""
    graph, op = tf.compat.v1.get_default_graph(), _KERNELS[node.op]
    return graph._create_op_internal(op, inputs, name=node.op, attrs=dict(node.attr)).outputs[0]


def _outside_xla(graph: GraphDef) -> Iterable[NodeDef]:
    """The nodes that XLA surely does not compile. It has none of oneDNN's kernels."""
    owners = *all_nodes(graph), *graph.library.function
    uses_xla = any(attributes.XLA_COMPILE in owner.attr for owner in owners)
    return graph.node if uses_xla else all_nodes(graph)


def is_plain(node: NodeDef) -> bool:
    """Whether a node is a convolution or a pool with only the usual options."""
    if node.op not in _WINDOWED:
        return False
    values = dict(node.attr)
    steps = [values[key].list.i for key in ("strides", "ksize") if key in values]
    return (
        ("T" not in values or values["T"].type == tf.float32.as_datatype_enum)
        and ("data_format" not in values or values["data_format"].s == b"NHWC")
        and ("dilations" not in values or set(values["dilations"].list.i) == {1})
        and values["padding"].s in (b"SAME", b"VALID")
        and all(len(sizes) == 4 and sizes[0] == sizes[3] == 1 for sizes in steps)
    )


def _is_product(node: NodeDef) -> bool:
    return bool(node.op == "MatMul" and node.attr["T"].type == tf.float32.as_datatype_enum)


def _is_gradient_of(gradient: NodeDef, pool: NodeDef) -> bool:
    is_same = all(gradient.attr[key] == pool.attr[key] for key in ("ksize", "strides", "padding"))
    return pool.op == "MaxPool" and pool.input[0] == gradient.input[0] and is_same


@functools.cache
def are_available() -> bool:
    """Whether oneDNN's kernels can be used here. `TF_ENABLE_ONEDNN_OPTS=0` turns them off."""
    return (
        platform.machine().lower() in ("x86_64", "amd64")
        and os.environ.get("TF_ENABLE_ONEDNN_OPTS", "").lower() not in ("0", "false")
        and not tf.config.get_visible_devices("GPU")
        and _are_registered()
    )


def _are_registered() -> bool:
    """Whether this build has the kernels. If only some are missing, a name has changed."""
    missing = [x for x in _KERNELS.values() if not kernels.get_registered_kernels_for_op(x).kernel]
    if 0 < len(missing) < len(_KERNELS):
        problem = "TensorFlow %s has no kernel %s, so oneDNN is not used. Upgrade fedcontract."
        _log.warning(problem, tf.__version__, missing[0])
    return not missing
