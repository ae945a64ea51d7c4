"""What tells one Flower run from another, so that neither resumes the other's checkpoint."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fedcontract.fingerprints.functions import function_settings, plain
from fedcontract.fingerprints.settings import Settings, digest
from fedcontract.flower.checkpoints.stateful import Stateful
from fedcontract.types import npy
from fedcontract.types.dtypes import is_real_number

_WITHOUT_EFFECT = {"inplace", "min_available_clients", "min_available_nodes", "initial_parameters"}
_LONGEST_TEXT = 24  # Longer text may be a key to a service, and is kept only as a digest.


def flattened(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The plain data in a value, by path. Any other object is left out."""
    if isinstance(value, str) and len(value) > _LONGEST_TEXT:
        yield path, digest([value])
    elif value is None or isinstance(value, str | np.bool_) or is_real_number(value):
        yield path, plain(value)
    elif isinstance(value, Mapping):
        for name, member in value.items():
            yield from flattened(member, f"{path}.{name}")
    elif isinstance(value, list | tuple):
        yield path, [x for member in value for _, x in flattened(member, "")]
    elif isinstance(value, bytes):
        yield path, digest([value])
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield path, digest([b"".join(npy.pieces_of(value))])


def strategy_settings(strategy: Stateful, root: str = "strategy") -> Settings:
    """The arguments of a strategy's constructors, with the current values of its attributes."""
    kinds = (kind for kind in type(strategy).__mro__ if "__init__" in vars(kind))
    names = [name for x in kinds for name in inspect.signature(vars(x)["__init__"]).parameters]
    values = strategy._arguments() | {x: vars(strategy)[x] for x in names if x in vars(strategy)}
    # An array may be random first weights, and a path names where results go.
    return {
        path: x
        for name, value in values.items()
        if name not in _WITHOUT_EFFECT and not name.endswith("_fn")
        for path, x in flattened(value, f"{root}.{name}")
        if not any(mark in str(x) for mark in ("sha256:", "/", "\\"))
    }


def code_settings(function: Any, path: str) -> Settings:
    """A digest of the user's code, and the numbers and words that it reads from outside."""
    read = function_settings(function, path)
    # Another Python compiles the same source to other code.
    read[f"{path}.code({sys.implementation.cache_tag})"] = read.pop(f"{path}.code")
    return read
