"""Putting a module in the mode for a pass. The caller undoes it with a `Snapshot`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

_STATISTICS = ("running_mean", "running_var")


def set_mode(module: nn.Module, *, training: bool) -> None:
    """Call `train()` or `eval()`, but leave in eval mode the parts that the user put in it."""
    held = list(held_in_eval(module))
    module.train(training)
    for inner in held:
        inner.training = False
    for inner in module.modules():
        is_tracking = isinstance(inner, _BatchNorm) and inner.training and inner.track_running_stats
        if is_tracking and inner.momentum is None:
            _average_with_tensors(inner)


def held_in_eval(module: nn.Module) -> Iterator[nn.Module]:
    """The modules that are in eval mode inside one that is not, as a frozen BatchNorm is.

    `from_pretrained` leaves a model in eval mode, which is not the user's choice. So such a model
    is not among them if any of it is trained.
    """
    for child in module.children() if module.training else ():
        if child.training:
            yield from held_in_eval(child)
        elif not (
            hasattr(type(child), "from_pretrained")
            and any(x.requires_grad for x in child.parameters())
        ):
            yield from (inner for inner in child.modules() if not inner.training)


def _average_with_tensors(norm: Any) -> None:
    """Keep the cumulative average of `momentum=None` without reading the counter in Python.

    At a momentum of 1, the layer leaves the batch's own statistics in two spare buffers.
    """
    averages: dict[str, torch.Tensor] = {}

    def before(*_: Any) -> None:
        for name in _STATISTICS:
            averages[name] = norm._buffers[name]
            norm._buffers[name] = torch.zeros_like(averages[name])

    def after(*_: Any) -> None:
        for name in _STATISTICS:
            average = averages.pop(name)
            step = (norm._buffers[name] - average) / norm.num_batches_tracked
            norm._buffers[name] = average + step

    norm.momentum = 1.0
    norm.register_forward_pre_hook(before)
    norm.register_forward_hook(after)
