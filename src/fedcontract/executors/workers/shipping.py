"""What a worker process is sent once for each call of a stage, and how it then runs chunks."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs

from fedcontract.executors import code_cache
from fedcontract.executors.code_cache import CachedCode, PackedCode
from fedcontract.executors.stages import StageResult, StageWork
from fedcontract.types.parts import PerClient


@attrs.frozen(eq=False)
class Shipment:
    """A stage's code and broadcasts, with the caller's import path and working folder."""

    code: PackedCode
    broadcasts: Sequence[Any] = attrs.field(repr=False)
    import_path: list[str]
    folder: Path

    @classmethod
    def of(cls, work: StageWork) -> Shipment:
        """What all chunks of this work share."""
        return cls(code_cache.pack(work.stage), work.broadcasts, list(sys.path), Path.cwd())

    def without_code(self) -> Shipment:
        """The shipment for a worker that has the code in its cache."""
        return attrs.evolve(self, code=attrs.evolve(self.code, frames=(), cells={}))


# In a worker: the code and the broadcasts of the last shipment.
_current: tuple[CachedCode, Sequence[Any]]


def has_code(digest: bytes) -> bool:
    """In a worker: whether a shipment can come without its code."""
    return code_cache.find(digest) is not None


def receive(shipment: Shipment) -> None:
    """In a worker: get ready for the chunks of a stage."""
    global _current
    sys.path[:] = shipment.import_path
    os.chdir(shipment.folder)
    _current = code_cache.add(shipment.code), shipment.broadcasts


def run(client_ids: Sequence[str], inputs: Sequence[PerClient]) -> StageResult:
    """In a worker: run a chunk of the stage that was received last."""
    code, broadcasts = _current
    return StageWork(code.load(), client_ids, broadcasts, inputs).run()
