"""The values with no members that a checkpoint can hold, as JSON that refers to blobs."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedcontract.flower.app import Array
from fedcontract.flower.blobs import BLOCK_BYTES, Blob, Spool
from fedcontract.flower.tensors import Tensor
from fedcontract.types import npy
from fedcontract.types.pytorch import from_tensor, is_torch_tensor


def is_leaf(value: Any) -> bool:
    """Whether a value is bytes, a path or an array of any kind."""
    if isinstance(value, np.generic) or type(value) is np.ndarray:
        return not value.dtype.hasobject and value.dtype.itemsize > 0
    return isinstance(value, Array | Tensor | bytes | Path) or is_torch_tensor(value)


class LeafWriter:
    """Collects blobs, each of them once. A large array goes through a file, and is not copied."""

    def __init__(self) -> None:
        self.blobs: list[Blob] = []
        self._positions: dict[int, int] = {}
        self._spool: Spool | None = None

    def write(self, value: Any) -> list[Any]:
        """A leaf's kind, and what makes it up."""
        match value:
            case Array():
                return ["Array", value.dtype, list(value.shape), value.stype, self._add(value.blob)]
            case Tensor():
                return ["Tensor", self._add(value.file)]
            case np.generic():
                return ["scalar", self._add_array(np.asarray(value))]
            case np.ndarray():
                return ["ndarray", self._add_array(value)]
            case bytes():
                return ["bytes", self._add(value)]
            case Path():
                return ["path", str(value)]
        array = self._add_array(from_tensor(value))
        return ["torch", array, str(value.device), value.requires_grad]

    def _add_array(self, array: Any) -> int:
        if array.nbytes < BLOCK_BYTES:
            return self._add(Tensor.of(array).file)
        self._spool = self._spool or Spool()
        return self._add(self._spool.add(npy.pieces_of(array)))

    def _add(self, blob: Blob) -> int:
        if id(blob) not in self._positions:
            self._positions[id(blob)] = len(self.blobs)
            self.blobs.append(blob)
        return self._positions[id(blob)]


def read_leaf(written: Any, blobs: Sequence[Blob]) -> Any:
    """The value that `LeafWriter.write` was given."""
    match written:
        case ["Array", dtype, shape, stype, at]:
            return Array(dtype, shape, stype, blobs[at])
        case ["Tensor", at]:
            return Tensor.in_file(blobs[at])
        case ["scalar", at]:
            return Tensor.in_file(blobs[at]).numpy()[()]
        case ["ndarray", at]:
            return Tensor.in_file(blobs[at]).numpy()
        case ["bytes", at]:
            return bytes(blobs[at])
        case ["path", text]:
            return Path(text)
        case ["torch", at, device, requires_grad]:
            from fedcontract.torch.tensors import CPU, to_tensor

            tensor = to_tensor(Tensor.in_file(blobs[at]).numpy(), CPU)
            return tensor.to(device).requires_grad_(requires_grad)
    raise ValueError(f"{written!r:.50} is no value")


def filled(target: Any, value: Any) -> Any:
    """`target` with the numbers of `value`, if both are arrays of one kind, or else `value`."""
    is_array = isinstance(value, np.ndarray) or is_torch_tensor(value)
    if not (is_array and isinstance(target, type(value))):
        return value
    if (target.shape, target.dtype) != (value.shape, value.dtype):
        return value
    if is_torch_tensor(target):
        target.detach().copy_(value.detach())
    elif target.flags.writeable:
        target[...] = value
    else:
        return value
    return target
