"""Tensor lists, as a loop and its gradient use them, followed item by item while it is unrolled.

Each function takes a node and its inputs, and gives its outputs. Where TensorFlow's kernel would
raise an error, it raises `UnknownError`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import tensorflow as tf

from fedcontract.tensorflow.specialized.values import (
    Known,
    Total,
    UnknownError,
    array_of,
    shape_of,
    tensor_of,
)
from fedcontract.tensorflow.stored.graphs import NodeDef

LONGEST = 512


@attrs.frozen(eq=False)
class Items:
    """A list's items, of which one that was never set is None, and what it demands of them."""

    items: tuple[Any, ...]
    shape: tf.TensorShape
    dtype: int
    most: int = -1

    def with_item(self, index: int, item: Any) -> Items:
        """The list with an item replaced, or added at its end."""
        if not self.shape.is_compatible_with(shape_of(item)) or index == self.most:
            raise UnknownError
        return attrs.evolve(self, items=(*self.items[:index], item, *self.items[index + 1 :]))

    def position(self, index: Any) -> int:
        """An index, which must be known and in range."""
        if not 0 <= (position := array_of(index).item()) < len(self.items):
            raise UnknownError
        return int(position)

    def item(self, position: int, shape: Any) -> Any:
        """An item. One that was never set is zeros of the shape that the others have."""
        if self.items[position] is not None:
            return self.items[position]
        merged = self.shape.merge_with(_shape(shape))
        for other in self.items:
            merged = merged if other is None else merged.merge_with(shape_of(other))
        return tf.raw_ops.ZerosLike(x=tf.zeros(merged.as_list(), self.dtype))


def _shape(value: Any) -> tf.TensorShape:
    sizes = array_of(value)
    return tf.TensorShape([None if x < 0 else x for x in sizes.tolist()] if sizes.ndim else None)


def _unset(node: NodeDef, shape: Any, count: int) -> Items:
    if not 0 <= count <= LONGEST:
        raise UnknownError
    return Items((None,) * count, _shape(shape), node.attr["element_dtype"].type)


def _empty(node: NodeDef, shape: Any, most: Any) -> list[Any]:
    return [attrs.evolve(_unset(node, shape, 0), most=array_of(most).item())]


def _from_tensor(node: NodeDef, tensor: Any, shape: Any) -> list[Any]:
    count, *row = shape_of(tensor)
    (unset := _unset(node, shape, count)).shape.assert_is_compatible_with(row)
    return [attrs.evolve(unset, items=tuple(tf.unstack(tensor_of(tensor))))]


def _pop(_: NodeDef, own: Items, shape: Any) -> list[Any]:
    if not own.items:
        raise UnknownError
    return [attrs.evolve(own, items=own.items[:-1]), own.item(-1, shape)]


def _stack(node: NodeDef, own: Items, shape: Any) -> list[Any]:
    items = [tensor_of(own.item(at, shape)) for at in range(len(own.items))]
    count = node.attr["num_elements"].i if "num_elements" in node.attr else -1
    if not items or count not in (-1, len(items)):
        raise UnknownError
    _shape(shape).assert_is_compatible_with(items[0].shape)
    return [tf.stack(items)]


def _element_shape(node: NodeDef, own: Items) -> list[Any]:
    sizes = -1 if own.shape.rank is None else [-1 if x is None else x for x in own.shape]
    return [Known(np.array(sizes, tf.as_dtype(node.attr["shape_type"].type).as_numpy_dtype))]


def _zeros_like(_: NodeDef, own: Items) -> list[Any]:
    zeros = [x if x is None else tf.raw_ops.ZerosLike(x=tensor_of(x)) for x in own.items]
    return [attrs.evolve(own, items=tuple(zeros))]


def _add(_: NodeDef, first: Items, *others: Items) -> list[Any]:
    def add(*items: Any) -> Any:
        terms = [item for item in items if item is not None]
        return Total.of(terms) if len(terms) > 1 else next(iter(terms), None)

    shape = first.shape
    for other in others:
        shape = shape.merge_with(other.shape)
    columns = zip(first.items, *(other.items for other in others), strict=True)
    return [attrs.evolve(first, items=tuple(add(*column) for column in columns), shape=shape)]


RULES: dict[str, Callable[..., list[Any]]] = {
    "AddN": _add,
    "EmptyTensorList": _empty,
    "TensorListElementShape": _element_shape,
    "TensorListFromTensor": _from_tensor,
    "TensorListGetItem": lambda _, own, index, shape: [own.item(own.position(index), shape)],
    "TensorListLength": lambda _, own: [Known(np.array(len(own.items), np.int32))],
    "TensorListPopBack": _pop,
    "TensorListPushBack": lambda _, own, item: [own.with_item(len(own.items), item)],
    "TensorListReserve": lambda node, shape, count: [_unset(node, shape, array_of(count).item())],
    "TensorListSetItem": lambda _, own, index, item: [own.with_item(own.position(index), item)],
    "TensorListStack": _stack,
    "ZerosLike": _zeros_like,
}
