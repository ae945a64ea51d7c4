"""Clients that hold rows of sparse matrices, and make them dense only when they are read."""

from __future__ import annotations

import functools
import math
import operator
import sys
from typing import Any

import numpy as np

from fedcontract.data.batching import batches, row_count
from fedcontract.data.in_memory import ArrayClientData, slices_of
from fedcontract.executors.lazy_data import LazySequence
from fedcontract.types import containers
from fedcontract.types.parts import Array

# Up to this size when dense, a round may hold all its clients' rows, which is much faster.
_MOST_DENSE_BYTES = 2**27


def is_sparse(value: Any) -> bool:
    """Whether a value is one of SciPy's sparse matrices or arrays."""
    return "scipy.sparse" in sys.modules and bool(sys.modules["scipy.sparse"].issparse(value))


def densified(value: Any) -> Any:
    """A sparse matrix as an array, and anything else as it is."""
    return value.toarray() if is_sparse(value) else value


class SparseClientData(ArrayClientData):
    """Clients some of whose columns are CSR matrices. Their elements are dense.

    Large matrices are made dense piece by piece: by `tf.data` in a program that has imported
    TensorFlow, whose graphs would read any other sequence whole, and otherwise by SciPy.
    """

    _is_for_tensorflow = False

    def __getstate__(self) -> dict[str, Any]:
        # A worker may open a client before it has loaded the graph that reads it.
        return vars(self) | {"_is_for_tensorflow": self._gives_datasets}

    def arrays_for_client(self, client_id: str) -> Any:
        """A client's rows of each array, dense."""
        return containers.map_structure(densified, self._rows_for(client_id))

    def batches_for_client(
        self, client_id: str, batch_size: int, *, epochs: int = 1, shuffle_seed: int | None = None
    ) -> Any:
        if self._is_small:
            return super().batches_for_client(
                client_id, batch_size, epochs=epochs, shuffle_seed=shuffle_seed
            )
        own = self._rows_for(client_id)
        # The order is the one that `batches` gives, so a matrix trains as its dense form does.
        count = row_count(own)
        numbers = batches(np.arange(count), batch_size, epochs=epochs, shuffle_seed=shuffle_seed)
        if not self._gives_datasets:
            batch_type = batches(_dense_rows(own, np.arange(0)), 1).element_type
            return LazySequence(batch_type, functools.partial(_dense_rows, own), numbers)
        order = numbers.rows.order
        orders = [slice(None)] * epochs if order is None else order.reshape(epochs, count)
        passes = [
            _slices(containers.map_structure(operator.itemgetter(rows), own)).batch(batch_size)
            for rows in orders
        ]
        passes = passes or [_slices(own).batch(batch_size).take(0)]
        return _dense(functools.reduce(lambda first, second: first.concatenate(second), passes))

    def sequence_for_client(self, client_id: str) -> Any:
        if self._is_small:
            return super().sequence_for_client(client_id)
        if self._gives_datasets:
            return self.create_tf_dataset_for_client(client_id)
        own = self._rows_for(client_id)
        row = functools.partial(_dense_row, own)
        return LazySequence(self._element_type(), row, range(row_count(own)))

    @property
    def _gives_datasets(self) -> bool:
        return self._is_for_tensorflow or bool(sys.modules.get("tensorflow"))

    @property
    def _is_small(self) -> bool:
        matrices = filter(is_sparse, containers.flatten(self._columns))
        size: int = sum(math.prod(x.shape) * x.dtype.itemsize for x in matrices)
        return size <= _MOST_DENSE_BYTES

    def _open(self, client_id: str) -> Any:
        return _dense(_slices(self._rows_for(client_id)))

    def _open_in_graph(self, client_id: Any) -> Any:
        import tensorflow as tf

        offsets, position = self._offsets, self._lookup.position(client_id)
        start, size = tf.gather(offsets, position), tf.gather(np.diff(offsets), position)
        return _dense(_slices(self._between(0, offsets[-1])).skip(start).take(size))


def _dense_rows(arrays: Any, rows: Array) -> Any:
    return containers.map_structure(lambda column: densified(column[rows]), arrays)


def _dense_row(arrays: Any, row: int) -> Any:
    return containers.map_structure(lambda column: densified(column[row : row + 1])[0], arrays)


def _slices(arrays: Any) -> Any:
    import tensorflow as tf

    def tensor(matrix: Any) -> Any:
        entries = matrix.tocoo(copy=True)
        entries.sum_duplicates()  # It also sorts them, as TensorFlow needs.
        indices = np.stack([entries.row, entries.col], 1).astype(np.int64)
        return tf.SparseTensor(indices, entries.data, entries.shape)

    return slices_of(containers.map_structure(lambda x: tensor(x) if is_sparse(x) else x, arrays))


def _dense(dataset: Any) -> Any:
    import tensorflow as tf

    def dense(part: Any, spec: Any) -> Any:
        if not isinstance(part, tf.SparseTensor):
            return part
        return tf.ensure_shape(tf.sparse.to_dense(part, validate_indices=False), spec.shape)

    specs = dataset.element_spec

    def element(*parts: Any) -> Any:
        whole = tf.nest.pack_sequence_as(specs, tf.nest.flatten(parts))
        return tf.nest.map_structure(dense, whole, specs)

    return dataset.map(tf.autograph.experimental.do_not_convert(element))
