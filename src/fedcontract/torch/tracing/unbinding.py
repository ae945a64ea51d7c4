"""One `unbind` in place of a `select` of each position, as in attention or a loop over time.

The gradient of each `select` is as large as the whole tensor, so their cost grows with the square
of their number. That of `unbind` is one stack.
"""

from __future__ import annotations

import collections

import attrs

from fedcontract.torch.stored import ops
from fedcontract.torch.stored.flow import Flow
from fedcontract.torch.stored.graphs import Graph, Node, Ref
from fedcontract.torch.stored.payloads import MAX_ITEMS
from fedcontract.torch.tracing.samples import Shapes, fixed_size


def unbound(graph: Graph, shapes: Shapes) -> Graph:
    """A graph with the same results. Its values keep their numbers, though not their order."""
    flow, groups = Flow(graph), collections.defaultdict[tuple[int, int], list[Node]](list)
    for node in (x for x in graph.nodes if x.op.name == "select.int" and not x.no_grad):
        value = node.arguments["self"].value
        if type(node.arguments["index"]) is int and not flow.is_written(value):
            groups[value, node.arguments["dim"] % shapes[value].shape[1]].append(node)
    replaced: dict[Node, list[Node]] = {}
    for (value, axis), nodes in groups.items():
        if 1 < len(nodes) <= MAX_ITEMS and len(nodes) == fixed_size(shapes[value], axis):
            outputs = {node.arguments["index"] % len(nodes): node.outputs[0] for node in nodes}
            if len(outputs) == len(nodes):
                whole = Node(
                    ops.named("unbind.int"),
                    {"self": Ref(value), "dim": axis},
                    [outputs[index] for index in range(len(nodes))],
                    line=nodes[0].line,
                )
                replaced |= {node: [whole] if node is nodes[0] else [] for node in nodes}
    return attrs.evolve(
        graph, nodes=[x for node in graph.nodes for x in replaced.get(node, [node])]
    )
