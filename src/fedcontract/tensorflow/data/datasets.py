"""`tf.data` datasets as sequences.

In a stored graph, a sequence is a dataset whose components are the parts of its element type, in
order. `tf.data` sorts the keys of dicts, so a user's dataset may hold them in another order.
"""

from __future__ import annotations

import collections
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import tensorflow as tf

from fedcontract.ir.failures import BrokenElements, LeafError
from fedcontract.tensorflow.data import pipelines, read_ahead
from fedcontract.tensorflow.errors import leaf_error
from fedcontract.tensorflow.specs import spec_of, to_numpy
from fedcontract.types import containers
from fedcontract.types.algebra import SequenceType, StructType, TensorType, Type, to_type
from fedcontract.types.mismatch import mismatch
from fedcontract.types.parts import Array, Elements, Listed, Rows, part_types, tensor_types
from fedcontract.types.values import column_order, converts, to_batch


@attrs.frozen
class Reading:
    """How a dataset's components, which have `specs`, become the parts of an element."""

    specs: tuple[tf.TensorSpec, ...]
    order: tuple[int, ...]
    parts: tuple[TensorType, ...]

    def parts_of(self, element: Any) -> list[tf.Tensor]:
        """The parts of one of the dataset's elements, in a graph."""
        components = tf.nest.flatten(element)
        pairs = zip(self.order, self.parts, strict=True)
        return [_cast(components[index], spec_of(part).dtype) for index, part in pairs]

    def is_direct(self) -> bool:
        """Whether the components are the parts already."""
        same_dtypes = [spec_of(x).dtype for x in self.parts] == [x.dtype for x in self.specs]
        return same_dtypes and self.order == tuple(range(len(self.order)))


@attrs.frozen(eq=False)
class DatasetElements(Elements):
    """A dataset, which is read only when its elements are needed."""

    dataset: tf.data.Dataset
    reading: Reading
    # The same batches as views of the dataset's tensors, if its pipeline is that plain.
    rows: Rows | None = None

    def __iter__(self) -> Iterator[Sequence[Array]]:
        pairs = list(zip(self.reading.order, self.reading.parts, strict=True))
        try:
            for element in pipelines.lean(self.dataset):
                components = tf.nest.flatten(element)
                yield [to_batch(to_numpy(components[index]), part) for index, part in pairs]
        except tf.errors.OpError as error:
            raise leaf_error(error) from error

    def shuffles(self) -> set[object]:
        return set() if self.rows else set(pipelines.seeded_shuffles(self.dataset))

    @staticmethod
    def read_together(sequences: Sequence[Elements]) -> Sequence[Elements]:
        return _read_ahead(sequences, only_if_cheaper=True)

    def __reduce__(self) -> tuple[Any, ...]:
        # As rows, the batches run there as they would here, and so give the same bits.
        held = self.rows or _read_ahead([self], only_if_cheaper=False)[0]
        if isinstance(held, Rows | Listed):
            return type(held), attrs.astuple(held, recurse=False)
        # Its graph would not do: a copy shuffles alike each time, and cannot call Python.
        if self.dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
            problem = "An endless dataset cannot go to another process. End it with take."
            return BrokenElements, (problem,)
        try:
            return Listed, (list(self),)
        except (LeafError, TypeError) as error:
            return BrokenElements, (str(error),)


_adopted: weakref.WeakKeyDictionary[Any, tuple[SequenceType, Reading, Rows | None]]
_adopted = weakref.WeakKeyDictionary()


def adopt(dataset: Any, expected: SequenceType, where: str = "") -> DatasetElements:
    """A user's dataset as a sequence of the expected type."""
    if not isinstance(dataset, tf.data.Dataset):
        raise mismatch(expected, type(dataset).__name__, where, "Pass the dataset itself.")
    if not tf.executing_eagerly():  # In a trace, its tensors may have no values yet.
        return DatasetElements(dataset, _reading(dataset.element_spec, expected, where))
    # The datasets from one trace are all read in the same way.
    known = _adopted.get(owner := getattr(dataset, "traced_by", dataset))
    if known is None or known[0] != expected:
        reading = _reading(dataset.element_spec, expected, where)
        known = _adopted[owner] = expected, reading, _rows(dataset, reading)
    return DatasetElements(dataset, *known[1:])


def _reading(structure: Any, expected: SequenceType, where: str) -> Reading:
    order = column_order(expected, to_type(structure), where)
    specs = tuple(tf.nest.flatten(structure))
    positions = containers.flatten(tf.nest.pack_sequence_as(structure, list(range(len(specs)))))
    parts = tuple(tensor_types(expected.element))
    return Reading(specs, tuple(positions[index] for index in order), parts)


