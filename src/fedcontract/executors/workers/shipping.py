"""What a worker process is sent once for each call of a stage, and how it then runs chunks."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from fedcontract.executors import code_cache, frozen_cache, lending
from fedcontract.executors.code_cache import CachedCode, PackedCode
from fedcontract.executors.frozen_cache import Claim, Split
from fedcontract.executors.stages import StageResult, StageWork
from fedcontract.types.parts import Array, PerClient


@attrs.frozen(eq=False)
class Shipment:
    """A stage's code and broadcasts, the size of its chunks, and the caller's paths."""

    code: PackedCode
    broadcasts: Split = attrs.field(repr=False)
    chunk_size: int
    import_path: list[str]
    folder: Path

    @classmethod
    def of(cls, work: StageWork) -> Shipment:
        """What all chunks of this work share."""
        broadcasts = frozen_cache.split(work.stage, work.broadcasts)
        code = code_cache.pack(work.stage)
        return cls(code, broadcasts, work.chunk_size, list(sys.path), Path.cwd())

    @classmethod
    def of_function(cls, function: Callable[..., Any]) -> Shipment:
        """What all calls of a function share."""
        no_broadcasts = Split(Claim("", {}), (), {})
        return cls(code_cache.pack(function), no_broadcasts, 1, list(sys.path), Path.cwd())

    def for_worker(self, *, has_code: bool) -> Shipment:
        """The shipment for a worker that has the frozen arrays, and perhaps the code."""
        code = attrs.evolve(self.code, frames=(), fixed=(), cells={}) if has_code else self.code
        return attrs.evolve(self, code=code, broadcasts=self.broadcasts._replace(arrays={}))


# In a worker: the code, the broadcasts and the size of the chunks of the last shipment.
_current: tuple[CachedCode, Sequence[Any], int] | None = None


def announce(digest: bytes, claim: Claim) -> tuple[bool, set[str]]:
    """In a worker: whether it has the next shipment's code, and which of its frozen arrays."""
    global _current
    _current = None  # Weights that are out of date go before the new ones come.
    return code_cache.find(digest) is not None, set(frozen_cache.keep(claim, {}))


def keep(claim: Claim, arrays: Mapping[str, Array]) -> None:
    """In a worker: keep frozen arrays for the next shipment."""
    frozen_cache.keep(claim, arrays)


def receive(shipment: Shipment) -> None:
    """In a worker: get ready for the chunks of a stage."""
    global _current
    sys.path[:] = shipment.import_path
    os.chdir(shipment.folder)
    claim, others, _ = shipment.broadcasts
    code, arrays = code_cache.add(shipment.code), frozen_cache.keep(claim, {})
    _current = code, claim.joined(others, arrays), shipment.chunk_size


def run(client_ids: Sequence[str], inputs: Sequence[PerClient]) -> StageResult:
    """In a worker: run some chunks of the stage that was received last, and merge them."""
    assert _current is not None
    code, broadcasts, size = _current
    work = StageWork(code.load(), client_ids, broadcasts, inputs)
    if len(client_ids) <= size:
        return work.run()
    # Each chunk gets its own copy of the Python functions.
    return work.merge(attrs.evolve(x, stage=code.load()).run() for x in work.chunks(size))


def call(arguments: Sequence[Any], seed: int) -> Any:
    """In a worker: call the function that was received last."""
    assert _current is not None
    return lending.call_copy(_current[0], arguments, seed)
