"""Reading a PyTorch `Dataset` into arrays, without importing PyTorch."""

from __future__ import annotations

from typing import Any

import numpy as np

from fedcontract.data.batching import example_count, to_columns
from fedcontract.data.partitions.joining import in_order_of_content, joined
from fedcontract.types import containers
from fedcontract.types.pytorch import is_torch


def to_arrays(dataset: Any, batched: bool | None) -> Any:
    """All examples as arrays: in the order of their indices, or for a stream, of their content."""
    is_stream = is_torch(dataset, "IterableDataset")
    items = dataset if is_stream else (dataset[index] for index in range(example_count(dataset)))

    def rows(array: Any) -> Any:  # A copy, since a dataset may write each item into one buffer.
        return np.array(array if batched else array[None])

    parts = [containers.map_structure(rows, to_columns(item)) for item in items]
    return in_order_of_content(joined(parts)) if is_stream else joined(parts)


def folder_classes(dataset: Any) -> tuple[str, ...]:
    """The class names behind the labels, if the dataset has torchvision's `class_to_idx`."""
    while is_torch(dataset, "Subset"):
        dataset = dataset.dataset
    is_as_found = hasattr(dataset, "class_to_idx") and not getattr(dataset, "target_transform", 0)
    return tuple(sorted(dataset.class_to_idx, key=dataset.class_to_idx.get)) if is_as_found else ()
