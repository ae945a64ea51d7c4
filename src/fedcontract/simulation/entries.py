"""A state as entries of a checkpoint's archive, one for each tensor."""

from __future__ import annotations

import io
import urllib.parse
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fedcontract.executors.arguments import Cohort, from_python, result_of
from fedcontract.ir import codec, computation_pb2
from fedcontract.simulation.storage import CheckpointError
from fedcontract.types import npy
from fedcontract.types.algebra import TensorType, Type
from fedcontract.types.mismatch import fields_by_path
from fedcontract.types.parts import Array, in_containers, parts_of
from fedcontract.types.values import to_array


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


def read_state(
    archive: zipfile.ZipFile, folder: str, declared: Type, frozen: Mapping[str, Array]
) -> Any:
    """The state in a folder of an archive. `frozen` has the entries that are kept outside it."""

    def read(path: str, tensor: TensorType) -> Any:
        is_text = tensor.dtype.kind == "U"
        name = _name(folder, path, is_text)
        # Reading an entry whole checks its CRC.
        if name in frozen:
            array = frozen[name]
        elif is_text:
            array = codec.decode_tensor(computation_pb2.Tensor.FromString(archive.read(name)))
        else:
            array = np.lib.format.read_array(io.BytesIO(archive.read(name)), allow_pickle=False)
        return result_of(to_array(array, tensor))

    return in_containers(declared, (read(*field) for field in tensors_by_path(declared, "")))


def _name(folder: str, path: str, is_text: bool) -> str:
    return f"{folder}/value{urllib.parse.quote(path, safe='[]')}.{'pb' if is_text else 'npy'}"
