"""Dropout's masks. Each lane has its own generator, and draws what its client would alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from fedcontract.torch import devices
from fedcontract.torch.lanes.mapping import outside
from fedcontract.torch.running import draws
from fedcontract.torch.running.interpreter import Interpreter
from fedcontract.torch.stored import ops
from fedcontract.torch.stored.graphs import Graph


class Layout(NamedTuple):
    """One lane's mask, in which each element is 1 with some chance."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    chance: float

    def drawn(self, generators: Sequence[torch.Generator], device: torch.device) -> Tensor:
        """Such a mask from each generator."""
        masks = torch.empty_strided(
            (len(generators), *self.shape),
            (math.prod(self.shape), *self.strides),
            dtype=self.dtype,
            device=device,
        )
        for mask, generator in zip(masks, generators, strict=True):
            mask.bernoulli_(self.chance, generator=generator)
        return masks


def layouts_of_masks(
    graph: Graph, constants: Sequence[Tensor], inputs: Sequence[Tensor]
) -> list[Layout]:
    """How one client lays out each mask. A kernel may draw in the order of the memory."""
    found: list[Layout] = []

    def record(mask: Tensor, chance: float) -> Tensor:
        found.append(Layout(mask.shape, mask.stride(), mask.dtype, chance))
        return mask.fill_(1)

    if any(node.op.draws(node.arguments) for node in graph.nodes):
        unseeded = attrs.evolve(graph, nodes=[x for x in graph.nodes if x.op.name != ops.SEED])
        Interpreter(unseeded, constants, devices.device())(inputs, record)
    return found


class Masks:
    """Takes the place of the generator in one pass of many lanes."""

    def __init__(self, layouts: Sequence[Layout], seed: Any) -> None:
        self._layouts = iter(layouts)
        self.reseeded(seed)

    def reseeded(self, seed: Any) -> Masks:
        """Start each lane's stream anew, from its value of a tensor."""
        self._seed, self._generators = seed, list[torch.Generator]()
        return self

    def __call__(self, like: Tensor, _: float) -> Tensor:
        if (layout := next(self._layouts)).shape != like.shape:
            raise NotImplementedError("The shape of a mask depends on the data.")
        with outside() as lanes:
            if not self._generators:
                seeds = lanes.rows(self._seed).tolist()
                self._generators = [draws.generator_for(seed, like.device) for seed in seeds]
            return lanes.lanes(layout.drawn(self._generators, like.device))
