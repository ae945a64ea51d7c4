"""Faster ways to run a convolution or its gradients, where the shapes call for one."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import tensorflow as tf

from fedcontract.tensorflow.specialized.values import Known, shape_of, tensor_of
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
                return _kernel_gradient(tiling, node, *map(tensor_of, inputs))
        # With no convolution before it, this op is the forward pass of a transposed one.
        case "Conv2DBackpropInput", [Known(sizes), kernel, outputs] if _has_been_used(kernel):
            if tiling := _tiling(node, sizes.tolist(), shape_of(kernel), shape_of(outputs)):
                fast, is_sure = tiling.image_gradient(kernel, tensor_of(outputs))
                direct = functools.partial(onednn.emit, node, list(map(tensor_of, inputs)))
                return tf.ensure_shape(tf.cond(is_sure, lambda: fast, direct), fast.shape)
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


def _kernel_gradient(
    tiling: Tiling, node: NodeDef, images: tf.Tensor, sizes: tf.Tensor, outputs: tf.Tensor
) -> tf.Tensor:
    """Winograd's gradient, with direct sums for the pairs of channel and filter in doubt."""
    fast, is_sure = tiling.kernel_gradient(images, outputs)
    pairs = tf.where(~is_sure)
    count = tf.shape(pairs)[0]

    def picked(batch: tf.Tensor, channels: tf.Tensor) -> tf.Tensor:
        """One image with these channels of all, since the kernel is slow on few channels."""
        chosen = tf.transpose(tf.gather(batch, channels, axis=3), [1, 2, 0, 3])
        return tf.reshape(chosen, [1, *batch.shape[1:3], -1])

    def mended() -> tf.Tensor:
        each = tf.raw_ops.DepthwiseConv2dNativeBackpropFilter(
            input=picked(images, pairs[:, 0]),
            filter_sizes=[*fast.shape[:2], tiling.batch * count, 1],
            out_backprop=picked(outputs, pairs[:, 1]),
            strides=[1, 1, 1, 1],
            padding=node.attr["padding"].s,
        )
        sums = tf.reduce_sum(tf.reshape(each, [*fast.shape[:2], tiling.batch, count]), 2)
        ours, theirs = tf.transpose(fast, [2, 3, 0, 1]), tf.transpose(sums, [2, 0, 1])
        return tf.transpose(tf.tensor_scatter_nd_update(ours, pairs, theirs), [2, 3, 0, 1])

    output = tf.cond(
        count <= min(tiling.channels, tiling.filters),
        lambda: tf.cond(count > 0, mended, lambda: fast),
        lambda: onednn.emit(node, [images, sizes, outputs]),
    )
    return tf.ensure_shape(output, fast.shape)
