"""Local computations written in PyTorch, which is imported when the first one is defined."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from fedcontract.extras import require
from fedcontract.fusion.backend import register_backend
from fedcontract.torch.backend import TorchBackend

__all__ = ["computation", "gradients", "manual_seed"]

register_backend(_BACKEND := TorchBackend())


def computation(*args: Any) -> Any:
    """Make a local computation from a function that uses PyTorch. It needs the extra `torch`.

    Give the types of the parameters, or none to have them inferred at each call. They are tensors
    of numbers and structs of those. Whatever the function closes over is captured at definition.

    >>> @fc.torch.computation(fc.TensorType(np.float64, [None]))
    ... def spread(readings):
    ...     return readings.max() - readings.min()
    >>> print(spread.type_signature, spread([1.0, 2.5]))
    (float64[?] -> float64) 1.5
    """
    return _BACKEND.computation(*args)


def gradients(scalar: Any, tensors: Iterable[Any]) -> list[Any]:
    """The gradient of a scalar for each of the tensors, inside a `torch.computation`.

    It is zero for a tensor on which the scalar does not depend.

    >>> @fc.torch.computation(np.float32)
    ... def slope(x):
    ...     return fc.torch.gradients(x**3, [x])[0]
    >>> print(slope(2.0))
    12.0
    """
    require("torch", "torch")
    from fedcontract.torch import tracer

    return tracer.gradients(scalar, tensors)


def manual_seed(seed: Any) -> None:
    """Inside a `torch.computation`, make the later random ops draw from an int64 scalar tensor.

    Without it they draw from the run's seed, and so differ from call to call.
    """
    require("torch", "torch")
    from fedcontract.torch import tracer

    tracer.manual_seed(seed)
