"""Layouts of a fixed size, as XLA needs them. Sizes grow in large steps, so few are compiled."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from fedcontract.fusion.driver import NotFusableError
from fedcontract.tensorflow.data.layouts import Layout, Stacked, batch_bounds, end_to_end
from fedcontract.tensorflow.data.streams import Indexed, Stream, Tensors
from fedcontract.tensorflow.specs import spec_of
from fedcontract.tensorflow.xla.guards import is_compilable
from fedcontract.types.algebra import TensorType, Type
from fedcontract.types.parts import Rows, bytes_of, is_static, tensor_types

# Room that is not used costs nothing, since its memory is never touched.
_LEAST_BYTES = 2**24
_LEAST_PICKS = 2**18


def padded_layout(part: Type, values: Sequence[Any], lanes: int) -> Layout:
    """The layout of these clients' values, with room for `lanes` clients."""
    if isinstance(part, TensorType):
        return Stacked(fixed(part), lanes)
    if not all(isinstance(value, Rows) and value.batch_size for value in values):
        raise NotFusableError("its data is not rows of arrays, in batches")
    shapes = {tuple([column.shape[1:] for column in value.columns]) for value in values}
    if len(shapes) > 1:
        raise NotFusableError("its clients' examples differ in shape")
    rows, row_bytes, is_ragged = _examples(part, *shapes)
    width = max(value.batch_size for value in values)
    return PaddedRows(
        rows,
        width,
        is_ragged,
        most_rows=room(sum(len(x.columns[0]) for x in values), _LEAST_BYTES // max(row_bytes, 1)),
        most_batches=room(sum(len(x.bounds) for x in values), _LEAST_PICKS // width),
        lanes=lanes,
    )


@functools.lru_cache(maxsize=1024)
def _examples(
    sequence: Type, shapes: tuple[tuple[int, ...], ...]
) -> tuple[tuple[TensorType, ...], int, bool]:
    """The types of an example's parts, its bytes, and whether batches may differ in size."""
    declared = tensor_types(sequence.children()[0])
    rows = [fixed(TensorType(x.dtype, shape)) for x, shape in zip(declared, shapes, strict=True)]
    is_ragged = not any(tensor.shape and tensor.shape[0] for tensor in declared)
    return tuple(rows), sum(bytes_of(row) or 0 for row in rows), is_ragged


@functools.lru_cache(maxsize=1024)
def fixed(part: Type) -> TensorType:
    """Return the type if it is a tensor that XLA can hold, and otherwise refuse the stage."""
    if not (
        isinstance(part, TensorType) and is_static(part) and is_compilable(spec_of(part).dtype)
    ):
        raise NotFusableError(f"it has a value of type {part}")
    return part


def shape_of(tensor: TensorType) -> list[int]:
    """The shape of a `fixed` type."""
    return [size or 0 for size in tensor.shape or ()]


def room(needed: int, least: int) -> int:
    """The least of `least`, 4 times `least`, 16 times and so on, that holds `needed`."""
    least = max(least, 1)
    return least if needed <= least else room(needed, 4 * least)


@attrs.frozen
class PaddedRows(Layout):
    """Sequences of `Rows`: the columns, `width` row numbers for each batch, and its true size.

    XLA is told that size, and keeps the other rows out of every sum and product by itself.
    """

    rows: tuple[TensorType, ...]
    width: int
    is_ragged: bool
    most_rows: int
    most_batches: int
    lanes: int

    def specs(self) -> list[Any]:
        numbers = [self.most_batches, self.width], [self.most_batches], [self.lanes + 1]
        columns = [spec for row in self.rows for spec in Stacked(row, self.most_rows).specs()]
        return [*columns, *(tf.TensorSpec(shape, tf.int64) for shape in numbers)]

    def pack(self, values: Sequence[Rows]) -> list[Any]:
        order, starts, stops, first_batches = batch_bounds(values)
        picks = np.minimum(starts[:, None] + np.arange(self.width), stops[:, None] - 1)
        columns = zip(*(x.columns for x in values), strict=True)
        return [
            *(end_to_end(pieces, self.most_rows) for pieces in columns),
            end_to_end([picks if order is None else order[picks]], self.most_batches),
            end_to_end([stops - starts], self.most_batches),
            end_to_end([first_batches], self.lanes + 1),
        ]

    def unpack(self, packed: Tensors, index: tf.Tensor) -> Stream:
        *columns, picks, sizes, first_batches = packed
        first = tf.gather(first_batches, index)

        def batch_at(position: tf.Tensor) -> Tensors:
            rows, size = tf.gather(picks, first + position), tf.gather(sizes, first + position)
            batch = [tf.gather(column, rows) for column in columns]
            return [_cut(x, tf.cast(size, tf.int32)) for x in batch] if self.is_ragged else batch

        return Indexed(tf.gather(first_batches, index + 1) - first, batch_at)


def _cut(batch: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    # TensorFlow would go on believing the padded size, and fold it into constants.
    cut = xla.set_dynamic_dimension_size(batch, 0, size)
    return tf.compat.v1.placeholder_with_default(cut, [None, *batch.shape[1:]])
