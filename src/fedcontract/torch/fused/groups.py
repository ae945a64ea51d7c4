"""Finding the arithmetic that is the same for many weights, and so can be one call of PyTorch's."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

from fedcontract.compiler.plan import Slot, Step
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.torch.fused.exact import is_basic, is_exact
from fedcontract.types.algebra import TensorType
from fedcontract.types.parts import bytes_of

# Steps are reordered only within a stretch that makes this many bytes, since its terms pile up.
_STRETCH = 2**24


def grouped(steps: Sequence[Step]) -> Iterator[list[Step]]:
    """The steps in groups, in an order in which they can run.

    The steps of a group have one operation. Each takes two tensors of one shape, or all take the
    same scalar in the same place.
    """
    for stretch in _stretches(steps):
        depths: dict[Slot, int] = {}
        groups: dict[tuple[int, object], list[Step]] = collections.defaultdict(list)
        for step in stretch:
            depth = 1 + max((depths.get(slot, 0) for slot in step.inputs), default=0)
            depths.update(dict.fromkeys(step.outputs, depth))
            groups[depth, _pattern(step)].append(step)
        yield from (groups[key] for key in sorted(groups, key=lambda key: key[0]))


def is_scalar(slot: Slot) -> bool:
    """Whether a slot holds a tensor with no axes."""
    return isinstance(slot.type, TensorType) and slot.type.shape == ()


def _stretches(steps: Sequence[Step]) -> Iterator[list[Step]]:
    """A step that can fail is alone in its stretch, so that the first to fail stays the first."""
    stretch: list[Step] = []
    size = 0
    for step in steps:
        if not _never_fails(step):
            yield from (stretch, [step])
            stretch, size = [], 0
            continue
        stretch.append(step)
        if (size := size + (bytes_of(step.outputs[0].type) or 0)) > _STRETCH:
            yield stretch
            stretch, size = [], 0
    yield stretch


def _never_fails(step: Step) -> bool:
    return is_exact(step) or (isinstance(step.op, Arithmetic) and step.op.name == "sqrt")


def _pattern(step: Step) -> object:
    """What a step must share with the others of its group."""
    if not isinstance(step.op, Arithmetic) or not is_basic(step):
        return step
    (left, right), (result,) = step.inputs, step.outputs
    if is_scalar(result):
        return step
    if left.type == result.type:
        if right.type == result.type or is_scalar(right):
            return step.op, None, right if is_scalar(right) else None
    elif is_scalar(left) and right.type == result.type and step.op.name in ("add", "multiply"):
        return step.op, left, None
    return step
