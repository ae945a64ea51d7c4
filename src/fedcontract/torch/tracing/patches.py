"""Two things of the whole process that differ while any thread traces."""

from __future__ import annotations

import builtins
import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from fedcontract.ir import forks
from fedcontract.torch.tracing.stand_ins import StandIn

_LEN = builtins.len


def _length(value: Any, /) -> Any:
    """`len`, but it may give an unknown size, which Python's own would turn into a number."""
    return value.shape[0] if type(value) is StandIn and value.sizes else _LEN(value)


# Libraries such as transformers ask `torch.compiler.is_compiling()`, to avoid branches on data.
_PATCHES = ((builtins, "len", _length), (torch.compiler, "_is_compiling_flag", True))
_lock = forks.Lock()
_before: list[list[Any]] = []  # What each open block found. The first has the true values.


@contextlib.contextmanager
def patched() -> Iterator[None]:
    """A block in which a function is traced."""
    with _lock:
        _before.append([getattr(owner, name) for owner, name, _ in _PATCHES])
        for owner, name, value in _PATCHES:
            setattr(owner, name, value)
    try:
        yield
    finally:
        with _lock:
            for (owner, name, _), value in zip(_PATCHES, _before.pop(), strict=True):
                setattr(owner, name, value)
