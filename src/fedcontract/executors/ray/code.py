"""Parts of a plan on their way to actors."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import attrs
import ray

from fedcontract.compiler.plan import Block, ClientStage
from fedcontract.executors.ray import store
from fedcontract.executors.stages import StageResult, StageWork
from fedcontract.executors.workers import shipping
from fedcontract.ir.leaves import kind_module


@attrs.frozen(eq=False)
class Code:
    """A stage in the object store. One with Python leaves is a `Shipment`, and has a digest."""

    reference: Any
    uses_tensorflow: bool
    digest: bytes | None = None

    def load(
        self, broadcasts: Sequence[Any] = ()
    ) -> tuple[ClientStage, Callable[[StageWork], StageResult]]:
        """In an actor: the stage, and what runs a chunk of it as the local executor would."""
        if self.uses_tensorflow:
            kind_module("tensorflow", "devices").share_cores()
        if self.digest is None:
            return store.load_stage(self.reference), StageWork.run
        (shipment,) = store.get([self.reference])
        # This node need not have the driver's folders, so it keeps those that it has settled on.
        here = {"import_path": list(sys.path), "folder": Path.cwd(), "broadcasts": broadcasts}
        shipping.unpack(attrs.evolve(shipment, **here))
        return shipping.fresh_stage(), lambda chunk: shipping.run(chunk.client_ids, chunk.inputs)


class CodeShelf:
    """Stores each part of a plan once, and again if a variable of its functions changes."""

    def __init__(self) -> None:
        self._stored: weakref.WeakKeyDictionary[Any, Code] = weakref.WeakKeyDictionary()

    def of(self, part: Block | ClientStage) -> Code:
        """The stored form of a stage. A block of the server's is stored as a stage's `step`."""
        known = self._stored.get(part)
        if known is not None and known.digest is None:
            return known
        stage = _as_stage(part) if isinstance(part, Block) else part
        kinds = stage.zero.leaf_kinds | stage.step.leaf_kinds | stage.merge.leaf_kinds
        if "python" not in kinds:
            self._stored[part] = Code(store.put_for_reuse(stage), "tensorflow" in kinds)
        else:
            shipment = shipping.Shipment.of(StageWork(stage, [], [], []))
            if known is None or known.digest != shipment.digest:
                self._stored[part] = Code(ray.put(shipment), "tensorflow" in kinds, shipment.digest)
        return self._stored[part]


def _as_stage(block: Block) -> ClientStage:
    nothing = Block((), (), ())
    return ClientStage((), (), (), (), (), zero=nothing, step=block, merge=nothing)
