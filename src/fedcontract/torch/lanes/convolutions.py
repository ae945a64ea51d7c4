"""A convolution whose filters are the same in all lanes, with a gradient for each lane's own.

`vmap` would make a group of each lane, and a CPU's kernels for many small groups are slow.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from fedcontract.torch.lanes.mapping import outside, varies
from fedcontract.torch.stored import ops

_SMALL = 2**24  # The most products in a small layer, for all lanes.
_MOST_IN_PATCHES = 2**22  # The numbers for one lane, which a long filter repeats many times.


def convolve(usual: ops.Op, tensor: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Any:
    """What `conv1d`, `conv2d` or `conv3d` gives."""
    rank = weight.ndim - 2
    if not (varies(weight) and tensor.ndim == weight.ndim) or weight.is_complex():
        return usual.function(tensor, weight, bias, *rest)
    stride, padding, dilation, groups = rest
    stride, dilation = _for_each_axis(stride, rank), _for_each_axis(dilation, rank)
    if tensor.numel() * math.prod(weight.shape[2:]) > _MOST_IN_PATCHES * math.prod(stride):
        return usual.function(tensor, weight, bias, *rest)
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

    def padded(self, images: Tensor, times: int = 1) -> Tensor:
        """The images with their padding, or without it if `times` is -1."""
        sides = [times * width for width in reversed(self.padding) for _ in range(2)]
        return torch.constant_pad_nd(images, sides) if any(sides) else images

    def places(self, padded: Tensor, sizes: Sequence[int]) -> Tensor:
        """What the filters read of an image, as indices: group, *position, element of a filter."""
        _, channels, *lengths = padded.shape
        places = torch.arange(channels * math.prod(lengths), device=padded.device)
        places = places.view(*lengths, self.groups, -1)
        for axis, size in enumerate(sizes):
            gap = self.dilation[axis]
            places = places.unfold(axis, gap * (size - 1) + 1, self.stride[axis])[..., ::gap]
        return places.movedim(len(sizes), 0).flatten(len(sizes) + 1).contiguous()


def _patches(padded: Tensor, places: Tensor) -> Tensor:
    """For each image and group, a matrix with a row for each position.

    To look the numbers up is several times as fast as to copy a view of the windows.
    """
    found = padded.movedim(1, -1).flatten(1).index_select(1, places.flatten())
    return found.view(len(padded) * len(places), -1, places.shape[-1])


class _Convolution(torch.autograd.Function):
    """Takes all lanes' images as one batch, and a row of equal filters and biases for each lane.

    The filters' gradients need the patches anyway. A small layer takes its result from them too,
    and its images' gradient, since PyTorch's own kernels would take longer to start than to run.
    """

    @staticmethod
    def forward(ctx: Any, images: Tensor, filters: Tensor, biases: Any, window: _Window) -> Any:
        padded, bias = window.padded(images), None if biases is None else biases[0]
        places = window.places(padded, filters.shape[3:])
        ctx.save_for_backward(images, filters)
        ctx.window, ctx.places, ctx.padded, ctx.patches = window, places, padded, None
        if window.groups > 1 or len(images) * places.numel() * filters.shape[1] > _SMALL:
            return torch.convolution(images, filters[0], bias, *window.arguments())
        ctx.patches = _patches(padded, places)
        pixels = torch.nn.functional.linear(ctx.patches, filters[0].flatten(1), bias)
        return pixels.view(len(images), *places.shape[1:-1], -1).movedim(-1, 1).detach()

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> Any:
        (images, filters), (slope,) = ctx.saved_tensors, slopes
        found: list[Tensor | None] = [None] * 4
        if ctx.needs_input_grad[0] and ctx.patches is None:
            found[0] = torch.ops.aten.convolution_backward(
                slope, images, filters[0], None, *ctx.window.arguments(), [True, False, False]
            )[0]
        elif ctx.needs_input_grad[0]:
            of_patches = (slope.movedim(1, -1) @ filters[0].flatten(1)).flatten(1)
            pixels = slope.new_zeros(ctx.padded.movedim(1, -1).shape)
            places = ctx.places.flatten().expand_as(of_patches)
            pixels.flatten(1).scatter_add_(1, places, of_patches)
            found[0] = ctx.window.padded(pixels.movedim(-1, 1), -1)
        if ctx.needs_input_grad[1]:
            patches = _patches(ctx.padded, ctx.places) if ctx.patches is None else ctx.patches
            each = slope.reshape(len(patches), -1, patches.shape[1]) @ patches
            found[1] = _for_lanes(each, filters.shape)
        if ctx.needs_input_grad[2]:
            found[2] = _for_lanes(slope.flatten(2).sum(2), filters.shape[:2])
        return tuple(found)


def _for_lanes(slopes: Tensor, shape: Sequence[int]) -> Tensor:
    """The sum over each lane's images."""
    by_image = slopes.view(shape[0], -1, *shape[1:])
    return by_image[:, 0] if by_image.shape[1] == 1 else by_image.sum(1)
