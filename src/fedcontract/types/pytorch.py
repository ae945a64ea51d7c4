"""Recognising PyTorch's tensors and datasets. If it has not been imported, there are none."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from fedcontract.types.dtypes import bfloat16


def is_torch(value: Any, *names: str) -> bool:
    """Whether a value is of a class with one of these names in `torch.utils.data`."""
    module = sys.modules.get("torch.utils.data")
    return any(isinstance(value, getattr(module, name, ())) for name in names)


def is_torch_tensor(value: Any) -> bool:
    """Whether a value is a PyTorch tensor."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def tensors_in(data: Any) -> tuple[Any, ...] | None:
    """The examples of a plain `TensorDataset`, or of a `Subset` of one. None for other data."""
    module = sys.modules.get("torch.utils.data")
    if module is not None and type(data) is module.TensorDataset:
        return tuple(map(from_tensor, data.tensors))
    if module is not None and type(data) is module.Subset:
        rows, whole = from_tensor(data.indices), tensors_in(data.dataset)
        return whole and tuple(column[np.asarray(rows, np.int64)] for column in whole)
    return None


def from_tensor(value: Any) -> Any:
    """A PyTorch tensor as an array, which may share its memory. Anything else is left as it is.

    The tensor may need gradients, be sparse or be on any device.
    """
    if not is_torch_tensor(value):
        return value
    torch = sys.modules["torch"]
    if value.layout != torch.strided:
        value = value.to_dense()
    if value.dtype == torch.bfloat16:  # PyTorch knows no such dtype in NumPy.
        return value.detach().view(torch.int16).numpy(force=True).view(bfloat16())
    return value.numpy(force=True)
