"""Layers whose weights are equal in all lanes. Such a layer takes the lanes as one larger batch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs

from fedcontract.torch.lanes import convolutions, recurrences
from fedcontract.torch.stored import listed, ops
from fedcontract.torch.stored.flow import Flow
from fedcontract.torch.stored.graphs import Graph, Node

_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), convolutions.convolve),
    **dict.fromkeys(listed.RECURRENT, recurrences.unroll),
}


def with_shared_weights(graph: Graph, varying: Sequence[bool]) -> Graph:
    """The graph for lanes that differ only in the `varying` arguments and in their draws."""
    # The rules compute with the first lane's weights, where a gradient of a gradient would end up.
    is_first_order = sum(node.op.name == ops.GRADIENTS for node in graph.nodes) <= 1
    shared, nodes = set(_shared_values(graph, varying)), list[Node]()
    for node in graph.nodes:
        rule, op = _RULES.get(node.op.family), node.op
        if rule and is_first_order and shared.issuperset(node.inputs("weight", "bias", "params")):
            op = attrs.evolve(op, function=functools.partial(rule, op))
        elif op.family in listed.RECURRENT:
            problem = "a gradient of a gradient" if not is_first_order else "each record's weights"
            raise NotImplementedError(f"It has {op.family} with {problem}.")
        nodes.append(attrs.evolve(node, op=op))
    return attrs.evolve(graph, nodes=nodes)


def _shared_values(graph: Graph, varying: Sequence[bool]) -> Iterator[int]:
    flow = Flow(graph)
    own = {at for at in range(graph.inputs) if varying[at] or flow.is_written(at)}
    for node in graph.nodes:
        is_own = node.op.name == ops.GRADIENTS or node.op.draws(node.arguments)
        is_own = is_own or not own.isdisjoint(node.inputs())
        own.update(value for value in node.outputs if is_own or flow.is_written(value))
    return (value for value in range(graph.size) if value not in own)
