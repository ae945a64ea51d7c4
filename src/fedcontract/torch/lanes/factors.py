"""The gradient of a dense layer's weights for one row, as the two vectors whose product it is.

Goodfellow (2015), "Efficient per-example gradient computations".
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch

from fedcontract.torch.stored import ops
from fedcontract.torch.stored.flow import Flow
from fedcontract.torch.stored.graphs import Graph, Node, Ref

# For each op: the names of its row and its weights, and whether those have a row for each output.
_PRODUCTS = {
    "addmm": ("mat1", "mat2", False),
    "linear": ("input", "weight", True),
    "matmul": ("self", "other", False),
    "mm": ("self", "mat2", False),
}

# For a result that is kept as factors, the positions of the left and the right one.
Factors = dict[int, tuple[int, int]]


def factored(graph: Graph, specs: Sequence[Any]) -> tuple[Graph, Factors]:
    """A graph with the gradient of such a layer's output in place of that of its weights.

    The layers' inputs follow as more results. The weights need no gradient any more, so all lanes
    share them, and a layer is one product of matrices.
    """
    asking = [node for node in graph.nodes if node.op.name == ops.GRADIENTS]
    if len(asking) != 1:
        return graph, {}
    sources, results, factors = asking[0].inputs("tensors"), list(graph.results), Factors()
    new_values, replaced = itertools.count(graph.size), dict[Node, list[Node]]()
    for at, layer in _layers(graph, asking[0], specs):
        name, _, is_by_output = _PRODUCTS[layer.op.name]
        row, sources[at] = next(new_values), next(new_values)
        # Later ops may write to the layer's input and output, so both are copied.
        replaced[layer] = [
            _copy(*layer.inputs(name), to=row),
            attrs.evolve(layer, outputs=[sources[at]]),
            _copy(sources[at], to=layer.outputs[0]),
        ]
        for position, value in enumerate(graph.results):
            if value == asking[0].outputs[at]:
                pair = position, len(results)
                factors[position] = pair if is_by_output else pair[::-1]
        results.append(row)
    arguments = {**asking[0].arguments, "tensors": list(map(Ref, sources))}
    replaced[asking[0]] = [attrs.evolve(asking[0], arguments=arguments)]
    nodes = [new for node in graph.nodes for new in replaced.get(node, [node])]
    return attrs.evolve(graph, results=results).keeping(nodes), factors


def _layers(graph: Graph, asking: Node, specs: Sequence[Any]) -> Iterator[tuple[int, Node]]:
    """The layers that alone read a source whose gradient is only returned, with its position."""
    flow = Flow(graph)
    reads = collections.Counter(value for node in graph.nodes for value in node.inputs())
    positions = {value: at for at, value in enumerate(asking.inputs("tensors"))}
    for node in flow.differentiated(asking):
        if node.op.name not in _PRODUCTS or node.arguments.get("alpha", 1) != 1:
            continue
        (row,), (weights,) = (node.inputs(name) for name in _PRODUCTS[node.op.name][:2])
        if (
            weights in positions
            and reads[weights] == 2  # By the layer, and by the node that asks.
            and not reads[asking.outputs[positions[weights]]]
            and not flow.is_written(weights)
            and len(specs[weights].shape) == 2
            and specs[weights].dtype in (torch.float32, torch.float64)
            and math.prod(specs[row].shape[:-1]) == 1
        ):
            yield positions[weights], node


def _copy(value: int, *, to: int) -> Node:
    return Node(ops.named("clone"), {"self": Ref(value)}, [to])
