"""Ops that ordinary programs need, kept from returning memory that their kernels never wrote.

Such memory may hold data that the contract was not given. `ops.py` refuses the rarer ops.
The same checks stop the inputs on which a kernel is known to end the process, or never to return.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from fedcontract.tensorflow.specs import concrete
from fedcontract.tensorflow.stored import graphs
from fedcontract.tensorflow.stored.graphs import GraphDef, NodeDef

# The attribute without which an op allocates its later outputs, and leaves them unset.
_OPTIONAL_OUTPUTS = {"SelfAdjointEigV2": "compute_v", "Svd": "compute_uv"}


def exclude(graph: GraphDef) -> None:
    """Make each such op set all its outputs, or fail on the inputs for which it would not."""
    scopes = [(graph.node, ":0"), *((x.node_def, ":output:0") for x in graph.library.function)]
    for nodes, suffix in scopes:
        for node in list(nodes):
            if node.op == "FakeParam":
                _make_zeros(node)
            elif node.op in _OPTIONAL_OUTPUTS:
                _compute_every_output(node)
            elif (op := node.op.removeprefix("_MklNative")) in _CONDITIONS:
                node.input[0] = _checked(graph, nodes, node, op) + suffix


def _make_zeros(node: NodeDef) -> None:
    dtype, shape = tf.as_dtype(node.attr["dtype"].type), node.attr["shape"].shape
    if dtype in (tf.resource, tf.variant):  # These are made empty.
        return
    zeros = node.attr["value"].tensor  # With no values listed, all are zero.
    zeros.dtype = dtype.as_datatype_enum
    for dimension in shape.dim:
        zeros.tensor_shape.dim.add(size=max(0, dimension.size))
    node.op = "Const"
    del node.attr["shape"]


def _compute_every_output(node: NodeDef) -> None:
    key = _OPTIONAL_OUTPUTS[node.op]
    if key in node.attr and not node.attr[key].b:
        node.attr[key].b = True
        node.attr.pop("full_matrices", None)


def _checked(graph: GraphDef, nodes: Any, node: NodeDef, op: str) -> str:
    """Add a node that gives the op's first input once the check has passed, and return its name.

    If the op itself waited for the check, TensorFlow would not fuse it with the next.
    """
    kind = NodeDef(op=op, attr=node.attr).SerializeToString(deterministic=True)
    checker = _checker(kind)
    check = nodes.add(name=f"{node.name}_check", input=node.input[: len(checker.inputs)])
    graphs.make_call(graph, check, checker)
    name = f"{node.name}_checked"
    gate = nodes.add(name=name, op="Identity", input=[node.input[0], f"^{check.name}"])
    gate.attr["T"].type = checker.inputs[0].dtype.as_datatype_enum
    return name


@functools.lru_cache(1024)
def _checker(kind: bytes) -> Any:
    node = graphs.with_defaults(NodeDef.FromString(kind))
    holds, wanted = _CONDITIONS[node.op]

    def check(*inputs: tf.Tensor) -> None:
        condition = tf.reduce_all(holds(node.attr, *inputs))
        tf.raw_ops.Assert(condition=condition, data=[f"{node.op} needs {wanted}."])

    dtypes, _ = graphs.dtypes_of(node)
    return concrete(check, [tf.TensorSpec(None, dtype) for dtype in dtypes])


def _elements_fit(attrs: Any, items: tf.Tensor, *_: tf.Tensor) -> tf.Tensor:
    # A list that knows its elements' shape trusts it, and some ops that fill it do not check.
    shape = tf.raw_ops.TensorListElementShape(input_handle=items, shape_type=tf.int32)
    count = tf.where(tf.reduce_all(shape >= 0), tf.raw_ops.TensorListLength(input_handle=items), 0)
    options = {"element_shape": shape, "element_dtype": attrs["element_dtype"].type}

    def look_at(index: tf.Tensor, fits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        item = tf.raw_ops.TensorListGetItem(input_handle=items, index=index, **options)
        return index + 1, fits & _has_shape(item, shape)

    scalar = tf.TensorShape([])
    return tf.while_loop(lambda index, _: index < count, look_at, (0, True), (scalar, scalar))[1]


def _has_shape(tensor: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    same = tf.raw_ops.Equal(x=tf.shape(tensor), y=shape, incompatible_shape_error=False)
    return tf.equal(tf.rank(tensor), tf.size(shape)) & tf.reduce_all(same)


def _positions(attrs: Any, shape: tf.Tensor, window: Any) -> tf.Tensor:
    """How many places a window takes along each axis."""
    strides, pads = list(attrs["strides"].list.i), attrs["explicit_paddings"].list.i
    if attrs["padding"].s == b"EXPLICIT":
        shape += np.reshape(pads, [-1, 2]).sum(1)
    elif pads:
        raise ValueError("Only an op whose padding is EXPLICIT may have explicit_paddings.")
    if attrs["padding"].s == b"SAME":
        window = 1
    return tf.maximum((shape - window + strides) // strides, 0)


def _filter_fits(attrs: Any, images: tf.Tensor, kernel: tf.Tensor) -> list[tf.Tensor]:
    # Where the result should be empty, oneDNN gives an unset one of the images' shape.
    sizes, is_first = tf.shape(kernel)[:-2], attrs["data_format"].s.startswith(b"NC")
    window = tf.concat([[1, 1], sizes] if is_first else [[1], sizes, [1]], 0)
    window = (window - 1) * list(attrs["dilations"].list.i) + 1
    fits = tf.reduce_all(_positions(attrs, tf.shape(images), window) > 0)
    return [fits | tf.equal(tf.size(images), 0), tf.size(kernel) > 0]


def _are_pooled(attrs: Any, shape: tf.Tensor, *tensors: tf.Tensor) -> list[tf.Tensor]:
    pooled = _positions(attrs, shape, list(attrs["ksize"].list.i))
    return [_has_shape(tensor, pooled) for tensor in tensors]


def _are_max_pooled(attrs: Any, images: tf.Tensor, *tensors: tf.Tensor) -> list[tf.Tensor]:
    conditions = _are_pooled(attrs, tf.shape(images), *tensors)
    if "workspace_enabled" in attrs:  # oneDNN's kernel would abort the process on an empty batch.
        conditions.append(tf.size(tensors[-1], tf.int64) > 0)
    return conditions


def _not_empty(axes: slice) -> Callable[..., tf.Tensor]:
    return lambda _, tensor, *__: tf.shape(tensor)[axes] > 0


def _weights_fit(_: Any, __: tf.Tensor, values: tf.Tensor, *rest: tf.Tensor) -> tf.Tensor:
    return tf.equal(tf.size(rest[-1]), 0) | tf.equal(tf.size(rest[-1]), tf.size(values))


def _have_gradients(_: Any, sizes: tf.Tensor, *tensors: tf.Tensor) -> list[tf.Tensor]:
    # A depthwise kernel would leave its result unset, and one in three dimensions divides by zero.
    is_empty = tf.reduce_any(tf.equal(sizes, 0))
    return [tf.size(tensors[0], tf.int64) > 0, is_empty | (tf.size(tensors[1], tf.int64) > 0)]


def _rate_fits(attrs: Any, *inputs: tf.Tensor) -> tf.Tensor:
    # The kernel draws again until its result fits the dtype, which that of a NaN never does.
    return tf.cast(inputs[-1], tf.float64) <= float(tf.as_dtype(attrs["dtype"].type).max) / 2


_SPREAD = "a filter and a gradient that are not empty"
_POOLED = "a gradient of the pool's shape"
_TABLE: list[tuple[str, Callable[..., Any], str]] = [
    ("TensorListConcatV2 TensorListGather TensorListStack", _elements_fit, "its declared shape"),
    ("Conv2D Conv3D DepthwiseConv2dNative", _filter_fits, "a filter that fits its input"),
    ("AvgPool3DGrad AvgPoolGrad", _are_pooled, _POOLED),
    ("MaxPool3DGrad MaxPoolGrad", _are_max_pooled, _POOLED),
    ("Conv2DBackpropFilter", _not_empty(slice(1, None)), "images that are not empty"),
    ("DepthwiseConv2dNativeBackpropFilter", _not_empty(slice(None)), "at least one image"),
    ("Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput", _have_gradients, _SPREAD),
    ("StatelessRandomPoisson", _rate_fits, "a rate well within the range of its dtype"),
    ("IRFFT RFFT", _not_empty(slice(-1, None)), "a signal that is not empty"),
    ("IRFFT2D MatrixSolveLs RFFT2D", _not_empty(slice(-2, None)), "a matrix that is not empty"),
    ("RaggedBincount SparseBincount", _weights_fit, "a weight for each value, or none"),
]
_CONDITIONS = {op: (holds, wanted) for ops, holds, wanted in _TABLE for op in ops.split()}
