"""Arrays as `Parameters`: each is the bytes of a `.npy` file, and never a pickle."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from fedcontract.flower.common.typing import NDArray, NDArrays, Parameters
from fedcontract.flower.tensors import Tensor

TENSOR_TYPE = "numpy.ndarray"


def ndarrays_to_parameters(ndarrays: Iterable[Any]) -> Parameters:
    """Convert a model's arrays to `Parameters`, the form in which they are sent.

    >>> import numpy as np
    >>> parameters_to_ndarrays(ndarrays_to_parameters([np.arange(3), np.float32(0.5)]))
    [array([0, 1, 2]), array(0.5, dtype=float32)]
    """
    return Parameters([ndarray_to_bytes(array) for array in ndarrays], TENSOR_TYPE)


def parameters_to_ndarrays(parameters: Parameters) -> NDArrays:
    """A model's arrays, as copies that may be written to."""
    return [Tensor.in_file(blob).numpy() for blob in parameters.blobs]


def ndarray_to_bytes(ndarray: Any) -> bytes:
    """The `.npy` file of an array."""
    return bytes(Tensor.of(ndarray).file)


def bytes_to_ndarray(tensor: bytes) -> NDArray:
    """The array in a `.npy` file."""
    return Tensor.in_file(tensor).numpy()
