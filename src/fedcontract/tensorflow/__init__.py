"""Local computations written in TensorFlow, which is imported when the first one is defined."""

from __future__ import annotations

from typing import Any

from fedcontract.fusion.backend import register_backend
from fedcontract.tensorflow.backend import TensorFlowBackend
from fedcontract.types import to_type

__all__ = ["computation", "to_type"]

register_backend(_BACKEND := TensorFlowBackend())


def computation(*args: Any) -> Any:
    """Make a local computation from a function that uses TensorFlow.

    Give the types of the parameters, or none to have them inferred at each call. A sequence is a
    `tf.data.Dataset`. Variables and tables start afresh on each call, and whatever the function
    closes over is captured as it is at definition.

    >>> @fc.tf_computation(fc.SequenceType(np.float32))
    ... def total(readings):
    ...     return readings.reduce(0.0, lambda so_far, reading: so_far + reading)
    >>> print(total.type_signature, total([1.0, 2.5]))
    (float32* -> float32) 3.5
    """
    return _BACKEND.computation(*args)
