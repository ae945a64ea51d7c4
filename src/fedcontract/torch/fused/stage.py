"""A client stage of PyTorch leaves as a program. It names a failed client without a second run."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import attrs

from fedcontract.compiler.plan import ClientStage, Slot
from fedcontract.compiler.profiling import section
from fedcontract.fusion.driver import ChunkResult, EagerLoop, Fuser, Runner
from fedcontract.fusion.loop import Chunk, Results
from fedcontract.torch import devices
from fedcontract.torch.fused.machines import DeviceMachine, ReplayingMachine, on_device, on_host


class TorchFuser(Fuser):
    """Prepares a stage's steps once, for chunks of any size and data of any kind."""

    def compile(self, stage: ClientStage, layout: None) -> Runner:
        if devices.is_accelerator():
            return functools.partial(_run_on_device, DeviceMachine())
        return functools.partial(_run_on_host, ReplayingMachine())


def _run_on_host(machine: ReplayingMachine, chunk: Chunk) -> ChunkResult:
    return _Loop(chunk, machine).result()


def _run_on_device(machine: DeviceMachine, chunk: Chunk) -> ChunkResult:
    with devices.LOCK:
        shared = {slot: on_device(value) for slot, value in chunk.shared.items()}
        return _DeviceLoop(attrs.evolve(chunk, shared=shared), machine).result()


class _Loop(EagerLoop):
    """Turns each client's outputs into arrays at once, and the totals at the end."""

    def run(self) -> Results:
        with section("run prepared steps"):
            totals, columns = super().run()
            return list(map(on_host, totals)), columns

    def step(self, index: int, totals: Sequence[Any]) -> Results:
        totals, outputs = super().step(index, totals)
        return totals, list(map(on_host, outputs))


class _DeviceLoop(_Loop):
    def values_at(self, index: int) -> dict[Slot, Any]:
        return {slot: on_device(value) for slot, value in super().values_at(index).items()}
