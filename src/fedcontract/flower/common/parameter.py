"""Arrays as `Parameters`: each is the bytes of a `.npy` file, and never a pickle."""

from __future__ import annotations

import functools
import io
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from fedcontract.flower.common.typing import NDArray, NDArrays, Parameters

TENSOR_TYPE = "numpy.ndarray"

# By the first bytes of a file: the size of its header's length, and the reader of that header.
_VERSIONS = {
    b"\x93NUMPY\x01\x00": (2, np.lib.format.read_array_header_1_0),
    b"\x93NUMPY\x02\x00": (4, np.lib.format.read_array_header_2_0),
}
_MAGIC_BYTES = 8
_LONGEST_HEADER = 10_000


def ndarrays_to_parameters(ndarrays: Iterable[Any]) -> Parameters:
    """Convert a model's arrays to `Parameters`, the form in which they are sent.

    >>> parameters_to_ndarrays(ndarrays_to_parameters([np.arange(3), np.float32(0.5)]))
    [array([0, 1, 2]), array(0.5, dtype=float32)]
    """
    return Parameters([ndarray_to_bytes(array) for array in ndarrays], TENSOR_TYPE)


def parameters_to_ndarrays(parameters: Parameters) -> NDArrays:
    """A model's arrays, as copies that may be written to."""
    return [bytes_to_ndarray(tensor) for tensor in parameters.tensors]


def ndarray_to_bytes(ndarray: Any) -> bytes:
    """The `.npy` file of an array."""
    array = np.asarray(ndarray, order="C")
    if array.dtype.hasobject:
        raise TypeError(
            f"Expected an array of numbers but got a {type(ndarray).__name__} that holds Python "
            "objects, which only a pickle could carry."
        )
    return b"".join([_header(array.dtype, array.shape), array.reshape(-1).view(np.uint8).data])


def bytes_to_ndarray(tensor: bytes) -> NDArray:
    """The array in a `.npy` file."""
    return view_of(tensor).copy(order="K")


def view_of(tensor: bytes) -> NDArray:
    """A read-only view of the array in a `.npy` file. Any other bytes are a `ValueError`."""
    magic = bytes(tensor[:_MAGIC_BYTES])
    if magic not in _VERSIONS:
        raise ValueError("The bytes are not a .npy file of version 1 or 2.")
    length_end = _MAGIC_BYTES + _VERSIONS[magic][0]
    start = length_end + int.from_bytes(tensor[_MAGIC_BYTES:length_end], "little")
    shape, is_fortran, dtype = _read_header(bytes(tensor[: min(start, _LONGEST_HEADER)]))
    if len(tensor) - start != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"The .npy file has not the size of a {dtype} array of shape {shape}.")
    return np.ndarray(shape, dtype, tensor, start, order="F" if is_fortran else "C")


# A model's headers are the same for every client, and cost more than copying a small array.
@functools.lru_cache(maxsize=4096)
def _header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    file, descr = io.BytesIO(), np.lib.format.dtype_to_descr(dtype)
    np.lib.format.write_array_header_1_0(
        file, {"descr": descr, "fortran_order": False, "shape": shape}
    )
    return file.getvalue()


@functools.lru_cache(maxsize=4096)
def _read_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    read = _VERSIONS[header[:_MAGIC_BYTES]][1]
    try:
        shape, is_fortran, dtype = read(io.BytesIO(header[_MAGIC_BYTES:]))
    except Exception as error:  # It is parsed as Python source, which fails in many ways.
        raise ValueError("The header of the .npy file cannot be read.") from error
    if dtype.hasobject or not dtype.itemsize or any(type(n) is not int or n < 0 for n in shape):
        raise ValueError(f"A .npy file of dtype {dtype} and shape {shape} is not read.")
    return shape, is_fortran, dtype
