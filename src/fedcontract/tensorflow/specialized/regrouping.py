"""Sums and products regrouped so that their kernels work on long rows. Only rounding changes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import tensorflow as tf

from fedcontract.tensorflow.specialized.values import Known, emit, is_broadcast, shape_of, tensor_of
from fedcontract.tensorflow.stored.graphs import NodeDef, with_defaults

_ELEMENTWISE = ("AddV2", "Mul", "Neg", "RealDiv", "Sub")


def regrouped(node: NodeDef, inputs: list[Any]) -> tf.Tensor | None:
    """The output of a node from faster ops, if there are any."""
    if "T" not in node.attr or node.attr["T"].type not in (tf.float32, tf.float64):
        return None
    match node.op, inputs:
        case "BatchMatMulV2", [rows, matrix] if len(shape_of(matrix)) == 2:
            return _by_one_matrix(with_defaults(node).attr, tensor_of(rows), tensor_of(matrix))
        case op, _ if op in _ELEMENTWISE and any(map(is_broadcast, inputs)):
            return _before_broadcasting(node, list(map(tensor_of, inputs)))
        case "Sum", [tf.Tensor() as value, axes] if value.op.type == "Neg":
            operands = [value.op.inputs[0], axes]
            if (total := regrouped(node, operands)) is None:
                total = emit(node, list(map(tensor_of, operands))).outputs[0]
            return -total
        case "Sum" | "Mean", [value, Known(listed)] if 0 not in (shape := shape_of(value)):
            axes = sorted(x + len(shape) * (x < 0) for x in listed.reshape(-1).tolist())
            if not set(axes) <= set(range(len(shape))) or len(set(axes)) < len(axes):
                return None
            reduced = _over_products(tensor_of(value), axes) if node.op == "Sum" else None
            if reduced is None:
                reduced = _outer_axes_first(node.op, tensor_of(value), axes)
            keeps = with_defaults(node).attr["keep_dims"].b
            sizes = [
                1 if at in axes else x for at, x in enumerate(shape) if keeps or at not in axes
            ]
            return None if reduced is None else tf.reshape(reduced, sizes)
    return None


def _before_broadcasting(node: NodeDef, operands: list[tf.Tensor]) -> tf.Tensor:
    """Arithmetic on a tensor that repeats a smaller one, as the gradient of a mean does."""
    shape = np.broadcast_shapes(*map(shape_of, operands))
    result = emit(node, [x.op.inputs[0] if is_broadcast(x) else x for x in operands]).outputs[0]
    return result if result.shape == shape else tf.broadcast_to(result, shape)


def _by_one_matrix(options: Any, rows: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor | None:
    """A stack of matrices times one matrix, as in a dense layer over a sequence."""
    if options["adj_x"].b or len(shape := shape_of(rows)) < 3:
        return None
    product = tf.matmul(_flat(rows), matrix, transpose_b=options["adj_y"].b)
    return tf.reshape(product, [*shape[:-1], product.shape[1]])


def _over_products(stack: tf.Tensor, axes: list[int]) -> tf.Tensor | None:
    """The sum of a stack of products, as in that layer's gradient."""
    op = stack.op
    if op.type != "BatchMatMulV2" or not op.get_attr("adj_x") or op.get_attr("adj_y"):
        return None
    left, right = op.inputs
    if axes != list(range(stack.shape.rank - 2)) or shape_of(left)[:-1] != shape_of(right)[:-1]:
        return None
    return tf.matmul(_flat(left), _flat(right), transpose_a=True)


def _outer_axes_first(kind: str, tensor: tf.Tensor, axes: list[int]) -> tf.Tensor | None:
    """A reduction over the last axis and over others that are apart from it, as in a GroupNorm."""
    *outer, last = axes or [0]
    if not outer or last != tensor.shape.rank - 1 or outer[-1] == last - 1:
        return None
    reduce = tf.reduce_sum if kind == "Sum" else tf.reduce_mean
    return reduce(reduce(tensor, outer), -1)


def _flat(tensor: tf.Tensor) -> tf.Tensor:
    *rows, width = shape_of(tensor)
    return tf.reshape(tensor, [math.prod(rows), width])
