"""A graph in memory: nodes that give numbered values."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from fedcontract.torch.stored import listed, ops
from fedcontract.types.source import Source


@attrs.frozen
class Ref:
    """An earlier value, as an argument."""

    value: int


@attrs.frozen(eq=False)
class Node:
    """An op with its arguments: literals, `Ref`s and lists of those. `line` is not stored."""

    op: ops.Op
    arguments: Mapping[str, Any]
    outputs: Sequence[int]
    no_grad: bool = False
    line: Source | None = None

    def inputs(self, *names: str) -> list[int]:
        """The values in the named arguments, or in all."""
        given = [self.arguments.get(name) for name in names or self.arguments]
        return [item.value for x in given for item in items_of(x) if isinstance(item, Ref)]

    def carriers(self) -> list[int]:
        """The inputs to which a gradient may go back from the outputs."""
        family = self.op.family
        if family in listed.WITHOUT_GRADIENT or family == ops.DATA or self.op.is_about_sizes:
            return []
        return self.inputs("self") if family.endswith("_as") else self.inputs()

    def written(self) -> list[int]:
        """The values that the node writes to."""
        names = self.op.written(self.arguments)
        return self.inputs(*names) if names else []

    def given(self, value_of: Callable[[int], Any]) -> dict[str, Any]:
        """The arguments, with something else in the place of each `Ref`."""
        return map_items(lambda x: value_of(x.value) if isinstance(x, Ref) else x, self.arguments)


@attrs.frozen(eq=False)
class Graph:
    """One way through a function. Its first values are its `inputs` arguments."""

    inputs: int
    nodes: Sequence[Node]
    results: Sequence[int]
    sample_sizes: Sequence[int] = ()
    sparse_masks: bool = False

    @property
    def size(self) -> int:
        """The number of values."""
        return self.inputs + sum(len(node.outputs) for node in self.nodes)

    @property
    def fails(self) -> bool:
        """Whether the graph stands for sizes at which the function raised an error."""
        return bool(self.nodes) and self.nodes[-1].op.name == ops.FAIL

    @property
    def needs_seed(self) -> bool:
        """Whether an op draws before the graph has set a seed of its own."""
        unseeded = itertools.takewhile(lambda node: node.op.name != ops.SEED, self.nodes)
        return any(node.op.draws(node.arguments) for node in unseeded)

    def keeping(self, nodes: Sequence[Node]) -> Graph:
        """The graph with only some of its nodes, numbered anew."""
        numbers = {value: value for value in range(self.inputs)}
        kept = []
        for node in nodes:
            arguments = node.given(lambda value: Ref(numbers[value]))
            outputs = range(len(numbers), len(numbers) + len(node.outputs))
            numbers.update(zip(node.outputs, outputs, strict=True))
            kept.append(attrs.evolve(node, arguments=arguments, outputs=outputs))
        return attrs.evolve(self, nodes=kept, results=[numbers[x] for x in self.results])


def items_of(argument: Any) -> Iterator[Any]:
    """The items of a list, or the one of any other argument."""
    return iter(argument if isinstance(argument, list) else [argument])


def map_items(function: Callable[[Any], Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments with a function applied to each item."""
    return {
        name: [function(item) for item in x] if isinstance(x, list) else function(x)
        for name, x in arguments.items()
    }
