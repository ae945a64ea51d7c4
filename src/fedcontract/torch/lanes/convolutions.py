"""A convolution whose filters are the same in all lanes, with a gradient for each lane's own.

`vmap` would make a group of each lane, and a CPU's kernels for many small groups are slow.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from fedcontract.torch.lanes.mapping import outside, varies
from fedcontract.torch.stored import ops


def convolve(usual: ops.Op, tensor: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Any:
    """What `conv1d`, `conv2d` or `conv3d` gives."""
    rank = weight.ndim - 2
    if not (varies(weight) and tensor.ndim == weight.ndim) or weight.is_complex():
        return usual.function(tensor, weight, bias, *rest)
    stride, padding, dilation, groups = rest
    stride, dilation = _for_each_axis(stride, rank), _for_each_axis(dilation, rank)
    if isinstance(padding, str):
        spans = [step * (size - 1) for step, size in zip(dilation, weight.shape[2:], strict=True)]
        if padding == "same" and any(span % 2 for span in spans):
            return usual.function(tensor, weight, bias, *rest)
        padding = [span // 2 * (padding == "same") for span in spans]
    window = _Window(stride, _for_each_axis(padding, rank), dilation, groups)
    with outside() as lanes:
        images, biases = lanes.rows(tensor), None if bias is None else lanes.rows(bias)
        apply: Any = _Convolution.apply
        result = apply(_channels_last(images.flatten(0, 1)), lanes.rows(weight), biases, window)
        return lanes.lanes(result.unflatten(0, images.shape[:2]))


def _channels_last(images: Tensor) -> Tensor:
    """The later layers keep this layout, in which a CPU pools several times as fast."""
    if images.ndim != 4 or not images.is_cpu:
        return images
    if images.shape[1] == 1:  # Both layouts then have the same order, and only strides tell.
        return images.reshape(len(images), *images.shape[2:], 1).movedim(-1, 1)
    return images.contiguous(memory_format=torch.channels_last)


def _for_each_axis(sizes: int | Sequence[int], rank: int) -> list[int]:
    given = [sizes] if isinstance(sizes, int) else list(sizes)
    return given * rank if len(given) == 1 else given


@attrs.frozen
class _Window:
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int

    def arguments(self) -> tuple[Any, ...]:
        """As ATen's `convolution` takes them."""
        return self.stride, self.padding, self.dilation, False, [0] * len(self.stride), self.groups

    def patches(self, images: Tensor, sizes: Sequence[int]) -> Tensor:
        """For each image and group, a matrix with what the filters read at each position."""
        if any(self.padding):
            sides = [width for width in reversed(self.padding) for _ in range(2)]
            images = torch.constant_pad_nd(images, sides)
        # To look the numbers up is several times as fast as to copy a view of the windows.
        pixels, rank = images.movedim(1, -1), len(sizes)
        places = torch.arange(pixels[0].numel(), device=images.device)
        places = places.view(*pixels.shape[1:-1], self.groups, -1)
        for axis, size in enumerate(sizes):
            gap = self.dilation[axis]
            places = places.unfold(axis, gap * (size - 1) + 1, self.stride[axis])[..., ::gap]
        places = places.movedim(rank, 0).flatten(rank + 1).flatten(1, rank)
        found = pixels.flatten(1).index_select(1, places.flatten())
        return found.view(-1, *places.shape[1:])


class _Convolution(torch.autograd.Function):
    """Takes all lanes' images as one batch, and a row of equal filters and biases for each lane."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, filters: Tensor, biases: Any, window: _Window) -> Any:
        ctx.save_for_backward(images, filters)
        ctx.window = window
        bias = None if biases is None else biases[0]
        return torch.convolution(images, filters[0], bias, *window.arguments())

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> Any:
        (images, filters), window, (slope,) = ctx.saved_tensors, ctx.window, slopes
        found: list[Tensor | None] = [None] * 4
        if ctx.needs_input_grad[0]:
            found[0] = torch.ops.aten.convolution_backward(
                slope, images, filters[0], None, *window.arguments(), [True, False, False]
            )[0]
        if ctx.needs_input_grad[1]:
            found[1] = _filter_slopes(images, slope, filters.shape, window)
        if ctx.needs_input_grad[2]:
            found[2] = slope.flatten(2).sum(2).view(len(filters), -1, slope.shape[1]).sum(1)
        return tuple(found)


def _filter_slopes(images: Tensor, slope: Tensor, shape: Sequence[int], window: _Window) -> Tensor:
    """One product of matrices for each image and group, so no lane's numbers meet another's."""
    patches = window.patches(images, shape[3:])
    each = slope.reshape(len(patches), -1, patches.shape[1]) @ patches
    if len(images) == shape[0]:
        return each.view(shape)
    return each.view(shape[0], -1, *shape[1:]).sum(1)
