"""Running a leaf's Python function on real tensors, for a debugger."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from fedcontract.torch import streams, tensors
from fedcontract.torch.running import draws
from fedcontract.torch.running.interpreter import differentiate
from fedcontract.torch.stored import ops
from fedcontract.torch.stored.flow import Flow
from fedcontract.torch.stored.graphs import Graph
from fedcontract.types.parts import Array


class NotEagerError(TypeError):
    """The function does what only its graph can do."""


def run(
    function: Callable[..., Any], graphs: Sequence[Graph], parts: Sequence[Array], seed: Any
) -> list[Array]:
    """What a function of the parts gives on the CPU. It draws what its graph would draw there."""
    watched = {value for graph in graphs for value in _before_gradients(graph)}
    with (
        streams.LOCK,
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        manual_seed(0 if seed is None else seed)
        inputs = [tensors.to_tensor(np.array(part), tensors.CPU) for part in parts]
        for at, tensor in enumerate(inputs):
            if at in watched and tensor.is_floating_point():
                inputs[at] = tensor.requires_grad_().clone()  # A copy may be written in place.
        return [tensors.to_array(result).copy() for result in function(inputs)]


def manual_seed(seed: Any) -> None:
    """Give the global generator a seed's stream."""
    torch.set_rng_state(draws.generator_for(seed, tensors.CPU).get_state())


def gradients(scalar: torch.Tensor, sources: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """What the node of that name gives."""
    if not all(source.requires_grad for source in sources):
        # It is too late to have autograd watch the tensor.
        raise NotEagerError("Outside a computation, gradients are for tensors that require them.")
    return list(differentiate(scalar, sources, keep=True, nest=True))


def have_gradients(scalar: torch.Tensor, sources: Sequence[torch.Tensor]) -> list[bool]:
    """Whether autograd reaches each of the tensors that `gradients` took."""
    if not (scalar.requires_grad and sources):
        return [False] * len(sources)
    found = torch.autograd.grad(scalar, sources, retain_graph=True, allow_unused=True)
    return [slope is not None for slope in found]


def _before_gradients(graph: Graph) -> set[int]:
    """The values that gradients are taken for, and those from which they are computed."""
    flow = Flow(graph)
    sources = {x for n in graph.nodes if n.op.name == ops.GRADIENTS for x in n.inputs("tensors")}
    reached = set(sources)
    for node in reversed(graph.nodes):
        if reached.intersection(node.outputs):
            reached.update(node.carriers())
    # A norm refuses running statistics that need gradients.
    return sources | {value for value in reached if not flow.is_written(value)}
