"""Reading a `tf.data.Dataset` into arrays."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from fedcontract.data.partitions.joining import in_order_of_content, joined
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
    return in_order_of_content(joined(list(dataset.as_numpy_iterator())), tf.nest.flatten)


def folder_classes(dataset: Any) -> tuple[str, ...]:
    """The class names behind the labels, if the pipeline starts from a Keras image folder."""
    names = next((x.class_names for x in stages(dataset) if hasattr(x, "class_names")), None)
    return tuple(names or ())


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
    if "batch" not in type(dataset.batch(1)).__name__.lower():
        problem = "With this version of TensorFlow, a pipeline does not tell whether it is batched."
        raise ValueError(explain(problem, "Pass batched=True or batched=False."))
    for stage in stages(dataset):
        if "batch" in (name := type(stage).__name__.lower()):
            return "unbatch" not in name
    if sizes == {None}:
        problem = f"Elements of the shapes {shapes} may be batches or single examples."
        raise ValueError(explain(problem, "Pass batched=True or batched=False."))
    return False
