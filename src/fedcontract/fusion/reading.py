"""Reading the sequences of a chunk before it runs, where nothing can tell the difference."""

from __future__ import annotations

import weakref

import attrs

from fedcontract.compiler.plan import Block, ClientStage, Fold, Slot, Transform
from fedcontract.fusion.loop import Chunk
from fedcontract.types.algebra import SequenceType

_slots: weakref.WeakKeyDictionary[ClientStage, Slot | None] = weakref.WeakKeyDictionary()


def read_ahead(chunk: Chunk) -> Chunk:
    """The chunk with its clients' sequences in memory, if their kind gains by that.

    Each pass over a shuffled sequence has another order. So this needs a stage that makes exactly
    one pass, to the end, and has no other sequence that could share the shuffle.
    """
    if chunk.stage not in _slots:
        _slots[chunk.stage] = _only_sequence(chunk.stage)
    if (slot := _slots[chunk.stage]) is None or not chunk.count:
        return chunk
    column = chunk.inputs[slot][0].read_together(chunk.inputs[slot])
    return attrs.evolve(chunk, inputs={**chunk.inputs, slot: column})


def _only_sequence(stage: ClientStage) -> Slot | None:
    match [x for x in (*stage.broadcasts, *stage.inputs) if isinstance(x.type, SequenceType)]:
        case [slot] if slot in stage.inputs and _is_folded_once(slot, stage.step):
            return slot
    return None


def _is_folded_once(slot: Slot, block: Block) -> bool:
    readers = [step for step in block.steps for read in step.reads if read is slot]
    if slot in block.results or len(readers) != 1 or readers[0].inputs[0] is not slot:
        return False
    if isinstance(readers[0].op, Transform):
        return _is_folded_once(readers[0].outputs[0], block)
    return isinstance(readers[0].op, Fold)
