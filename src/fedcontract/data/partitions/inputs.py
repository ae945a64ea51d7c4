"""Converting each input that `partition` accepts to arrays with a row for each example."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract.data.batching import to_columns
from fedcontract.data.in_memory import ArrayClientData, RowClientData
from fedcontract.data.partitions import frames, torch_datasets
from fedcontract.data.partitions.sparse_rows import SparseClientData, is_sparse
from fedcontract.data.tables.clients import Table
from fedcontract.data.tables.columns import Column
from fedcontract.types import containers
from fedcontract.types.parts import Array
from fedcontract.types.pytorch import is_torch
from fedcontract.types.source import type_error


@attrs.frozen(eq=False)
class Input:
    """The examples to partition, all still held by one client.

    If the labels are codes for class names, `names` has the class name of each example.
    """

    whole: RowClientData
    folder_classes: tuple[str, ...] = ()
    names: Array | None = None
    classes: Sequence[str] | None = None


def has_no_order(data: Any) -> bool:
    """Whether the examples lack fixed positions, so that no array of labels can match them."""
    is_stream = hasattr(data, "element_spec") or is_torch(data, "IterableDataset")
    return is_stream or isinstance(data, str | os.PathLike)


def read(data: Any, batched: bool | None, folder_options: Mapping[str, Any]) -> Input:
    """Convert any data that `partition` accepts to an `Input`."""
    if is_torch(data, "DataLoader"):
        raise type_error("Expected a Dataset but got a DataLoader.", "Pass its dataset.")
    if is_torch(data, "Dataset"):
        arrays = torch_datasets.to_arrays(data, batched)
        return Input(ArrayClientData(arrays), torch_datasets.folder_classes(data))
    if frames.is_pandas(data, "DataFrame"):
        return Input(Table({name: Column(x) for name, x in frames.arrays_of(data).items()}))
    if not has_no_order(data):
        arrays = to_arrays(data)
        if any(map(is_sparse, containers.flatten(arrays))):
            return Input(SparseClientData(arrays))
        kind = frames.FrameClientData if _has_frame(data) else ArrayClientData
        return Input(kind(arrays))

    from fedcontract.data.partitions import image_folders, tf_datasets

    if isinstance(data, str | os.PathLike):
        data = image_folders.open_folder(data, folder_options)
    if not hasattr(data, "file_paths"):
        arrays = tf_datasets.to_arrays(data, batched)
        return Input(ArrayClientData(arrays), tf_datasets.folder_classes(data))
    images = image_folders.images_of(data)
    if (classes := images.class_names) is None:
        return Input(images)
    codes = image_folders.codes_of(images._columns[1], classes)
    return Input(images, names=np.array(classes)[codes.astype(np.int64)], classes=classes)


def _has_frame(data: Any) -> bool:
    members = (member for _, member in _fields(data) or ())
    return frames.is_pandas(data, "DataFrame") or any(map(_has_frame, members))


def _fields(data: Any) -> list[containers.Field] | None:
    """A container's members, or None for a list of numbers or a sparse matrix, which are arrays."""
    is_numbers = isinstance(data, list) and all(getattr(x, "shape", ()) == () for x in data)
    return None if is_numbers or is_sparse(data) else containers.fields_of(data)


def to_arrays(data: Any) -> Any:
    """As `to_columns`, but a DataFrame becomes a dict, and a sparse matrix stays sparse."""
    if frames.is_pandas(data, "DataFrame"):
        return frames.arrays_of(data)
    if frames.is_pandas(data, "Series"):
        return frames.values_of(data, data.name)
    if is_sparse(data):
        if data.ndim > 2:
            raise type_error(f"A sparse array has the shape {data.shape}.", "Reshape it to rows.")
        return data.tocsr() if data.ndim == 2 else data.toarray()
    if (fields := _fields(data)) is None:
        return to_columns(data)
    return containers.with_members(data, [to_arrays(member) for _, member in fields])
