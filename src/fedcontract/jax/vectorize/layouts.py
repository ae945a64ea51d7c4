"""Clients' values in shapes that are the same for all of them, and each one's value again."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np

from fedcontract.fusion.driver import NotFusableError
from fedcontract.jax.padded.padding import Padded
from fedcontract.jax.vectorize.tables import WORD
from fedcontract.types.algebra import SequenceType, TensorType, Type
from fedcontract.types.dtypes import STRING
from fedcontract.types.parts import Array, Elements, Rows, part_types, tensor_types

_NO_ORDER = np.zeros(0, WORD)
# A larger batch size may only mean "all examples", and would then be nearly all padding.
_LARGEST_ASKED = 128


@attrs.frozen(eq=False)
class Stream:
    """A sequence inside a program: its length, and the parts of the element at an index."""

    length: Any
    at: Callable[[Any], Sequence[Any]]


@attrs.frozen
class Tensors:
    """A tensor at each client. They are stacked, and padded to `shape` if `is_ragged`."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    is_ragged: bool

    def pack(self, values: Sequence[Array], lanes: int) -> Any:
        """One array with a row for each lane."""
        stacked = np.zeros((lanes, *self.shape), self.dtype)
        if not self.is_ragged:
            stacked[: len(values)] = values or 0
            return stacked
        rows = np.ones(lanes, np.int32)
        for lane, value in enumerate(values):
            stacked[lane, : len(value)], rows[lane] = value, len(value)
        return Padded(stacked, rows)

    def unpack(self, packed: Any, words: Any) -> Any:
        """A client's value, from its lane."""
        return packed


@attrs.frozen(slots=False)
class Sequences:
    """A sequence at each client, in a table: its bounds, its order, then each of its columns.

    A batch is padded to `batch_size` rows. With none, an element is a single row.
    """

    dtypes: tuple[np.dtype[Any], ...]
    row_shapes: tuple[tuple[int, ...], ...]
    batch_size: int | None

    @property
    def arrays_each(self) -> int:
        """How many arrays a client has in the table."""
        return 2 + len(self.dtypes)

    def size(self, rows: Rows) -> int:
        """How many words a client has in the table."""
        order = 0 if rows.order is None else len(rows.order)
        return rows.bounds.size + order + self._row_words * max(map(len, rows.columns), default=0)

    @functools.cached_property
    def _row_words(self) -> int:
        return sum(map(_width, self.dtypes, self.row_shapes))

    def words(self, rows: Rows) -> list[Array]:
        """What a client has in the table."""
        order = _NO_ORDER if rows.order is None else rows.order.astype(WORD)
        return [rows.bounds.astype(WORD).reshape(-1), order, *map(_as_words, rows.columns)]

    def pack(self, values: Sequence[Rows], lanes: int, starts: Array) -> Array:
        """For each lane: the length, whether there is an order, and where each array starts."""
        packed = np.zeros((lanes, 2 + self.arrays_each), np.int32)
        packed[: len(values), 0] = [len(rows.bounds) for rows in values]
        packed[: len(values), 1] = [rows.order is not None for rows in values]
        packed[: len(values), 2:] = starts.reshape(-1, self.arrays_each)
        return packed

    def unpack(self, packed: Any, words: Any) -> Stream:
        """A client's sequence, from its lane."""
        length, has_order, bounds, order, *columns = packed

        def at(index: Any) -> list[Any]:
            start, stop = _read(words, bounds + 2 * index.astype(np.int32), 2).astype(np.int32)
            rows = jnp.minimum(start + np.arange(self.batch_size or 1, dtype=np.int32), stop - 1)
            rows = jnp.where(has_order, words[order + rows].astype(np.int32), rows)
            parts = [
                _read_rows(words, rows, *column)
                for column in zip(columns, self.dtypes, self.row_shapes, strict=True)
            ]
            return [Padded(x, stop - start) if self.batch_size else x[0] for x in parts]

        return Stream(length, at)


Layout = Tensors | Sequences


