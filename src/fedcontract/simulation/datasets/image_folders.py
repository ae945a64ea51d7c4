"""Clients that hold the paths of images, and load them only when they are read."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from fedcontract.simulation.datasets.client_data import BuiltInClientData, ClientData
from fedcontract.simulation.datasets.in_memory import ArrayClientData
from fedcontract.simulation.datasets.tf_datasets import stages, to_arrays
from fedcontract.types.source import explain


def open_folder(folder: str | os.PathLike[str], options: Mapping[str, Any]) -> Any:
    """Keras's dataset of a folder that has a subfolder for each class."""
    import keras

    return keras.utils.image_dataset_from_directory(
        os.fspath(folder), **{"shuffle": False, "verbose": False, **options}
    )


def files_and_loader(dataset: Any) -> tuple[Any, Callable[..., Any]]:
    """The paths (and labels) that Keras's dataset of images starts from, and how it loads one.

    Keras keeps neither the labels nor the options for resizing, except in the pipeline itself.
    """
    loading = [stage for stage in stages(dataset) if hasattr(stage, "_map_func")]
    if len(loading) != 1:
        problem = "This dataset has file_paths, but not the pipeline that Keras makes for images."
        raise ValueError(explain(problem, "Pass the folder's path."))
    files = to_arrays(loading[0]._inputs()[0], batched=False)
    # In the order of their paths, files are dealt alike wherever the folder is.
    order = np.argsort(tf.nest.flatten(files)[0])
    return tf.nest.map_structure(lambda array: array[order], files), loading[0]._map_func.function


class ImageClientData(BuiltInClientData):
    """The clients of `files`, with `load` applied to each element."""

    def __init__(self, files: ArrayClientData, load: Callable[..., Any]) -> None:
        super().__init__(files.client_ids)
        self._files, self._load = files, load

    def batches_for_client(
        self, client_id: str, batch_size: int, *, epochs: int = 1, shuffle_seed: int | None = None
    ) -> Any:
        # Paths are shuffled, not images, so that memory holds a batch and not the client's all.
        paths = ClientData.batches_for_client(
            self._files, client_id, batch_size, epochs=epochs, shuffle_seed=shuffle_seed
        )
        return paths.flat_map(
            tf.autograph.experimental.do_not_convert(
                lambda *batch: (
                    tf.data.Dataset.from_tensor_slices(batch).map(self._load).batch(batch_size)
                )
            )
        )

    def _open(self, client_id: str) -> Any:
        return self._files._open(client_id).map(self._load)

    def _open_in_graph(self, client_id: Any) -> Any:
        return self._files._open_in_graph(client_id).map(self._load)
