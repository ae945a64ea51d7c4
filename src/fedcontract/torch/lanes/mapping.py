"""PyTorch's `vmap` over lanes, and a way out of it for what must see all lanes in one tensor.

Inside `mapped`, a tensor has the shape that one client sees.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fedcontract.ir import forks
from fedcontract.torch.lanes.values import Lanes

_VMAP: Any = torch._C._functorch


class _WithoutFallback:
    """The setting belongs to the process, so the last thread to leave puts it back."""

    def __init__(self) -> None:
        self._lock, self._inside, self._was_on = forks.Lock(), 0, True

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._was_on = _VMAP._is_vmap_fallback_enabled()
                _VMAP._set_vmap_fallback_enabled(False)
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                _VMAP._set_vmap_fallback_enabled(self._was_on)


_WITHOUT_FALLBACK = _WithoutFallback()


def mapped(function: Callable[..., Sequence[Tensor]], values: Sequence[Any]) -> list[Any]:
    """The results of a function of one client's values, for all lanes.

    An op with no batching rule is an error. PyTorch would warn, and loop over the lanes.
    """
    positions = [at for at, value in enumerate(values) if type(value) is Lanes]
    results: list[Any] = []

    def run(*lanes: Tensor) -> list[Tensor]:
        own = dict(zip(positions, lanes, strict=True))
        found = function(*(own.get(at, value) for at, value in enumerate(values)))
        results.extend(None if varies(x) else x for x in found)
        return list(filter(varies, found))

    with _WITHOUT_FALLBACK:
        varying = iter(torch.vmap(run)(*(values[at].rows for at in positions)))
    return [Lanes(_detached(next(varying))) if x is None else x for x in results]


def varies(tensor: Tensor) -> bool:
    """Whether a tensor inside `mapped` has a value for each lane."""
    return bool(_VMAP.is_batchedtensor(tensor))


def underlying(tensor: Tensor) -> Tensor:
    """The very tensor that holds the lanes of one that varies."""
    whole: Tensor = _VMAP.get_unwrapped(tensor)
    return whole


class Outside:
    """Converts between what a client sees and tensors whose first axis is the `count` lanes."""

    def __init__(self, layer: Any) -> None:
        self._level = layer.level()
        self.count: int = _VMAP.CVmapInterpreterPtr(layer).batchSize()

    def rows(self, tensor: Tensor) -> Tensor:
        """A view with a row for each lane."""
        if not varies(tensor):
            return tensor.expand(self.count, *tensor.shape)
        axis = _VMAP.maybe_get_bdim(tensor)
        return underlying(tensor).movedim(axis, 0) if axis else underlying(tensor)

    def lanes(self, rows: Tensor) -> Tensor:
        """The inverse of `rows`."""
        tensor: Tensor = _VMAP._add_batch_dim(rows, 0, self._level)
        return tensor


@contextlib.contextmanager
def outside() -> Iterator[Outside]:
    """Leave `mapped` for a block, in which autograd and random ops work as usual."""
    converter = Outside(_VMAP.peek_interpreter_stack())
    layer = _VMAP.pop_dynamic_layer_stack()
    try:
        yield converter
    finally:
        _VMAP.push_dynamic_layer_stack(layer)


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor
