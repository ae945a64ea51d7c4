"""A block that is one leaf and then plain arithmetic, as a pass with its optimizer's step is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fedcontract.compiler.machine import EagerMachine
from fedcontract.compiler.plan import Block, Slot, Step, distinct
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.ir.leaves import Leaf
from fedcontract.ir.nodes import Constant
from fedcontract.torch import arithmetic
from fedcontract.torch.fused.exact import is_exact
from fedcontract.torch.fused.groups import is_scalar


class TrainingStep(NamedTuple):
    """A block in three parts. `update` takes the leaf's results, and can join the leaf's call.

    `before` takes the block's arguments. It gives the leaf's inputs, the free slots of `update`,
    and the results that `update` does not give. `rest` gives the block's results from those.
    """

    before: Block
    leaf: Step
    update: Block
    rest: Block


def split(block: Block) -> TrainingStep | None:
    """The parts of a block, if it has that form."""
    leaves = [at for at, step in enumerate(block.steps) if isinstance(step.op, Leaf)]
    if len(leaves) != 1:
        return None
    before, (leaf, *later) = list(block.steps[: leaves[0]]), block.steps[leaves[0] :]
    made, update = set[Slot](leaf.outputs), []
    for step in later:
        if _is_setting(step) and made.isdisjoint(step.reads):
            before.append(step)
        elif is_exact(step):
            update.append(step)
            made.update(step.outputs)
        else:
            return None
    if not update:
        return None
    last = Block(leaf.outputs, tuple(update), distinct(x for x in block.results if x in made))
    kept = [slot for slot in block.results if slot not in made]
    first = Block(block.parameters, tuple(before), (*leaf.inputs, *last.free, *kept))
    return TrainingStep(first, leaf, last, Block((), (leaf, *update), block.results))


def run(update: Block, results: Sequence[Tensor], free: Sequence[Tensor]) -> list[Tensor]:
    """What the `update` of a training step gives, computed by PyTorch alone."""
    return _ExactMachine().run(update, results, dict(zip(update.free, free, strict=True)))


class _ExactMachine(EagerMachine):
    def arithmetic(self, op: Arithmetic, *operands: Any) -> Any:
        if op.name == "sqrt":  # PyTorch's may be one bit off, but not once it is rounded.
            return operands[0].double().sqrt().float()
        return arithmetic.apply(op, *operands)


def _is_setting(step: Step) -> bool:
    """Whether a step may give a rate or a count, which cost nothing to work out early."""
    return isinstance(step.op, Constant) or all(map(is_scalar, step.outputs))
