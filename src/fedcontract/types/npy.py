"""Arrays as `.npy` files, with bfloat16 among the dtypes and never a pickle.

NumPy saves bfloat16 as "<V2", and loads that as raw bytes. The files written here say "bfloat16",
which `np.load` reads as such once `ml_dtypes` is imported, and refuses otherwise.
"""

from __future__ import annotations

import functools
import io
import math
import zipfile
from collections.abc import Iterable
from typing import IO, Any

import numpy as np

from fedcontract.types.dtypes import bfloat16, is_bfloat16
from fedcontract.types.parts import Array

# By the first bytes of a file: the size of its header's length, and the reader of that header.
_VERSIONS = {
    b"\x93NUMPY\x01\x00": (2, np.lib.format.read_array_header_1_0),
    b"\x93NUMPY\x02\x00": (4, np.lib.format.read_array_header_2_0),
}
_MAGIC_BYTES = 8
_USUAL_HEADER, _LONGEST_HEADER = 128, 10_000
# Bytes that really are raw have no byte order, so NumPy saves those as "|V2".
_NUMPYS_BFLOAT16 = b"{'descr': '<V2'"


def pieces_of(array: Array) -> tuple[bytes, memoryview]:
    """The header and the data of the file of an array that holds no objects."""
    flat = np.ascontiguousarray(array).reshape(-1)
    return header_of(array.dtype, array.shape), flat.view(np.uint8).data


def write(file: IO[bytes], array: Array) -> None:
    """Write the file of an array that holds no objects."""
    file.writelines(pieces_of(array))


def write_archive(file: IO[bytes], arrays: Iterable[Any]) -> None:
    """Write an `.npz` file, with the names that `np.savez` gives. Text is stored as bytes."""
    with zipfile.ZipFile(file, "w") as archive:
        for index, array in enumerate(map(np.asarray, arrays)):
            with archive.open(f"arr_{index}.npy", "w", force_zip64=True) as entry:
                write(entry, array.astype(bytes) if array.dtype.hasobject else array)


def view_of(file: bytes) -> Array:
    """A read-only view of the array in a file. Any other bytes are a `ValueError`."""
    shape, is_fortran, dtype, start = header_in(file)
    return np.ndarray(shape, dtype, file, start, order="F" if is_fortran else "C")


def header_in(file: Any) -> tuple[tuple[int, ...], bool, np.dtype[Any], int]:
    """A file's shape, whether it is in Fortran's order, its dtype, and where its numbers start.

    The file is anything with a length whose slices are bytes.
    """
    head = bytes(file[:_USUAL_HEADER])  # Each slice may be a read from a disk.
    if (magic := head[:_MAGIC_BYTES]) not in _VERSIONS:
        raise ValueError("The bytes are not a .npy file of version 1 or 2.")
    length_end = _MAGIC_BYTES + _VERSIONS[magic][0]
    start = length_end + int.from_bytes(head[_MAGIC_BYTES:length_end], "little")
    header = head[:start] if start <= len(head) else bytes(file[: min(start, _LONGEST_HEADER)])
    shape, is_fortran, dtype = _read_header(header)
    if len(file) - start != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"The .npy file has not the size of a {dtype} array of shape {shape}.")
    return shape, is_fortran, dtype, start


# A model's headers are the same for every client, and cost more than copying a small array.
@functools.lru_cache(maxsize=4096)
def header_of(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    """What comes before the numbers in the file of such an array."""
    file = io.BytesIO()
    descr = dtype.name if is_bfloat16(dtype) else np.lib.format.dtype_to_descr(dtype)
    np.lib.format.write_array_header_1_0(
        file, {"descr": descr, "fortran_order": False, "shape": shape}
    )
    return file.getvalue()


@functools.lru_cache(maxsize=4096)
def _read_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    length_bytes, read = _VERSIONS[header[:_MAGIC_BYTES]]
    if b"bfloat16" in header:
        bfloat16()  # NumPy knows the name only after this.
    try:
        shape, is_fortran, dtype = read(io.BytesIO(header[_MAGIC_BYTES:]))
    except Exception as error:  # It is parsed as Python source, which fails in many ways.
        raise ValueError("The header of the .npy file cannot be read.") from error
    if dtype.hasobject or not dtype.itemsize or any(type(n) is not int or n < 0 for n in shape):
        raise ValueError(f"A .npy file of dtype {dtype} and shape {shape} is not read.")
    is_raw = header.startswith(_NUMPYS_BFLOAT16, _MAGIC_BYTES + length_bytes)
    return shape, is_fortran, bfloat16() if is_raw else dtype
