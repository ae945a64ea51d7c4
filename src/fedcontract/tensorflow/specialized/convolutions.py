"""Faster ways to run a convolution or its gradients, where the shapes call for one."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import tensorflow as tf

from fedcontract.tensorflow.specialized.values import Known, emit, shape_of, tensor_of
from fedcontract.tensorflow.specialized.winograd import Axis, Tiling
from fedcontract.tensorflow.stored import onednn
from fedcontract.tensorflow.stored.graphs import NodeDef

# With so few channels, as in a first layer, TensorFlow spends most of its time in copying patches.
# With more, or on a batch of one, oneDNN's forward kernel is slower for some shapes.
_FEW_CHANNELS = 3
# It also takes longer to start, which the patches of a batch must have so many pixels to make up.
_ENOUGH_PIXELS = 2**15


def faster(node: NodeDef, inputs: list[Any]) -> tf.Tensor | None:
    """The output of a node from faster ops, if it is a convolution that has any."""
    if not (onednn.is_plain(node) and onednn.are_available()):
        return None
    match node.op, inputs:
        case "Conv2D", [images, kernel] if _is_shallow(node, shape_of(images), shape_of(kernel)):
            return onednn.emit(node, list(map(tensor_of, inputs)))
        case "Conv2DBackpropFilter", [images, Known(sizes), outputs]:
            if tiling := _tiling(node, shape_of(images), sizes.tolist(), shape_of(outputs)):
                fast = tiling.kernel_gradient(tensor_of(images), tensor_of(outputs))
                return _if_finite(fast, node, inputs)
        # With no convolution before it, this op is the forward pass of a transposed one.
        case "Conv2DBackpropInput", [Known(sizes), kernel, outputs] if _has_been_used(kernel):
            if tiling := _tiling(node, sizes.tolist(), shape_of(kernel), shape_of(outputs)):
                return _if_finite(tiling.image_gradient(kernel, tensor_of(outputs)), node, inputs)
    return None


def _is_shallow(node: NodeDef, images: list[int], kernel: list[int]) -> bool:
    if not _fit(images, kernel) or images[1] < kernel[0] or images[2] < kernel[1]:
        return False
    pixels = math.prod([*images[:3], *kernel[:2]]) // math.prod(node.attr["strides"].list.i)
    return images[0] > 1 and images[3] <= _FEW_CHANNELS and pixels >= _ENOUGH_PIXELS


def _fit(images: Any, kernel: Any) -> bool:
    """Whether these are the shapes of a convolution that has one group, and is not empty."""
    are_whole = np.shape(images) == np.shape(kernel) == (4,)
    return bool(are_whole and images[3] == kernel[2] and min(*images, *kernel) > 0)


def _has_been_used(kernel: Any) -> bool:
    return tf.is_tensor(kernel) and any(op.type == "Conv2D" for op in kernel.consumers())


def _tiling(node: NodeDef, images: Any, kernel: Any, outputs: list[int]) -> Tiling | None:
    """A gradient's tiles, if they pay. Shapes that do not fit are left to the op's own checks."""
    if set(node.attr["strides"].list.i) != {1} or not _fit(images, kernel):
        return None
    is_padded = node.attr["padding"].s == b"SAME"
    rows, columns = (Axis(images[1 + at], kernel[at], is_padded) for at in range(2))
    tiling = Tiling(images[0], rows, columns, *kernel[2:])
    fits = outputs == [images[0], rows.outputs, columns.outputs, kernel[3]] and 0 not in outputs
    return tiling if fits and tiling.pays else None


def _if_finite(fast: tf.Tensor, node: NodeDef, inputs: list[Any]) -> tf.Tensor:
    """An infinity or a NaN spreads over its tile, and then the op itself has to run."""
    tensors, is_finite = list(map(tensor_of, inputs)), tf.math.is_finite(tf.reduce_sum(fast))
    output = tf.cond(is_finite, lambda: fast, lambda: emit(node, tensors).outputs[0])
    return tf.ensure_shape(output, fast.shape)
