"""Conversion between NumPy's arrays and PyTorch's tensors."""

from __future__ import annotations

import numpy as np
import torch

from fedcontract.types.dtypes import BFLOAT16
from fedcontract.types.parts import Array


def to_tensor(array: Array) -> torch.Tensor:
    """A tensor with the array's value."""
    if array.dtype == BFLOAT16:
        return to_tensor(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array.copy())


def to_array(tensor: torch.Tensor) -> Array:
    """An array with the tensor's value."""
    if tensor.dtype == torch.bfloat16:
        return to_array(tensor.view(torch.int16)).view(BFLOAT16)
    return tensor.numpy(force=True)
