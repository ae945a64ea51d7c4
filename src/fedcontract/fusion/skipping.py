"""Reaching the step in which a client fails, without running every batch before it step by step."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedcontract.compiler.machine import EagerMachine
from fedcontract.compiler.plan import IDLE, Block, ClientStage, Fold, Slot, Step, distinct
from fedcontract.fusion.loop import Chunk
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.types.parts import Listed

# A piece costs one call of a program, and the piece that fails runs again step by step.
_PIECE = 16

_stages: weakref.WeakKeyDictionary[Step, ClientStage] = weakref.WeakKeyDictionary()


class SkippingMachine(EagerMachine):
    """Runs a long fold in pieces. Only the first piece, and one that fails, run step by step.

    `outputs_of` gives the outputs of a chunk from a compiled program, or None if it cannot.
    """

    def __init__(self, outputs_of: Callable[[Chunk], Sequence[Sequence[Any]] | None]) -> None:
        self._outputs_of = outputs_of

    def run_step(self, step: Step, inputs: list[Any], values: Mapping[Slot, Any]) -> Sequence[Any]:
        if not isinstance(step.op, Fold) or step.op.widen or not step.op.body.leaf_kinds:
            return super().run_step(step, inputs, values)
        body, elements, carried = step.op.body, iter(inputs[0]), inputs[1:]
        start = 0
        while piece := list(itertools.islice(elements, _PIECE)):
            # Most bad data fails at once, and then no program has to be built.
            own = [np.asarray(start, np.int64), Listed(piece), *carried]
            if start and (outputs := self._outputs_of(_chunk(step, body, own, values))):
                carried = [column[0] for column in outputs]
            else:
                for index, element in enumerate(piece, start):
                    arguments = [np.asarray(index, np.int64), *element, *carried]
                    carried = self.run(body, arguments, values)
            start += len(piece)
        return carried


def _chunk(fold: Step, body: Block, own: Sequence[Any], values: Mapping[Slot, Any]) -> Chunk:
    """One client that runs a piece of a fold, given its first index, elements and start."""
    stage = _stages.get(fold) or _stages.setdefault(fold, _stage_of(fold, body))
    own = [*own, *(values[slot] for slot in stage.inputs[len(own) :])]
    inputs = {slot: [value] for slot, value in zip(stage.inputs, own, strict=True)}
    return Chunk(stage, 1, {slot: values[slot] for slot in stage.broadcasts}, inputs, 1)


def _stage_of(fold: Step, body: Block) -> ClientStage:
    """The fold alone, with indices that begin at an input, since seeds depend on them."""
    index, *others = body.parameters
    types = [index.type, index.type, *(slot.type for slot in (fold.inputs[0], *fold.outputs))]
    position, first, *inputs = (Slot(-1, each, at_clients=True) for each in types)
    shift = Step(Arithmetic("add"), (position, first), (index,), fold.origin)
    shifted = Block((position, *others), (shift, *body.steps), body.results)
    steps = (Step(Fold(shifted), tuple(inputs), fold.outputs, fold.origin),)
    return attrs.evolve(
        IDLE,
        broadcasts=tuple(slot for slot in body.free if not slot.at_clients),
        inputs=distinct([first, *inputs, *(slot for slot in body.free if slot.at_clients)]),
        local=steps,
        outputs=fold.outputs,
        step=Block((), steps, fold.outputs),
    )
