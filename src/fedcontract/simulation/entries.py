"""A state as entries of a checkpoint's archive, one for each tensor."""

from __future__ import annotations

import io
import logging
import urllib.parse
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from fedcontract.executors.arguments import Cohort, from_python, result_of
from fedcontract.fingerprints.arrays import content_hash, is_shared, seal
from fedcontract.fingerprints.frozen_files import FrozenFiles
from fedcontract.ir import codec, computation_pb2
from fedcontract.simulation.storage import CheckpointError
from fedcontract.types import npy
from fedcontract.types.algebra import TensorType, Type
from fedcontract.types.mismatch import fields_by_path
from fedcontract.types.parts import Array, in_containers, parts_of
from fedcontract.types.values import to_array

_log = logging.getLogger("fedcontract")


def tensors_by_path(declared: Type, root: str) -> Iterator[tuple[str, TensorType]]:
    """The type of each tensor of a state, under its path."""
    for path, part in fields_by_path(declared, root):
        if not isinstance(part, TensorType):
            raise CheckpointError(f"A checkpoint holds only tensors, but {path} is {part}.")
        yield path, part


def arrays_by_path(declared: Type, value: Any, root: str) -> Iterator[tuple[str, Array]]:
    """Each tensor of a state, under its path."""
    paths = (path for path, _ in tensors_by_path(declared, root))
    return zip(paths, parts_of(from_python(value, declared, Cohort())), strict=True)


def entries_of(folder: str, declared: Type, value: Any) -> dict[str, Array]:
    """Each tensor of a state, under the name of its entry in a folder of the archive."""
    arrays = arrays_by_path(declared, value, "")
    return {_name(folder, path, array.dtype == object): array for path, array in arrays}


def write_entry(archive: zipfile.ZipFile, name: str, array: Array) -> None:
    """Add one of `entries_of` to an archive."""
    with archive.open(name, "w", force_zip64=True) as entry:
        if array.dtype == object:
            entry.write(codec.encode_tensor(array).SerializeToString())
        else:
            npy.write(entry, array)


class Reader:
    """Reads the states of an archive, whose frozen entries are in `files` under their `hashes`.

    Where one of the run's `own` arrays is equal to a frozen one, it is used, so that memory holds
    only one copy. It then also makes up for a file that is missing or damaged.
    """

    def __init__(
        self,
        archive: zipfile.ZipFile,
        files: FrozenFiles,
        hashes: Mapping[str, str],
        own: Iterable[Array],
    ) -> None:
        self.archive, self._hashes = archive, hashes
        known = {content_hash(array): array for array in own}
        self._frozen = {name: array for name, array in known.items() if is_shared(array)}
        problems = []
        for name in dict.fromkeys(hashes.values()):
            if name in known:
                self._frozen[name] = seal(known[name])
            try:
                self._frozen.setdefault(name, files.read(name))
            except ValueError as error:
                if name not in known:
                    way_out = "The folder 'frozen' must be copied along with a checkpoint"
                    raise ValueError(f"{error}. {way_out}") from error
                problems.append(error)
        if problems:
            _log.warning(
                "%s. This run has the same frozen weights, and uses its own for %d such files.",
                *(problems[0], len(problems)),
            )

    def state(self, folder: str, declared: Type) -> Any:
        """The state in a folder of the archive."""
        tensors = tensors_by_path(declared, "")
        return in_containers(declared, (self._tensor(folder, *field) for field in tensors))

    def _tensor(self, folder: str, path: str, tensor: TensorType) -> Any:
        is_text = tensor.dtype.kind == "U"
        name = _name(folder, path, is_text)
        if name in self._hashes:
            return result_of(to_array(self._frozen[self._hashes[name]], tensor))
        data = self.archive.read(name)  # Reading an entry whole checks its CRC.
        if is_text:
            array = codec.decode_tensor(computation_pb2.Tensor.FromString(data))
        else:
            array = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
            if self._frozen:  # Version 1 has a copy of the frozen arrays in each state.
                array = self._frozen.get(content_hash(array), array)
        return result_of(to_array(array, tensor))


def _name(folder: str, path: str, is_text: bool) -> str:
    return f"{folder}/value{urllib.parse.quote(path, safe='[]')}.{'pb' if is_text else 'npy'}"
