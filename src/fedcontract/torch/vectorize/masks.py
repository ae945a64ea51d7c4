"""Dropout's masks. Each lane has its own generator, and draws what its client would alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from fedcontract.torch import devices
from fedcontract.torch.running import draws
from fedcontract.torch.running.interpreter import Interpreter
from fedcontract.torch.stored import ops
from fedcontract.torch.stored.graphs import Graph
from fedcontract.torch.vectorize.mapping import outside

# The shape and the strides of one client's mask.
Layout = tuple[tuple[int, ...], tuple[int, ...]]


def layouts_of_masks(
    graph: Graph, constants: Sequence[Tensor], inputs: Sequence[Tensor]
) -> list[Layout]:
    """How one client lays out each mask. A kernel may draw in the order of the memory."""
    found: list[Layout] = []

    def record(mask: Tensor, _: float) -> Tensor:
        found.append((mask.shape, mask.stride()))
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

    def __call__(self, like: Tensor, chance: float) -> Tensor:
        (shape, strides), device = next(self._layouts), like.device
        if shape != like.shape:
            raise NotImplementedError("The shape of a mask depends on the data.")
        with outside() as lanes:
            if not self._generators:
                seeds = lanes.rows(self._seed).tolist()
                self._generators = [draws.generator_for(seed, device) for seed in seeds]
            masks = torch.empty_strided(
                (lanes.count, *shape), (like.numel(), *strides), dtype=like.dtype, device=device
            )
            for mask, generator in zip(masks, self._generators, strict=True):
                mask.bernoulli_(chance, generator=generator)
            return lanes.lanes(masks)
