"""The device that PyTorch leaves run on."""

from __future__ import annotations

import functools

import torch

from fedcontract.fusion.lanes import CPU_MEMORY
from fedcontract.ir import forks

# One client's activations may fill a GPU, and a machine has many more workers than GPUs.
LOCK = forks.Lock()


@functools.cache
def device() -> torch.device:
    """The current GPU if CUDA or ROCm shows one, and otherwise the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def is_accelerator() -> bool:
    """Whether that device has a memory of its own."""
    return device().type != "cpu"


def memory() -> int:
    """The bytes that the device has, whether or not they are free."""
    chosen = device()
    if chosen.type != "cuda":
        return CPU_MEMORY
    return int(torch.cuda.get_device_properties(chosen).total_memory)


def device_name() -> str:
    """That device, for people."""
    chosen = device()
    if chosen.type == "cpu":
        return "CPU"
    return f"GPU:{chosen.index} ({torch.cuda.get_device_name(chosen)})"
