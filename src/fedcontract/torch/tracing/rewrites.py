"""Ops of ordinary models whose own kernels trust their arguments, written with listed ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

Tensor = torch.Tensor

_REDUCTIONS = ("sum", "mean", "amax")


def _embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None,
) -> tuple[Tensor, ...]:
    rows = torch.embedding(weight, indices, scale_grad_by_freq=scale_grad_by_freq)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[:, None]
    count = offsets.shape[0] - include_last_offset
    bags = torch.searchsorted(offsets, torch.arange(indices.shape[0]), right=True) - 1
    if padding_idx is not None:
        bags = bags.masked_fill(indices == padding_idx, count)
    # What belongs to no bag goes to one more, which is left out.
    empty = rows.new_zeros(count + 1, weight.shape[1])
    places = bags[:, None].expand_as(rows)
    totals = empty.scatter_reduce(0, places, rows, _REDUCTIONS[mode], include_self=False)
    return totals.narrow(0, 0, count), bags, bags, bags  # `F.embedding_bag` takes only the first.


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    others = [axis for axis in range(v.ndim) if dim == -1 or axis != dim % v.ndim]
    norm: Tensor = torch.linalg.vector_norm(v, 2, others, keepdim=True) if others else v.abs()
    return v * (g / norm)


REWRITES: dict[str, Callable[..., Any]] = {
    "embedding_bag.padding_idx": _embedding_bag,
    "_weight_norm": _weight_norm,
}
