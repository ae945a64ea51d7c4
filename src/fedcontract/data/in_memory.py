"""Clients whose examples are rows of arrays."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fedcontract.data.batching import as_member, batches, row_count, rows_of
from fedcontract.data.client_data import BuiltInClientData
from fedcontract.types import containers
from fedcontract.types.algebra import SequenceType, TensorType, Type, to_type
from fedcontract.types.dtypes import is_float, kind_of
from fedcontract.types.parts import Array, Examples
from fedcontract.types.pytorch import from_tensor, is_torch_tensor
from fedcontract.types.source import explain, type_error
from fedcontract.types.values import to_array

_BLOCK = 2048
_BATCH_SIZE = 32


class RowClientData(BuiltInClientData):
    """Clients that hold rows of `columns`, which is an array or containers of arrays.

    Strings are object arrays of bytes. The clients and their rows are those of `like`. Without it,
    the one client "" has all the rows, until they are dealt.
    """

    def __init__(self, columns: Any, like: RowClientData | None = None) -> None:
        self._columns = columns
        if like is None:
            self._group([""], [row_count(columns)], None)
        else:
            self._group(like.client_ids, np.diff(like._offsets), like._order)

    def _group(self, client_ids: Sequence[str], sizes: ArrayLike, order: Array | None) -> None:
        """Give each client in turn its number of rows, from `order` or else as they are stored."""
        super().__init__(client_ids)
        self._offsets, self._order = np.r_[0, np.cumsum(sizes, dtype=np.int64)], order
        self._deal: Any = None  # `partition` puts its `Deal` here.

    def _regrouped(self, client_ids: Sequence[str], sizes: Array, order: Array) -> Self:
        """The same kind of data with the same columns, whose rows belong to other clients."""
        other = copy.copy(self)
        for name in vars(self):
            if isinstance(getattr(type(self), name, None), functools.cached_property):
                delattr(other, name)
        other._group(client_ids, sizes, order)
        return other

    def _dealt(self, client_ids: Sequence[str], owners: Array) -> Self:
        """The same data, in which row `i` belongs to the client `client_ids[owners[i]]`."""
        sizes = np.bincount(owners, minlength=len(client_ids))
        return self._regrouped(client_ids, sizes, np.argsort(owners, kind="stable"))

    def _only(self, client_ids: list[str]) -> Self:
        positions = np.array([self._positions[client] for client in client_ids])
        stops, sizes = self._offsets[positions + 1], np.diff(self._offsets)[positions]
        rows = np.arange(sizes.sum()) + np.repeat(stops - np.cumsum(sizes), sizes)
        order = rows if self._order is None else self._order[rows]
        return self._regrouped(client_ids, sizes, order)

    def _dealt_like(self, other: object) -> Self:
        """These rows dealt over the classes of `other`, if `partition` made both in one way."""
        theirs = getattr(other, "_deal", None)
        return self._deal.matched(self, theirs) if self._deal and theirs else self

    def _rows_for(self, client_id: str) -> Any:
        position = self._positions[self._known(client_id)]
        return self._between(self._offsets[position], self._offsets[position + 1])

    def _between(self, start: int, stop: int) -> Any:
        rows = slice(start, stop) if self._order is None else self._order[start:stop]
        return containers.map_structure(lambda column: column[rows], self._columns)

    def _is_empty(self, client_id: str) -> bool:
        position = self._positions[client_id]
        return bool(self._offsets[position] == self._offsets[position + 1])

    def _open(self, client_id: str) -> Any:
        return slices_of(self._rows_for(client_id))

    def _sliced(self, client_id: str) -> tuple[list[Any], Callable[..., Any]] | None:
        openers = "_open", "create_tf_dataset_for_client"
        if any(getattr(type(self), x) is not getattr(RowClientData, x) for x in openers):
            return None
        rows = self._rows_for(client_id)
        places = containers.map_structure(lambda _: 0, rows)

        def opener(*tensors: Any) -> Any:
            left = iter(tensors)
            return slices_of(containers.map_structure(lambda _: next(left), places))

        return list(map(_tensor, containers.flatten(rows))), opener

    def _open_in_graph(self, client_id: Any) -> Any:
        columns, offsets = self._all_tensors
        position = self._lookup.position(client_id)
        start, stop = offsets[position], offsets[position + 1]
        return slices_of(containers.map_structure(lambda column: column[start:stop], columns))

    @functools.cached_property
    def _all_tensors(self) -> tuple[Any, Any]:
        """The rows of these clients alone, as tensors, since a computation stores a copy."""
        import tensorflow as tf

        with tf.init_scope():
            return _tensors(self._between(0, self._offsets[-1])), tf.constant(self._offsets)


class ArrayClientData(RowClientData):
    """Clients whose elements are their rows as they are, and so can be read without TensorFlow."""

    def arrays_for_client(self, client_id: str) -> Any:
        """A client's examples as NumPy arrays, in the containers of `columns`."""
        return self._rows_for(client_id)

    def batches_for_client(
        self, client_id: str, batch_size: int, *, epochs: int = 1, shuffle_seed: int | None = None
    ) -> Any:
        return batches(
            self.arrays_for_client(client_id), batch_size, epochs=epochs, shuffle_seed=shuffle_seed
        )

    def sequence_for_client(self, client_id: str) -> Any:
        if sys.modules.get("tensorflow"):  # Its leaves read a dataset faster than a list.
            return super().sequence_for_client(client_id)
        return self._examples_of(client_id)

    def _examples_of(self, client_id: str) -> Examples:
        return rows_of(self.arrays_for_client(client_id))

    def _as_argument(self, member: Type) -> dict[str, Any]:
        """Each client's data as a member of this type. Batches have as many rows as a site's."""
        own = self._fitted(member.element if isinstance(member, SequenceType) else member)
        return {
            client: as_member(arrays, member, _BATCH_SIZE, None) for client, arrays in own.items()
        }

    def _fitted(self, element: Type) -> dict[str, Any]:
        """Each client's arrays for elements of this type."""
        return {client: self.arrays_for_client(client) for client in self.client_ids}

    def blocks(self) -> Iterator[Any]:
        """The clients' sizes, and then all their rows, a few thousand at a time."""
        yield np.diff(self._offsets)
        count = self._offsets[-1]
        for start in range(0, count, _BLOCK):
            yield self._between(start, min(start + _BLOCK, count))

    def _element_type(self) -> Type:
        def row(column: Array) -> TensorType:
            return TensorType(np.str_ if column.dtype == object else column.dtype, column.shape[1:])

        return to_type(containers.map_structure(row, self._columns))


class TestClientData(ArrayClientData):
    """Clients from a dict that maps each id to its examples, as `from_tensor_slices` takes them.

    >>> data = TestClientData({"ann": {"x": [1.0, 2.0]}, "bo": {"x": [3.0]}})
    >>> [float(row["x"]) for row in data.create_tf_dataset_for_client("ann")]
    [1.0, 2.0]
    """

    __test__ = False  # Keeps pytest from collecting the class where a test file imports it.

    def __init__(self, tensor_slices_dict: Mapping[str, Any]) -> None:
        if not tensor_slices_dict:
            raise ValueError(explain("There are no clients.", "Give at least one."))
        ids = sorted(tensor_slices_dict)
        clients = [_arrays(tensor_slices_dict[client]) for client in ids]
        sizes = [
            row_count(arrays, f"The arrays of the client {client!r}")
            for arrays, client in zip(clients, ids, strict=True)
        ]
        for client, arrays in zip(ids, clients, strict=True):
            if _outline(arrays) != _outline(clients[0]):
                raise type_error(
                    f"The client {client!r} has the fields {_outline(arrays)}, "
                    f"but {ids[0]!r} has {_outline(clients[0])}."
                )
        self._columns = containers.map_structure(functools.partial(_joined, ids), *clients)
        self._group(ids, sizes, None)


def slices_of(arrays: Any) -> Any:
    """A `tf.data.Dataset` of the rows of arrays or tensors."""
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(_tensors(arrays))


def _tensors(arrays: Any) -> Any:
    """Arrays as tensors. A list of arrays becomes a tuple, since `tf.data` would stack it."""
    import tensorflow as tf

    if tf.is_tensor(arrays):
        return arrays
    if (fields := containers.fields_of(arrays)) is None:
        return _tensor(arrays)
    members = tuple(_tensors(member) for _, member in fields)
    return members if isinstance(arrays, list) else containers.with_members(arrays, members)


def _tensor(array: Array) -> Any:
    import tensorflow as tf

    return tf.constant(array, tf.string if array.dtype == object else None)


def _arrays(slices: Any) -> Any:
    """Arrays as `tf.data` would read them: a list is one array, of int32 or float32 if it fits."""
    fields = None if isinstance(slices, list) else containers.fields_of(slices)
    if fields is not None:
        return containers.with_members(slices, [_arrays(member) for _, member in fields])
    if is_torch_tensor(slices):
        return from_tensor(slices)
    first = slices
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if (tf := sys.modules.get("tensorflow")) and tf.is_tensor(first):
        slices = tf.convert_to_tensor(slices)  # A list of tensors keeps their dtype.
    array = np.asarray(slices)
    if array.dtype.kind in "OSUT":
        return to_array(slices, TensorType(np.str_, None))
    if hasattr(slices, "dtype") or kind_of(array.dtype) not in "iuf":
        return array
    if not is_float(array.dtype):
        fits = np.array_equal(array, array.astype(np.int32))
        return to_array(array, TensorType(np.int32 if fits else np.int64, None))
    is_float_array = hasattr(first, "dtype") and is_float(np.asarray(first).dtype)
    return to_array(array, TensorType(np.asarray(first).dtype if is_float_array else float, None))


def _outline(arrays: Any) -> Any:
    fields = containers.fields_of(arrays) or []
    return {name or index: _outline(member) for index, (name, member) in enumerate(fields)} or ...


def _joined(client_ids: Sequence[str], *arrays: Array) -> Array:
    """Join the clients' arrays. An empty list has no dtype of its own, so it fits any."""
    filled = {client: x for client, x in zip(client_ids, arrays, strict=True) if len(x)}
    holders = {TensorType(x.dtype, x.shape[1:]): client for client, x in filled.items()}
    if len(holders) > 1:
        found = " and ".join(f"{client!r} has {row}" for row, client in list(holders.items())[:2])
        raise type_error(f"The clients' rows differ: {found}.", "Give all one dtype and shape.")
    return np.concatenate(list(filled.values()) or arrays[:1])
