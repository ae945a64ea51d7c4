"""Putting the pieces that a dataset yields together as arrays."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedcontract.types import containers
from fedcontract.types.parts import Array
from fedcontract.types.source import explain


def joined(batches: Sequence[Any]) -> Any:
    """Concatenate the arrays of the batches, whose examples must all have one shape."""
    if not batches:
        raise ValueError(explain("The dataset is empty."))
    return containers.map_structure(_concatenated, *batches)


def _concatenated(*parts: Array) -> Array:
    if not np.ndim(parts[0]):
        raise ValueError(explain("batched is True, but the dataset's elements hold scalars."))
    if len(shapes := {part.shape[1:] for part in parts}) > 1:
        problem = f"The examples differ in shape: {sorted(shapes)[:3]}."
        raise ValueError(explain(problem, "Pad them to one shape."))
    return np.concatenate(parts)


def in_order_of_content(arrays: Any, flatten: Callable[[Any], Any] = containers.flatten) -> Any:
    """The same examples, in an order that does not depend on the one in which they came."""
    order = np.argsort(np.array([_digest(row) for row in zip(*flatten(arrays), strict=True)]))
    return containers.map_structure(lambda array: array[order], arrays)


def _digest(row: tuple[Any, ...]) -> bytes:
    digest = hashlib.sha256()
    for value in row:
        plain = isinstance(value, np.ndarray | np.generic) and value.dtype != object
        digest.update(
            value.tobytes() if plain else repr(np.asarray(value, object).tolist()).encode()
        )
    return digest.digest()
