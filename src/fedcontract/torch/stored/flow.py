"""How values flow through a graph, also by way of views and of writes to them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from fedcontract.torch.stored import ops
from fedcontract.torch.stored.graphs import Graph, Node

_CHECKS = frozenset(
    {ops.CHECK, ops.CHECK_SHAPE, ops.FAIL, ops.LAYOUT, ops.REQUIRE}
    | {"chunk", "split", "unbind"}  # A run checks their number of pieces, which Python may read.
)


class Flow:
    """Answers for one graph. Values that may share memory count as one, by their `owner`."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._parents = list(range(graph.size))
        for node in graph.nodes:
            if node.op.viewed:
                sharing = self._owners([*node.inputs(node.op.viewed), *node.outputs])
                first = min(sharing, default=0)
                for value in sharing:
                    self._parents[value] = first
        self._written = self._owners(value for node in graph.nodes for value in node.written())

    def is_written(self, value: int) -> bool:
        """Whether any node may write to a value's memory."""
        return self._owner(value) in self._written

    def sharing(self, values: Iterable[int], others: Iterable[int]) -> list[bool]:
        """For each value, whether it may share memory with one of the others."""
        owners = self._owners(others)
        return [self._owner(value) in owners for value in values]

    def needed(self, values: Iterable[int], *, checks: bool = True) -> list[Node]:
        """The nodes that it takes to compute some values, and to make the checks."""
        values = set(values)
        owners, kept, draws = self._owners(values), [], False
        for node in reversed(self._graph.nodes):
            if (
                (checks and node.op.family in _CHECKS)
                or (draws and node.op.name == ops.SEED)
                or values.intersection(node.outputs)
                or owners & self._owners(node.written())
            ):
                kept.append(node)
                draws = node.op.name != ops.SEED and (draws or node.op.draws(node.arguments))
                values.update(inputs := node.inputs())
                owners |= self._owners(inputs)
        return kept[::-1]

    def differentiated(self, gradients: Node) -> list[Node]:
        """The nodes through which a node of gradients may go back from its scalar."""
        nodes = itertools.takewhile(lambda node: node is not gradients, self._graph.nodes)
        reached, forward = set(gradients.inputs("tensors")), []
        changed: set[int] = set()  # The owners to which a value that is reached was written.
        for node in nodes:
            if node.no_grad:
                continue
            if reached.intersection(inputs := node.carriers()) or changed & self._owners(inputs):
                forward.append(node)
                reached.update(node.outputs)
                changed |= self._owners(node.outputs if node.op.is_in_place else ())
        values, kept = set(gradients.inputs("scalar")), []
        owners = self._owners(values)
        for node in reversed(forward):
            writes = node.op.is_in_place and owners & self._owners(node.outputs)
            if writes or values.intersection(node.outputs):
                kept.append(node)
                values.update(inputs := node.carriers())
                owners |= self._owners(inputs)
        return kept[::-1]

    def _owner(self, value: int) -> int:
        parents = self._parents
        while parents[value] != value:
            parents[value] = parents[parents[value]]
            value = parents[value]
        return value

    def _owners(self, values: Iterable[int]) -> set[int]:
        return set(map(self._owner, values))
