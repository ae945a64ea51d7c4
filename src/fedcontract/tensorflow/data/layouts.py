"""Many values of one slot packed into a few tensors, so that one graph call can take them all.

A layout is part of a graph's signature. It says nothing of how many values there are or how large,
so a new cohort needs no new graph.
"""

from __future__ import annotations

import abc
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import numpy as np
import tensorflow as tf

from fedcontract.tensorflow.data.datasets import DatasetElements, Reading
from fedcontract.tensorflow.data.streams import Indexed, Iterated, Stream, Tensors
from fedcontract.tensorflow.specs import shaped, spec_of, to_tensor
from fedcontract.types.algebra import TensorType, Type
from fedcontract.types.dtypes import STRING
from fedcontract.types.parts import Array, Rows, aligned_empty, is_static, tensor_types

_INTEGERS = tf.TensorSpec([None], tf.int64)


class Layout(abc.ABC):
    """One way to pack values."""

    @abc.abstractmethod
    def specs(self) -> list[Any]:
        """The specs of what `pack` gives."""

    @abc.abstractmethod
    def pack(self, values: Sequence[Any]) -> list[Any]:
        """The values as tensors."""

    @abc.abstractmethod
    def unpack(self, packed: Sequence[Any], index: tf.Tensor) -> tf.Tensor | Stream:
        """In a graph, the value at an int64 index."""


def layout_of(part: Type, values: Sequence[Any]) -> Layout:
    """The cheapest layout that holds all of these values."""
    if isinstance(part, TensorType):
        return Stacked(part) if is_static(part) else Ragged(part)
    columns = tensor_types(part.children()[0])
    if all(isinstance(value, Rows) for value in values):
        rows = {tuple(column.shape[1:] for column in value.columns) for value in values}
        if len(rows) == 1:
            shapes = zip(columns, rows.pop(), strict=True)
            tensors = tuple(TensorType(column.dtype, [None, *row]) for column, row in shapes)
            return Batched(tensors, any(value.order is not None for value in values))
    if all(isinstance(value, DatasetElements) for value in values):
        readings = {value.reading for value in values}
        if len(readings) == 1:
            return Variants(readings.pop())
    return Elementwise(tuple(layout_of(column, ()) for column in columns))


@attrs.frozen
class Stacked(Layout):
    """Tensors of one shape, each in a row. With `lanes`, there are always that many rows."""

    tensor: TensorType
    lanes: int | None = None

    def specs(self) -> list[Any]:
        return [spec_of(TensorType(self.tensor.dtype, [self.lanes, *(self.tensor.shape or ())]))]

    def pack(self, values: Sequence[Array]) -> list[Any]:
        shape: Any = (0, *(self.tensor.shape or ()))
        no_rows = _joined(self.tensor, ()).reshape(shape)
        return [end_to_end([no_rows, *(value[None] for value in values)], self.lanes)]

    def unpack(self, packed: Tensors, index: tf.Tensor) -> tf.Tensor:
        return tf.gather(packed[0], index)


@attrs.frozen
class Ragged(Layout):
    """Tensors of any shapes: their elements and their dimensions, each end to end with offsets."""

    tensor: TensorType

    def specs(self) -> list[Any]:
        return [spec_of(TensorType(self.tensor.dtype, [None])), *[_INTEGERS] * 3]

    def pack(self, values: Sequence[Array]) -> list[Any]:
        dimensions = np.array([size for value in values for size in value.shape], np.int64)
        sizes, ranks = _offsets(x.size for x in values), _offsets(x.ndim for x in values)
        return [
            to_tensor(array) for array in (_joined(self.tensor, values), sizes, dimensions, ranks)
        ]

    def unpack(self, packed: Tensors, index: tf.Tensor) -> tf.Tensor:
        elements, sizes, dimensions, ranks = packed
        tensor = tf.reshape(_span(elements, sizes, index), _span(dimensions, ranks, index))
        return shaped(tensor, self.tensor.shape)


@attrs.frozen
class Batched(Layout):
    """Sequences of `Rows`: each column end to end, the batches' bounds, and where each one's start.

    Rows that keep their order are sliced, which copies nothing. Shuffled ones are gathered.
    """

    columns: tuple[TensorType, ...]
    is_shuffled: bool

    def specs(self) -> list[Any]:
        return [*map(spec_of, self.columns), *[_INTEGERS] * 4]

    def pack(self, values: Sequence[Rows]) -> list[Any]:
        columns = map(end_to_end, zip(*(x.columns for x in values), strict=True))
        order, *bounds = batch_bounds(values, with_order=self.is_shuffled)
        return [
            *columns,
            *map(to_tensor, [np.zeros(0, np.int64) if order is None else order, *bounds]),
        ]

    def unpack(self, packed: Tensors, index: tf.Tensor) -> Stream:
        *columns, order, starts, stops, first_batches = packed
        first = tf.gather(first_batches, index)

        def batch_at(position: tf.Tensor) -> Tensors:
            batch = tf.reshape(first + position, [1])
            start, stop = tf.gather(starts, batch), tf.gather(stops, batch)
            if not self.is_shuffled:
                return [_rows(column, start, stop) for column in columns]
            return [tf.gather(column, _rows(order, start, stop)) for column in columns]

        return Indexed(tf.gather(first_batches, index + 1) - first, batch_at)


