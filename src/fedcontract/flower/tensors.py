"""The array in a `.npy` blob, which can be read whole or a block at a time."""

from __future__ import annotations

import math
from typing import Any

import attrs
import numpy as np

from fedcontract.flower.blobs import BLOCK_BYTES, Blob
from fedcontract.types import npy
from fedcontract.types.parts import Array
from fedcontract.types.pytorch import from_tensor


@attrs.frozen(eq=False)
class Tensor:
    """A `.npy` file whose header has been read. Its numbers begin at the byte `start`."""

    file: Blob
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    start: int

    @classmethod
    def in_file(cls, file: Blob) -> Tensor:
        """The tensor in a file. Any other bytes are a `ValueError`."""
        shape, is_fortran, dtype, start = npy.header_in(file)
        if is_fortran:  # Blocks of different clients' arrays must cover the same entries.
            return cls.of(npy.view_of(bytes(file)))
        return cls(file, shape, dtype, start)

    @classmethod
    def of(cls, value: Any) -> Tensor:
        """A copy of a NumPy array or a PyTorch tensor."""
        array = np.asarray(from_tensor(value))
        if array.dtype.hasobject:
            raise TypeError(
                f"Expected an array of numbers but got a {type(value).__name__} that holds Python "
                "objects, which only a pickle could carry."
            )
        header, data = npy.pieces_of(array)
        return cls(b"".join([header, data]), array.shape, array.dtype, len(header))

    @property
    def size(self) -> int:
        """The number of entries."""
        return math.prod(self.shape)

    def block(self, start: int, stop: int) -> Array:
        """The entries between two positions of the flattened array, read-only."""
        first, last = (self.start + min(x, self.size) * self.dtype.itemsize for x in (start, stop))
        file = memoryview(self.file) if isinstance(self.file, bytes) else self.file
        return np.frombuffer(file[first:last], self.dtype)

    def numpy(self) -> Array:
        """A new array, which may be written to."""
        flat, step = np.empty(self.size, self.dtype), max(1, BLOCK_BYTES // self.dtype.itemsize)
        for start in range(0, self.size, step):
            flat[start : start + step] = self.block(start, start + step)
        return flat.reshape(self.shape)
