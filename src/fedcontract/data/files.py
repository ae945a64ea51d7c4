"""Clients that have one file each."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fedcontract.data.client_data import BuiltInClientData, checked_function
from fedcontract.types.source import explain

PathLike = str | os.PathLike[str]


class FilePerUserClientData(BuiltInClientData):
    """Clients from a folder of `<client>.tfrecord`, or from a dict of ids and paths.

    `dataset_fn` makes a dataset from a path. Without it, the elements are a TFRecord file's
    records, as strings.
    """

    def __init__(
        self,
        client_ids_to_files: PathLike | Mapping[str, PathLike],
        dataset_fn: Callable[[Any], Any] | None = None,
    ) -> None:
        self._dataset_fn = None if dataset_fn is None else checked_function(dataset_fn)
        self._prefers_plain_ids = dataset_fn is not None
        if isinstance(client_ids_to_files, Mapping):
            files = client_ids_to_files
        else:
            files = _by_stem(Path(client_ids_to_files), ".tfrecord")
        super().__init__(sorted(files))
        self._paths = [os.fspath(files[client]) for client in self.client_ids]

    @classmethod
    def create_from_dir(
        cls, path: PathLike, create_tf_dataset_fn: Callable[[Any], Any] | None = None
    ) -> FilePerUserClientData:
        """A client for each file in a folder, whose id is the file's name without its suffix."""
        return cls(_by_stem(Path(path), None), create_tf_dataset_fn)

    def _open(self, client_id: str) -> Any:
        return self._read(self._paths[self._positions[client_id]])

    def _open_in_graph(self, client_id: Any) -> Any:
        return self._read(self._path_tensor[self._lookup.position(client_id)])

    def _read(self, path: Any) -> Any:
        from fedcontract.data.pipelines import checked_dataset

        read = self._dataset_fn or self._read_records
        return checked_dataset(read(path), read)

    @functools.cached_property
    def _read_records(self) -> Callable[[Any], Any]:
        import tensorflow as tf

        from fedcontract.data.pipelines import TracedOnce

        return TracedOnce(tf.data.TFRecordDataset, tf.TensorSpec([], tf.string))

    @functools.cached_property
    def _path_tensor(self) -> Any:
        import tensorflow as tf

        with tf.init_scope():
            return tf.constant(self._paths, tf.string)


def _by_stem(folder: Path, suffix: str | None) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for path in sorted(folder.expanduser().resolve().iterdir()):
        # Hidden files are the system's: macOS puts a `._name` beside each file that it copies.
        if path.is_file() and not path.name.startswith(".") and suffix in (None, path.suffix):
            if files.setdefault(path.stem, path) != path:
                problem = f"{files[path.stem]} and {path} would both be the client {path.stem!r}."
                raise ValueError(explain(problem, "Pass a dict of ids and paths."))
    if not files:
        problem = f"{folder} holds no file named <client>{suffix or ''}."
        raise ValueError(explain(problem, "For other names, pass a dict of ids and paths."))
    return files