def _rows(dataset: tf.data.Dataset, reading: Reading) -> Rows | None:
    if (rows := pipelines.as_rows(dataset)) is None:
        return None
    columns = [rows.columns[index] for index in reading.order]
    if any(x.dtype != part.dtype for x, part in zip(columns, reading.parts, strict=True)):
        return None
    return attrs.evolve(rows, columns=columns)


def _read_ahead(sequences: Sequence[Any], *, only_if_cheaper: bool) -> Sequence[Elements]:
    """One pass over each sequence, or else the sequence itself. All are read in one call."""
    reading = sequences[0].reading
    if not all(isinstance(x, DatasetElements) and x.reading == reading for x in sequences):
        return sequences
    datasets = [sequence.dataset for sequence in sequences]
    found = read_ahead.read(datasets, reading.specs, only_if_cheaper=only_if_cheaper)
    return sequences if found is None else list(map(_in_place_of, sequences, found))


def _in_place_of(sequence: DatasetElements, batches: Rows | Listed | None) -> Elements:
    try:
        return sequence if batches is None else _in_parts(batches, sequence.reading)
    except TypeError:  # It comes up again where its client is named.
        return sequence


def _in_parts(batches: Rows | Listed, reading: Reading) -> Rows | Listed:
    def parts(components: Sequence[Array]) -> list[Array]:
        pairs = (
            (components[at], x.dtype) for at, x in zip(reading.order, reading.parts, strict=True)
        )
        return [
            x if x.dtype == dtype else to_batch(x, TensorType(dtype, None)) for x, dtype in pairs
        ]

    if isinstance(batches, Listed):
        return Listed(list(map(parts, batches)))
    return attrs.evolve(batches, columns=parts(batches.columns))


def to_variant(dataset: tf.data.Dataset, reading: Reading) -> tf.Tensor:
    """The tensor that stands for a dataset in a stored graph."""
    if not reading.is_direct():
        dataset = dataset.map(unconverted(lambda *element: tuple(reading.parts_of(element))))
    return tf.data.experimental.to_variant(dataset)


def from_variant(variant: tf.Tensor, sequence: SequenceType) -> tf.data.Dataset:
    """The dataset that a variant tensor stands for, with its elements in their containers."""
    specs = tuple(spec_of(part) for part in part_types(sequence.element))
    positions = _element(sequence.element, iter(range(len(specs))))
    if tf.nest.flatten(positions) == list(range(len(specs))):
        return tf.data.experimental.from_variant(variant, _element(sequence.element, iter(specs)))
    flat = tf.data.experimental.from_variant(variant, specs)
    return flat.map(unconverted(lambda *parts: _element(sequence.element, iter(parts))))


def direct_reading(sequence: SequenceType) -> Reading:
    """How to read a dataset that a stored graph has made."""
    parts = tuple(tensor_types(sequence.element))
    return Reading(tuple(map(spec_of, parts)), tuple(range(len(parts))), parts)


def unconverted(function: Any) -> Any:
    """Keep AutoGraph, which `tf.data` applies unasked, away from one of the library's functions."""
    return tf.autograph.experimental.do_not_convert(function)


def _element(element: Type, parts: Iterator[Any]) -> Any:
    """An element in the nearest containers that `tf.data` supports."""
    if not isinstance(element, StructType):
        return next(parts)
    members, container = [_element(member, parts) for member in element], element.python_container
    names = [name for name in element.field_names if name is not None]
    if len(names) < len(element) or not names:
        return tuple(members)
    if container is None:
        container = collections.OrderedDict
    elif not issubclass(container, Mapping | tuple):
        container = _named_tuple(container.__name__, names)
    return containers.build(container, names, members)


def _named_tuple(name: str, fields: Sequence[str]) -> type:
    return collections.namedtuple(name, fields, rename=True)


def _cast(tensor: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    if tensor.dtype == dtype:
        return tensor
    cast = tf.cast(tensor, dtype)
    message = f"The dataset holds a number outside the range of {dtype.name}."
    if not converts(*(np.dtype(x.as_numpy_dtype) for x in (tensor.dtype, dtype))):
        if dtype.is_floating:
            kept = tf.math.is_finite(cast)
        else:
            kept = tf.equal(tf.cast(cast, tensor.dtype), tensor)
        if dtype.is_integer:  # A cast from beyond its range may give anything, even the number.
            wide = tf.cast(tensor, tf.float64)
            kept &= (wide >= float(dtype.min)) & (wide < float(int(dtype.max) + 1))
        message = f"The dataset holds a number that {dtype.name} cannot hold."
    elif dtype.is_integer:
        kept = tf.equal(tf.cast(cast, tensor.dtype), tensor) & tf.equal(cast < 0, tensor < 0)
    else:
        kept = tf.equal(tf.math.is_inf(tf.abs(cast)), tf.math.is_inf(tf.abs(tensor)))
    with tf.control_dependencies(
        [tf.raw_ops.Assert(condition=tf.reduce_all(kept), data=[message])]
    ):
        return tf.identity(cast)
