"""The device that PyTorch leaves run on."""

from __future__ import annotations

import functools

import torch


@functools.cache
def device() -> torch.device:
    """The current GPU if CUDA or ROCm shows one, and otherwise the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def is_accelerator() -> bool:
    """Whether that device has a memory of its own."""
    return device().type != "cpu"


def device_name() -> str:
    """That device, for people."""
    chosen = device()
    if chosen.type == "cpu":
        return "CPU"
    return f"GPU:{chosen.index} ({torch.cuda.get_device_name(chosen)})"
