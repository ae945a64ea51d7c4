"""A convolution's gradients with as few as a quarter of the products, by Winograd's method.

See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks". With the images cut into
overlapping tiles, a convolution is `A'[(G kernel G') * (B' tile B)]A`, where `*` multiplies over
the channels. Its gradients are that formula's.

A number's rounding then depends on its whole tile. An exact zero would become a tiny number, which
Adam or a sign makes into a whole step, and a huge pixel would drown its neighbours. So each
gradient comes with a test of whether it can be trusted. The forward pass is left alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import attrs
import numpy as np
import tensorflow as tf

from fedcontract.tensorflow.stored import onednn
from fedcontract.tensorflow.stored.graphs import NodeDef
from fedcontract.types.parts import Array

# Where polynomials are evaluated, besides at infinity. These round less than whole numbers do.
_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)
_SIDE = len(_POINTS) + 1
# Transforming a number of the images, the outputs or the kernel takes as long as so many products.
_IMAGE_COST, _OUTPUT_COST, _KERNEL_COST = 60, 20, 60
# The share of the direct kernel's cost below which a gain is likely.
_WORTHWHILE = 0.75
_FEW_ELEMENTS, _MOST_ELEMENTS = 2**19, 2**24
# Rounding reaches a few millionths of the largest term. Below these shares of it, a weight's
# gradient may have the wrong sign, and a pixel's has fewer than three good digits.
_FAINT_WEIGHT, _FAINT_PIXEL = 2**-18, 2**-12
# Each adds about 25 ops to the graph.
_MOST_TURNS = 10


@attrs.frozen
class Axis:
    """The rows or the columns of a convolution."""

    pixels: int
    window: int
    is_padded: bool

    @property
    def outputs(self) -> int:
        return self.pixels if self.is_padded else self.pixels - self.window + 1

    @property
    def step(self) -> int:
        """How many outputs a tile gives."""
        return _SIDE - self.window + 1

    @property
    def tiles(self) -> int:
        return math.ceil(self.outputs / self.step)

    @property
    def margin(self) -> int:
        """How far the first window starts before the image."""
        return self.is_padded * ((self.window - 1) // 2)

    def pixel_places(self) -> Array:
        """For each place in a tile, and each tile, its pixel. Some may lie outside the image."""
        return self._places(_SIDE) - self.margin

    def output_places(self) -> Array:
        """The same for the outputs."""
        return self._places(self.step)

    def _places(self, count: int) -> Array:
        return np.add.outer(np.arange(count), self.step * np.arange(self.tiles))


@attrs.frozen
class Tiling:
    """A convolution of stride 1, in tiles.

    A transformed tensor has a matrix for each place in a tile, with a row for each tile.
    """

    batch: int
    rows: Axis
    columns: Axis
    channels: int
    filters: int

    @property
    def pays(self) -> bool:
        """Whether it saves more than the transforms cost, and takes little memory."""
        if max(x.window for x in self._axes) >= _SIDE:
            return False
        tiles, pairs = self._tiles, self.channels * self.filters
        transforms = _IMAGE_COST * self.channels + _OUTPUT_COST * self.filters
        cost = _SIDE**2 * (tiles * (pairs + transforms) + _KERNEL_COST * pairs)
        direct = self.batch * pairs * math.prod(x.outputs * x.window for x in self._axes)
        largest = max(self._elements, _SIDE**2 * pairs)
        return cost < _WORTHWHILE * direct and largest <= _MOST_ELEMENTS

    def kernel_gradient(self, images: tf.Tensor, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The kernel's gradient, and for each channel and filter whether it can be trusted."""
        products = tf.add_n(self._in_turns(Tiling._kernel_products, outputs, images))
        windows = [x.window for x in self._axes]
        kernel = _transformed(products, *(_powers(size).T for size in windows))
        least = _FAINT_WEIGHT * _largest(products, 0)
        is_sure = tf.reduce_all(tf.math.is_finite(kernel) & (tf.abs(kernel) >= least), 0)
        return tf.reshape(kernel, [*windows, self.channels, self.filters]), is_sure

    def image_gradient(self, kernel: tf.Tensor, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The images' gradient, and whether all of it can be trusted."""
        matrices = tf.reshape(kernel, [-1, self.channels, self.filters])
        matrices = _transformed(matrices, *(_powers(x.window) for x in self._axes))
        images = tf.concat(self._in_turns(lambda part, x: part._images(matrices, x), outputs), 0)
        sizes = self._reaching(outputs)
        least = _FAINT_PIXEL * tf.reduce_max(sizes, [1, 2], keepdims=True)
        is_even = tf.reduce_all(tf.equal(sizes, 0) | (sizes >= least))
        # A masked or pruned kernel leaves zeros in more places than those that nothing reaches.
        is_dense = tf.reduce_min(tf.abs(kernel)) > 0
        images *= tf.sign(sizes)[..., None]
        return images, is_even & is_dense & tf.math.is_finite(tf.reduce_sum(images))

    def _reaching(self, outputs: tf.Tensor) -> tf.Tensor:
        """For each pixel, the size of the largest output that it feeds."""
        edges = [(x.window - 1 - x.margin, x.pixels - x.outputs + x.margin) for x in self._axes]
        sizes = tf.pad(_largest(outputs, 3), [(0, 0), *edges])
        # The batch takes the place of the channels, along which a pool is fast.
        sizes, windows = tf.transpose(sizes, [1, 2, 0])[None], [x.window for x in self._axes]
        return tf.transpose(tf.nn.max_pool2d(sizes, windows, 1, "VALID")[0], [2, 0, 1])

    def _in_turns(
        self, compute: Callable[..., tf.Tensor], outputs: tf.Tensor, *others: tf.Tensor
    ) -> list[tf.Tensor]:
        """`compute` for one part of the batch after another, given its transformed outputs.

        A whole batch's tiles would be the largest tensors of a step. The allocator would give their
        pages back each time, and to get them again takes as long as the method saves.
        """
        most = min(_MOST_TURNS, self._tiles // min(self.channels, self.filters))
        counts = [n for n in range(1, max(1, most) + 1) if self.batch % n == 0]
        turns = next((n for n in counts if self._elements <= n * _FEW_ELEMENTS), counts[-1])
        part, results = attrs.evolve(self, batch=self.batch // turns), list[tf.Tensor]()
        # Both gradients need the same ones, so the graph keeps them for the second.
        transformed = outputs.graph.get_collection_ref((self, outputs.name))
        for own, *rest in zip(*(tf.split(x, turns) for x in (outputs, *others)), strict=True):
            with tf.control_dependencies(results[-1:]):
                if len(transformed) < turns:
                    transformed.append(part._of_outputs(own))
                results.append(compute(part, transformed[len(results)], *rest))
        return results

    def _kernel_products(self, outputs: tf.Tensor, images: tf.Tensor) -> tf.Tensor:
        tiles = _transformed(_gathered(images, self._pixels()), _B.T, _B.T)
        return _products(tiles, outputs, adj_x=True)

    def _images(self, matrices: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        tiles = _transformed(_products(outputs, matrices, adj_y=True), _B, _B)
        pixels = self._pixels().ravel()
        order = np.argsort(pixels, kind="stable")[np.count_nonzero(pixels < 0) :].astype(np.int32)
        sums = tf.sparse.segment_sum(tf.reshape(tiles, [-1, self.channels]), order, pixels[order])
        return tf.reshape(sums, [self.batch, self.rows.pixels, self.columns.pixels, self.channels])

    @property
    def _axes(self) -> tuple[Axis, Axis]:
        return self.rows, self.columns

    @property
    def _tiles(self) -> int:
        return self.batch * self.rows.tiles * self.columns.tiles

    @property
    def _elements(self) -> int:
        """The size of the larger of the transformed images and outputs."""
        return _SIDE**2 * self._tiles * max(self.channels, self.filters)

    def _of_outputs(self, outputs: tf.Tensor) -> tf.Tensor:
        places = self._numbered(*((x.output_places(), x.outputs) for x in self._axes))
        return _transformed(_gathered(outputs, places), *(_powers(x.step) for x in self._axes))

    def _pixels(self) -> Array:
        return self._numbered(*((x.pixel_places(), x.pixels) for x in self._axes))

    def _numbered(self, rows: tuple[Array, int], columns: tuple[Array, int]) -> Array:
        """For each place in a tile, and each tile of the batch, its pixel's number, or else -1."""
        (down, height), (across, width) = rows, columns
        down, across = down[:, None, None, :, None], across[None, :, None, None, :]
        numbers = (np.arange(self.batch)[:, None, None] * height + down) * width + across
        is_inside = (down >= 0) & (down < height) & (across >= 0) & (across < width)
        return np.where(is_inside, numbers, -1).reshape(-1, self._tiles).astype(np.int32)


def _gathered(images: tf.Tensor, numbers: Array) -> tf.Tensor:
    """The channels of the numbered pixels, with zeros for -1."""
    pixels = tf.reshape(images, [-1, images.shape[-1]])
    if numbers.min() < 0:
        pixels, numbers = tf.concat([tf.zeros([1, images.shape[-1]]), pixels], 0), numbers + 1
    return tf.gather(pixels, numbers)


def _largest(tensor: tf.Tensor, axis: int) -> tf.Tensor:
    """The largest magnitudes along an axis, without the copy that `tf.abs` would make."""
    return tf.maximum(tf.reduce_max(tensor, axis), -tf.reduce_min(tensor, axis))


def _transformed(tiles: tf.Tensor, down: Array, across: Array) -> tf.Tensor:
    """`down @ tile @ across.T`, for tiles whose places lie along the first axis."""
    left, right = (tf.constant(matrix, tf.float32) for matrix in (down, across))
    half = tf.matmul(left, tf.reshape(tiles, [down.shape[1], -1]))
    whole = _products(right[None], tf.reshape(half, [len(down), across.shape[1], -1]))
    return tf.reshape(whole, [-1, *tiles.shape[1:]])


def _products(
    left: tf.Tensor, right: tf.Tensor, adj_x: bool = False, adj_y: bool = False
) -> tf.Tensor:
    node = NodeDef(op="BatchMatMulV2")
    node.attr["T"].type = tf.float32.as_datatype_enum
    node.attr["adj_x"].b, node.attr["adj_y"].b = adj_x, adj_y
    return onednn.emit(node, [left, right])


def _powers(count: int) -> Array:
    """The matrix from so many coefficients of a polynomial to its values at the points."""
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


# It is rounded so that its zeros are exact.
_B = np.linalg.inv(_powers(_SIDE)).round(12)
