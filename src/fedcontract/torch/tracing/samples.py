"""The sizes that stand for unknown ones in a trace. Each op's shapes are found for all of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from fedcontract.torch.stored.shapes import Spec
from fedcontract.torch.tensors import torch_dtype
from fedcontract.types.algebra import TensorType
from fedcontract.types.parts import Array

# For each tensor of a graph, its shapes: a row for each sample.
Shapes = Mapping[int, Array]


class Sample(NamedTuple):
    """The size of an unknown first axis, that of any other, and whether masks are half true."""

    first: int
    other: int
    sparse_masks: bool = False

    @property
    def has_one(self) -> bool:
        """Whether a size is 1, which fits many shapes by broadcasting."""
        return 1 in (self.first, self.other)

    def unknown_sizes(self, part: TensorType) -> list[int]:
        """A size for each unknown dimension."""
        shape = enumerate(part.shape or ())
        return [self.other if axis else self.first for axis, size in shape if size is None]

    def spec(self, part: TensorType) -> Spec:
        """A tensor of the type."""
        sizes = iter(self.unknown_sizes(part))
        shape = (next(sizes) if size is None else size for size in part.shape or ())
        return Spec(torch_dtype(part.dtype), tuple(shape))


# Even and odd, equal and not, short enough for a table of positions and long enough for a stack of
# convolutions. The ones come last, so that the first graph is for the common case.
SAMPLES = (
    *(Sample(4, 6), Sample(7, 7, sparse_masks=True), Sample(4, 64), Sample(960, 960)),
    *(Sample(1, 7), Sample(7, 1), Sample(1, 1)),
)


def fixed_size(shapes: Array, axis: int) -> int | None:
    """The size of a tensor's axis, if it is the same in every sample."""
    first, *others = shapes[:, axis].tolist()
    return first if set(others) <= {first} else None