def laid_out(declared: Type, values: Sequence[Any]) -> tuple[Layout, Sequence[Any]]:
    """Choose a layout for the clients' values of one slot, and convert the values to fit it."""
    element = declared.element if isinstance(declared, SequenceType) else declared
    tensors = tensor_types(element)
    if len(tensors) < len(part_types(element)) or any(
        tensor.dtype == STRING or tensor.shape is None for tensor in tensors
    ):
        raise NotFusableError(f"a value of type {declared}")
    is_ragged = bool(tensors) and all(
        tensor.shape and tensor.shape[0] is None for tensor in tensors
    )
    if isinstance(declared, TensorType):
        shape = _common({value.shape[is_ragged:] for value in values})
        padding = (_padded_size(np.array([len(x) for x in values])),) if is_ragged else ()
        return Tensors(declared.dtype, padding + shape, is_ragged), values
    values = [x if is_ragged and isinstance(x, Rows) else _as_rows(x, is_ragged) for x in values]
    shapes = tuple(
        _row_shape(tensor, is_ragged, (rows.columns[at] for rows in values if len(rows.bounds)))
        for at, tensor in enumerate(tensors)
    )
    batch_size = _batch_size(values) if is_ragged else None
    empty = Rows([np.zeros(0, WORD)] * len(tensors), None, np.zeros((0, 2), np.int64))
    values = [rows if len(rows.bounds) else empty for rows in values]
    return Sequences(tuple(tensor.dtype for tensor in tensors), shapes, batch_size), values


def _batch_size(values: Sequence[Rows]) -> int:
    """The size to pad to. It covers the size asked for, so small clients need no own program."""
    asked = {rows.batch_size for rows in values if 0 < rows.batch_size <= _LARGEST_ASKED}
    bounds = np.concatenate([rows.bounds for rows in values])
    return _padded_size(np.append(bounds[:, 1] - bounds[:, 0], max(asked, default=1)))


def _padded_size(sizes: Array) -> int:
    """The greatest size, rounded up to three leading bits so that few sizes are ever compiled."""
    if not sizes.all():
        raise NotFusableError("an empty batch")
    greatest = int(sizes.max(initial=1))
    step = 1 << max(0, greatest.bit_length() - 3)
    return -(-greatest // step) * step


def _common(shapes: set[tuple[int, ...]]) -> tuple[int, ...]:
    if len(shapes) != 1:
        raise NotFusableError("shapes that differ along a later axis")
    return shapes.pop()


def _row_shape(tensor: TensorType, is_batch: bool, columns: Any) -> tuple[int, ...]:
    declared: Any = (tensor.shape or ())[is_batch:]
    return _common({x.shape[1:] for x in columns}) if None in declared else tuple(declared)


def _as_rows(sequence: Elements, is_batch: bool) -> Rows:
    try:
        elements = [parts if is_batch else [part[None] for part in parts] for parts in sequence]
    except TypeError as error:  # It comes up again step by step, where its client is named.
        raise NotFusableError("data that does not fit its type") from error
    sizes = [_common({part.shape[:1] for part in parts} or {(1,)})[0] for parts in elements]
    columns = list(zip(*elements, strict=True))
    for column in columns:
        _common({part.shape[1:] for part in column})
    ends = np.cumsum([0, *sizes])
    return Rows(list(map(np.concatenate, columns)), None, np.stack([ends[:-1], ends[1:]], 1))


def _as_words(column: Array) -> Array:
    """A column's bytes, with each row starting at a whole word."""
    flat = column.reshape(-1) if column.flags.c_contiguous else column.flatten()
    if len(column) and (spare := -(column.nbytes // len(column)) % WORD.itemsize):
        flat = np.pad(flat.view(np.uint8).reshape(len(column), -1), ((0, 0), (0, spare))).ravel()
    return flat.view(WORD)


def _width(dtype: np.dtype[Any], shape: tuple[int, ...]) -> int:
    return -(-math.prod(shape) * dtype.itemsize // WORD.itemsize)


def _read(words: Any, start: Any, count: int) -> Any:
    return jax.lax.dynamic_slice(words, (start,), (count,), allow_negative_indices=False)


def _read_rows(
    words: Any, rows: Any, start: Any, dtype: np.dtype[Any], shape: tuple[int, ...]
) -> Any:
    width = _width(dtype, shape)
    found = jax.vmap(lambda row: _read(words, start + row * width, width))(rows)
    return found.view(dtype)[:, : math.prod(shape)].reshape(len(rows), *shape)
