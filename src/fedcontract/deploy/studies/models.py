"""A study's weights after each round. A weight that never changes is stored once."""

from __future__ import annotations

import contextlib
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from fedcontract.fingerprints.arrays import content_hash
from fedcontract.safe_files import replacing
from fedcontract.types import containers, npy
from fedcontract.types.parts import Array


class ModelWriter:
    """Adds to a folder of models. Round 0 has every weight, and a later round those that differ.

    `size` is the bytes of all the models.
    """

    def __init__(self, folder: Path, keep_every: int) -> None:
        self._folder, self._keep_every = folder, keep_every
        self._first: list[str] = []
        self.size = sum(path.stat().st_size for path in folder.glob("*.npz"))

    def write(self, number: int, weights: Any) -> None:
        """Store a round's model, in the place of any that the round had before."""
        arrays = dict(enumerate(map(np.asarray, containers.flatten(weights))))
        if number:
            self._first = self._first or list(map(content_hash, read_model(self._folder, 0)))
            arrays = {at: x for at, x in arrays.items() if content_hash(x) != self._first[at]}
        path = _path(self._folder, number)
        before = _size(path)
        with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
            for at, array in arrays.items():
                with archive.open(_entry(at), "w", force_zip64=True) as entry:
                    npy.write(entry, array)
        self.size += _size(path) - before

    def drop_before(self, number: int) -> None:
        """Delete the model of the round before, if it was only kept for being the last."""
        if number and (number - 1) % self._keep_every:
            path = _path(self._folder, number - 1)
            size = _size(path)
            with contextlib.suppress(OSError):  # On Windows, a fetch may have it open.
                path.unlink()
                self.size -= size


def read_model(folder: Path, number: int) -> list[Array]:
    """A round's weights, in order. A damaged file is a `ValueError`."""
    try:
        with (
            zipfile.ZipFile(_path(folder, number)) as own,
            zipfile.ZipFile(_path(folder, 0)) as first,
        ):
            changed = set(own.namelist())
            names = map(_entry, range(len(first.namelist())))
            return [npy.view_of((own if x in changed else first).read(x)) for x in names]
    except (zipfile.BadZipFile, EOFError, KeyError, RuntimeError, ValueError) as error:
        raise ValueError(f"The stored model of round {number} is damaged: {error}") from error


def _path(folder: Path, number: int) -> Path:
    return folder / f"round-{number:06}.npz"


def _entry(position: int) -> str:
    return f"arr_{position}.npy"


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
