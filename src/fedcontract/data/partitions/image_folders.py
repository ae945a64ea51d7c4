"""Clients that hold the paths of images, and load them only when they are read."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from fedcontract.data.in_memory import RowClientData
from fedcontract.data.partitions.tf_datasets import stages, to_arrays
from fedcontract.data.pipelines import in_batches
from fedcontract.types.parts import Array
from fedcontract.types.source import explain, type_error


def open_folder(folder: str | os.PathLike[str], options: Mapping[str, Any]) -> Any:
    """Keras's dataset of a folder that has a subfolder for each class."""
    import keras

    return keras.utils.image_dataset_from_directory(
        os.fspath(folder), **{"shuffle": False, "verbose": False, **options}
    )


def images_of(dataset: Any) -> ImageClientData:
    """The paths and labels behind Keras's dataset of images, with its function that loads one.

    Keras keeps neither the labels nor the options for resizing, except in the pipeline itself.
    """
    loading = [stage for stage in stages(dataset) if hasattr(stage, "_map_func")]
    if len(loading) != 1:
        problem = "This dataset has file_paths, but not the pipeline that Keras makes for images."
        raise ValueError(explain(problem, "Pass the folder's path."))
    files = to_arrays(loading[0]._inputs()[0], batched=False)
    # In the order of their paths, files are dealt alike wherever the folder is.
    order = np.argsort(tf.nest.flatten(files)[0])
    files = tf.nest.map_structure(lambda array: array[order], files)
    load = loading[0]._map_func.function
    if not isinstance(files, tuple):
        return ImageClientData(files, load, None)
    # Keras's function takes only labels of this folder's shape, which another coding may change.
    any_label = files[1][0]
    labelled = tf.autograph.experimental.do_not_convert(
        lambda path, label: (load(path, tf.constant(any_label))[0], label)
    )
    return ImageClientData(files, labelled, _class_names(dataset.class_names, files))


def _class_names(names: Sequence[str] | None, files: tuple[Array, ...]) -> tuple[str, ...] | None:
    """The subfolder for which each label stands, or None if the labels came from elsewhere."""
    if not names:
        return None
    name_of = dict(enumerate(names))
    pairs = zip(files[0], codes_of(files[1], names), strict=True)
    is_by_folder = all(name_of.get(code) in Path(os.fsdecode(path)).parts for path, code in pairs)
    return tuple(names) if is_by_folder else None


def codes_of(labels: Array, names: Sequence[str]) -> Array:
    """The position of each example's class, in any of Keras's modes for labels."""
    is_one_hot = labels.shape[1:] == (len(names),)
    codes: Array = labels.argmax(1) if is_one_hot else labels.reshape(len(labels), -1)[:, 0]
    return codes


class ImageClientData(RowClientData):
    """Clients that hold rows of `files`, whose elements are what `load` makes of each row.

    `class_names` has the subfolder for which each label stands, or is None.
    """

    def __init__(
        self,
        files: Any,
        load: Callable[..., Any],
        class_names: tuple[str, ...] | None,
        like: ImageClientData | None = None,
    ) -> None:
        super().__init__(files, like)
        self._load, self.class_names = load, class_names
        # `matched` asks this, since the class cannot be imported without TensorFlow.
        self._is_coded_by_folder = class_names is not None

    def coded_like(self, other: ImageClientData) -> ImageClientData:
        """These images with the labels that another folder gives their classes, matched by name.

        They are also dealt as `other` is, if its scheme and seed are theirs. A class that it
        lacks raises a `ValueError`.
        """
        own, names = self.class_names, getattr(other, "class_names", None)
        if own is None or names is None:
            problem = f"Expected two sets with class_names but got {self!r} and {other!r:.100}."
            raise type_error(problem, "Partition folders that have a subfolder for each class.")
        if own == names:
            return self
        files = self._dealt_like(other)
        paths, labels = files._columns
        before = codes_of(labels, own).astype(np.int64)
        codes = np.array([names.index(name) if name in names else -1 for name in own])[before]
        held = slice(None) if files._order is None else files._order
        for code in np.intersect1d(before[held], before[codes < 0]):
            problem = f"The class {own[code]!r} is not among {names!r:.300}."
            raise ValueError(explain(problem, "Remove that subfolder, or correct its name."))
        if labels.shape[1:] == (len(own),):
            codes = codes[:, None] == np.arange(len(names))
        else:
            codes = codes.reshape(labels.shape)
        return ImageClientData((paths, codes.astype(labels.dtype)), self._load, names, like=files)

    def batches_for_client(
        self, client_id: str, batch_size: int, *, epochs: int = 1, shuffle_seed: int | None = None
    ) -> Any:
        # Paths are shuffled, not images, so that memory holds a batch and not the client's all.
        paths = in_batches(super()._open(client_id), batch_size, epochs, shuffle_seed)
        return paths.flat_map(
            tf.autograph.experimental.do_not_convert(
                lambda *batch: (
                    tf.data.Dataset.from_tensor_slices(batch).map(self._load).batch(batch_size)
                )
            )
        )

    def _open(self, client_id: str) -> Any:
        return super()._open(client_id).map(self._load)

    def _open_in_graph(self, client_id: Any) -> Any:
        return super()._open_in_graph(client_id).map(self._load)
