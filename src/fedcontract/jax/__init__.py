"""Local computations written in JAX, which is imported when the first one is defined."""

from __future__ import annotations

from typing import Any

from fedcontract.fusion.backend import register_backend
from fedcontract.jax.backend import JaxBackend

__all__ = ["computation"]

register_backend(_BACKEND := JaxBackend())


def computation(*args: Any) -> Any:
    """Make a local computation from a function that uses JAX. It needs the extra `jax`.

    Give the types of the parameters, or none to have them inferred at each call. They are tensors
    of numbers and structs of those. Whatever the function closes over is captured at definition.

    >>> @fc.jax.computation(fc.TensorType(np.float64, [None]))
    ... def spread(readings):
    ...     return readings.max() - readings.min()
    >>> print(spread.type_signature, spread([1.0, 2.5]))
    (float64[?] -> float64) 1.5
    """
    return _BACKEND.computation(*args)
