"""Ops of ordinary models that are stored as other ops.

Most of their own kernels trust their arguments. A rewrite may decline with `NotImplemented`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fedcontract.torch.stored.graphs import Node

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
        padding = padding_idx + weight.shape[0] if padding_idx < 0 else padding_idx
        bags = bags.masked_fill(indices == padding, count)
    # What belongs to no bag goes to one more, which is left out.
    empty = rows.new_zeros(count + 1, weight.shape[1])
    places = bags[:, None].expand_as(rows)
    totals = empty.scatter_reduce(0, places, rows, _REDUCTIONS[mode], include_self=False)
    return totals.narrow(0, 0, count), bags, bags, bags  # `F.embedding_bag` takes only the first.


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    others = [axis for axis in range(v.ndim) if dim == -1 or axis != dim % v.ndim]
    norm: Tensor = torch.linalg.vector_norm(v, 2, others, keepdim=True) if others else v.abs()
    return v * (g / norm)


def _affine_grid(theta: Tensor, size: Sequence[Any], align_corners: bool) -> Tensor:
    axes = []
    for count in size[2:]:
        places = 2 * torch.arange(count, dtype=theta.dtype) + 1 - count
        axes.append(places / (places[-1].clamp(min=1) if align_corners else count))
    grids = torch.meshgrid(axes, indexing="ij")[::-1]
    points = torch.stack([*grids, torch.ones_like(grids[0])], -1)
    return torch.einsum("...j,nij->n...i", points, theta)


def _max_unpool2d(self: Tensor, indices: Tensor, output_size: Sequence[Any]) -> Tensor:
    planes = self.new_zeros(*self.shape[:-2], output_size[0] * output_size[1])
    planes = planes.scatter(-1, indices.flatten(-2), self.flatten(-2))
    return planes.view(*self.shape[:-2], *output_size)


def _pooled_mean(self: Tensor, dim: Any, keepdim: bool = False, dtype: Any = None) -> Any:
    """The same bits. The gradient of `mean` is a whole feature map, and in the wrong layout."""
    if self.ndim != 4 or self.dtype != torch.float32 or dtype or len(dim or ()) != 2:
        return NotImplemented
    return self.sum(dim, keepdim) / math.prod(self.shape[axis] for axis in dim)


def with_expanded_gradients(nodes: Sequence[Node]) -> set[int]:
    """The values whose gradients a pooled mean may leave expanded, which `view` would refuse."""
    found = set[int]()
    for node in reversed(nodes):
        is_pool = node.op.name == "sum.dim_IntList" and len(node.arguments["dim"] or ()) == 2
        passes_on = node.op.viewed or node.op.family in ("add", "cat", "clone", "stack", "sub")
        if is_pool or (passes_on and found.intersection([*node.outputs, *node.written()])):
            found.update(node.carriers())
    return found


REWRITES: dict[str, Callable[..., Any]] = {
    "affine_grid_generator": _affine_grid,
    "mean.dim": _pooled_mean,
    "max_unpool2d": _max_unpool2d,
    "embedding_bag.padding_idx": _embedding_bag,
    "_weight_norm": _weight_norm,
}
