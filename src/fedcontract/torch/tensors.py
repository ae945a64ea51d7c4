"""NumPy arrays as PyTorch's tensors and back, with no copy on a CPU."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from fedcontract.fingerprints.arrays import is_sealed
from fedcontract.torch import devices
from fedcontract.types.dtypes import is_bfloat16, to_dtype
from fedcontract.types.parts import Array
from fedcontract.types.pytorch import from_tensor

_NAMES = """
    bool int8 int16 int32 int64 uint8 uint16 uint32 uint64
    bfloat16 float16 float32 float64 complex64 complex128
"""
DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in _NAMES.split()}

CPU = torch.device("cpu")

_NUMPY = {dtype: to_dtype(name) for name, dtype in DTYPES.items()}
_uploaded: dict[Hashable, torch.Tensor] = {}


def torch_dtype(dtype: Any) -> torch.dtype:
    """PyTorch's dtype for one of NumPy's."""
    if (name := np.dtype(dtype).name) not in DTYPES:
        raise TypeError(f"PyTorch has no tensors of {name}.")
    return DTYPES[name]


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    """NumPy's dtype for one of PyTorch's."""
    if dtype not in _NUMPY:
        raise TypeError(f"A computation cannot hold tensors of {dtype}.")
    return _NUMPY[dtype]


def to_tensor(array: Any, device: torch.device | None = None) -> torch.Tensor:
    """A contiguous tensor, by default on the leaves' device. It may share the array's memory.

    A sealed array goes to a GPU once, and stays there for as long as the array lives.
    """
    tensor, device = _shared(np.asarray(array)), device or devices.device()
    if device == CPU:
        return tensor
    if not is_sealed(array):
        return tensor.to(device)
    key = id(array), tensor.dtype, tensor.shape, device
    if key not in _uploaded:
        _uploaded[key] = tensor.to(device)
        weakref.finalize(array, _uploaded.pop, key, None).atexit = False
    return _uploaded[key]


def to_array(tensor: torch.Tensor) -> Array:
    """A tensor's value. The array may share the tensor's memory."""
    try:
        return tensor.numpy()  # This takes most results, and makes no tensors on the way.
    except (TypeError, RuntimeError):
        array: Array = from_tensor(tensor)
        return array


def _shared(array: Array) -> torch.Tensor:
    if is_bfloat16(array.dtype):
        return _shared(array.view(np.int16)).view(torch.bfloat16)
    flags = array.flags
    if not (flags.c_contiguous and flags.aligned) or min((0, *array.strides)) < 0:
        array = array.copy()
    elif not flags.writeable:
        array = np.asarray(_Writable(array))
    return torch.from_numpy(array)


class _Writable:
    """A read-only array's memory without that flag, of which PyTorch would warn."""

    def __init__(self, array: Array) -> None:
        self._owner = array
        interface = array.__array_interface__
        self.__array_interface__ = {**interface, "data": (interface["data"][0], False)}
