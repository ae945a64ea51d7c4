"""The device that JAX leaves run on."""

from __future__ import annotations

import jax

from fedcontract.fusion.lanes import CPU_MEMORY


def is_accelerator() -> bool:
    """Whether JAX's default device is anything but the CPU."""
    return bool(jax.devices()[0].platform != "cpu")


def device_name() -> str:
    """The default device, for people."""
    device = jax.devices()[0]
    return f"GPU:{device.id} ({device.device_kind})" if is_accelerator() else "CPU"


def compiler_options() -> dict[str, str | bool]:
    """On a GPU, XLA would choose kernels by timing them, and some would add in any order."""
    return {"xla_gpu_deterministic_ops": True} if jax.devices()[0].platform == "gpu" else {}


def memory() -> int:
    """The bytes that JAX may use on the device."""
    return int((jax.devices()[0].memory_stats() or {}).get("bytes_limit", CPU_MEMORY))