@attrs.frozen
class Elementwise(Layout):
    """Any sequences: all their elements, packed as tensors are, and where each sequence starts."""

    columns: tuple[Layout, ...]

    def specs(self) -> list[Any]:
        return [*(column.specs() for column in self.columns), _INTEGERS]

    def pack(self, values: Sequence[Iterable[Sequence[Array]]]) -> list[Any]:
        sequences = [list(value) for value in values]
        elements = list(itertools.chain.from_iterable(sequences))
        columns = [layout.pack([x[at] for x in elements]) for at, layout in enumerate(self.columns)]
        return [*columns, to_tensor(_offsets(map(len, sequences)))]

    def unpack(self, packed: Sequence[Any], index: tf.Tensor) -> Stream:
        *columns, starts = packed
        first, pairs = tf.gather(starts, index), list(zip(self.columns, columns, strict=True))
        return Indexed(
            tf.gather(starts, index + 1) - first,
            lambda position: [layout.unpack(column, first + position) for layout, column in pairs],
        )


@attrs.frozen
class Variants(Layout):
    """Datasets that are all read the same way."""

    reading: Reading

    def specs(self) -> list[Any]:
        return [tf.TensorSpec([None], tf.variant)]

    def pack(self, values: Sequence[DatasetElements]) -> list[Any]:
        return [tf.stack([tf.data.experimental.to_variant(value.dataset) for value in values])]

    def unpack(self, packed: Tensors, index: tf.Tensor) -> Stream:
        return Iterated.of(tf.gather(packed[0], index), self.reading)


def batch_bounds(
    values: Sequence[Rows], *, with_order: bool = False
) -> tuple[Array | None, Array, Array, Array]:
    """With the columns end to end: the order, the starts, the stops, and each one's first batch."""
    firsts, order = _offsets(len(x.columns[0]) for x in values), None
    if with_order or any(x.order is not None for x in values):
        orders = [np.arange(len(x.columns[0])) if x.order is None else x.order for x in values]
        order, firsts = _shifted(orders, firsts), _offsets(map(len, orders))
    starts, stops = _shifted([x.bounds for x in values], firsts).T
    return order, starts, stops, _offsets(len(x.bounds) for x in values)


def end_to_end(pieces: Sequence[Array], room: int | None = None) -> tf.Tensor:
    """The rows of all these arrays, as one tensor. With `room` for more, the rest is left unset."""
    dtype, used = pieces[0].dtype, sum(map(len, pieces))
    if dtype.kind == "O":
        return to_tensor(np.concatenate(pieces))
    whole = aligned_empty([room or used, *pieces[0].shape[1:]], dtype)
    np.concatenate(pieces, out=whole[:used])
    if dtype.kind not in "iuf" or not whole.size:  # NumPy's DLPack has no bfloat16.
        return to_tensor(whole)
    return tf.experimental.dlpack.from_dlpack(whole.__dlpack__())


def _offsets(lengths: Iterable[int]) -> Array:
    return np.fromiter(itertools.accumulate(lengths, initial=0), np.int64)


def _joined(tensor: TensorType, values: Sequence[Array]) -> Array:
    nothing = np.empty(0, object if tensor.dtype == STRING else tensor.dtype)
    return np.concatenate([nothing, *(value.reshape(-1) for value in values)])


def _span(vector: tf.Tensor, offsets: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    return vector[tf.gather(offsets, index) : tf.gather(offsets, index + 1)]


def _shifted(positions: Sequence[Array], offsets: Array) -> Array:
    shifts = np.repeat(offsets[:-1], list(map(len, positions)))
    return np.transpose(np.concatenate(positions).T + shifts)


def _rows(tensor: tf.Tensor, start: tf.Tensor, stop: tf.Tensor) -> tf.Tensor:
    rows = tf.strided_slice(tensor, start, stop, tf.ones([1], tf.int64))
    rows.set_shape(tf.TensorShape([None]).concatenate(tensor.shape[1:]))
    return rows
