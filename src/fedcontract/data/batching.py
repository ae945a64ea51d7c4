"""Cutting arrays into batches without copying them."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedcontract.types import containers
from fedcontract.types.algebra import SequenceType, TensorType, Type, to_type
from fedcontract.types.parts import Array, Batches, Examples, Rows, tensor_types
from fedcontract.types.pytorch import from_tensor, is_torch, is_torch_tensor, tensors_in
from fedcontract.types.source import explain, type_error
from fedcontract.types.values import to_array


def batches(
    arrays: Any, batch_size: int, *, epochs: int = 1, shuffle_seed: int | None = None
) -> Any:
    """A client's examples as a sequence of batches, with none of the cost of `tf.data`.

    `arrays` is an array with a row for each example, or a tuple, dict or record of them. They are
    not copied. The last batch of each epoch may be smaller. With a `shuffle_seed`, each epoch has
    an order of its own.

    `arrays` may also be PyTorch tensors, or a PyTorch `Dataset`, which is read batch by batch.

    >>> [batch.tolist() for batch in fc.simulation.batches(np.arange(3), 2, epochs=2)]
    [[0, 1], [2], [0, 1], [2]]
    """
    check_batching(batch_size, epochs)
    if is_torch(arrays, "DataLoader"):
        raise type_error("A DataLoader is in batches already.", "Use it as it is.")
    tensors = tensors_in(arrays)
    if tensors is None and is_torch(arrays, "Dataset"):
        return _loader(arrays, batch_size, epochs, shuffle_seed)
    structure = to_columns(tensors or arrays)
    columns, count = containers.flatten(structure), row_count(structure)
    starts = np.arange(0, count, batch_size, dtype=np.int64)
    bounds = np.tile(np.stack([starts, np.minimum(starts + batch_size, count)], 1), (epochs, 1, 1))
    order = None
    if shuffle_seed is not None:
        rows = np.tile(np.arange(count, dtype=np.int64), (epochs, 1))
        order = np.random.default_rng(shuffle_seed).permuted(rows, axis=1).reshape(-1)
        bounds += count * np.arange(epochs).reshape(-1, 1, 1)
    element = containers.map_structure(
        lambda x: TensorType(x.dtype, (None, *x.shape[1:])), structure
    )
    return Batches(to_type(element), Rows(columns, order, bounds.reshape(-1, 2), batch_size))


def _loader(dataset: Any, batch_size: int, epochs: int, shuffle_seed: int | None) -> Any:
    from fedcontract.torch import datasets

    if is_torch(dataset, "IterableDataset"):
        if shuffle_seed is not None:
            problem = "An IterableDataset decides its own order, and cannot be shuffled."
            raise type_error(problem, "Leave out shuffle_seed.")
        return datasets.stream_in_batches(dataset, batch_size, epochs)
    rows = np.arange(example_count(dataset))
    positions = batches(rows, batch_size, epochs=epochs, shuffle_seed=shuffle_seed)
    return datasets.in_batches(dataset, positions)


def example_count(dataset: Any) -> int:
    """The length of a PyTorch `Dataset` that is read by index."""
    if not hasattr(dataset, "__len__"):
        raise type_error(f"{type(dataset).__name__} has no length.", "Give it __len__.")
    return len(dataset)


def are_examples(data: Any) -> bool:
    """Whether this is what `batches` takes, and not a sequence of batches."""
    if is_torch(data, "Dataset") or hasattr(data, "shape"):
        return True
    fields = containers.fields_of(data) if isinstance(data, tuple | Mapping) else None
    return any(name is not None or hasattr(member, "shape") for name, member in fields or ())


def check_batching(batch_size: int, epochs: int) -> None:
    """Refuse a batch size below 1, or a negative number of epochs."""
    if operator.index(batch_size) < 1 or operator.index(epochs) < 0:
        problem = f"batch_size is {batch_size} and epochs is {epochs}."
        raise ValueError(explain(problem, "A batch needs a row, and epochs cannot be negative."))


def row_count(arrays: Any, name: str = "The arrays") -> int:
    """The number of examples in containers of arrays, each of which has a row for every one."""
    shapes = [array.shape for array in containers.flatten(arrays)]
    if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
        problem = f"{name} have the shapes {shapes}."
        raise ValueError(explain(problem, "Each needs one row for each example."))
    return int(shapes[0][0])


def rows_of(arrays: Any) -> Examples:
    """Each example of containers of arrays, in containers like them. Nothing is copied."""
    return Examples(arrays, row_count(arrays))


def as_member(arrays: Any, declared: Type, batch_size: int, shuffle_seed: int | None) -> Any:
    """A client's examples as a type takes them: one by one, in batches, or as whole arrays."""
    if not isinstance(declared, SequenceType):
        return arrays
    column, wanted = containers.flatten(arrays)[0], tensor_types(declared.element)[0]
    if wanted.shape is not None and len(wanted.shape) == column.ndim - 1:
        return rows_of(arrays)
    return batches(arrays, batch_size, shuffle_seed=shuffle_seed)


def to_columns(arrays: Any) -> Any:
    """The same containers with an array for each leaf. A list of numbers is one array."""
    fields = containers.fields_of(arrays)
    if fields is None or (isinstance(arrays, list) and not _holds_arrays(arrays)):
        return _column(arrays)
    return containers.with_members(arrays, [to_columns(member) for _, member in fields])


def _holds_arrays(items: list[Any]) -> bool:
    return any(getattr(leaf, "shape", ()) != () for leaf in containers.flatten(items))


def _column(values: Any) -> Array:
    if isinstance(values, list) and values and is_torch_tensor(values[0]):
        values = list(map(from_tensor, values))
    array = np.asarray(from_tensor(values))
    if array.dtype.kind in "OSUT":
        return to_array(values, TensorType(np.str_, None), "among the arrays of batches")
    return array
