"""Reading a `tf.data.Dataset` into arrays."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from fedcontract.types.parts import Array
from fedcontract.types.source import explain, type_error

_READ_AT_ONCE = 1024


def to_arrays(dataset: Any, batched: bool | None) -> Any:
    """Every example, from one pass, in an order that does not depend on the dataset's own.

    So a dataset that reshuffles gives the same arrays each time.
    """
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ValueError(explain("The dataset never ends.", "Partition it before repeat()."))
    if not all(isinstance(spec, tf.TensorSpec) for spec in tf.nest.flatten(dataset.element_spec)):
        raise type_error(f"Expected a dataset of dense tensors but got {dataset.element_spec}.")
    if not (_is_batched(dataset) if batched is None else batched):
        dataset = dataset.batch(_READ_AT_ONCE)
    parts = list(dataset.as_numpy_iterator())
    if not parts:
        raise ValueError(explain("The dataset is empty."))
    arrays = tf.nest.map_structure(_joined, *parts)
    digests = [_digest(row) for row in zip(*tf.nest.flatten(arrays), strict=True)]
    order = np.argsort(np.array(digests))
    return tf.nest.map_structure(lambda array: array[order], arrays)


def stages(dataset: Any) -> Iterator[Any]:
    """A pipeline's datasets, from the last back to the first."""
    yield dataset
    for source in dataset._inputs()[:1]:
        yield from stages(source)


def _is_batched(dataset: Any) -> bool:
    shapes = [spec.shape for spec in tf.nest.flatten(dataset.element_spec)]
    if any(shape.rank == 0 for shape in shapes):
        return False
    sizes = {shape[0] if shape.rank else None for shape in shapes}
    if len(sizes) > 1:
        return False
    # With drop_remainder, a batch looks like one large example: only the pipeline tells.
    for stage in stages(dataset):
        if "batch" in (name := type(stage).__name__.lower()):
            return "unbatch" not in name
    if sizes == {None}:
        problem = f"Elements of the shapes {shapes} may be batches or single examples."
        raise ValueError(explain(problem, "Pass batched=True or batched=False."))
    return False


def _joined(*parts: Array) -> Array:
    if not np.ndim(parts[0]):
        raise ValueError(explain("batched is True, but the dataset's elements hold scalars."))
    if len(shapes := {part.shape[1:] for part in parts}) > 1:
        problem = f"The examples differ in shape: {sorted(shapes)[:3]}."
        raise ValueError(explain(problem, "Pad them to one shape."))
    return np.concatenate(parts)


def _digest(row: tuple[Any, ...]) -> bytes:
    digest = hashlib.sha256()
    for value in row:
        plain = isinstance(value, np.ndarray | np.generic) and value.dtype != object
        digest.update(
            value.tobytes() if plain else repr(np.asarray(value, object).tolist()).encode()
        )
    return digest.digest()
