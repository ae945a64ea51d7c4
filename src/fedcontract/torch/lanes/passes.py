"""A leaf for many lanes: its graph runs once under `vmap`, and autograd runs outside of that."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fedcontract.ir.failures import LeafError
from fedcontract.torch import devices
from fedcontract.torch.lanes import rules
from fedcontract.torch.lanes.mapping import mapped, outside, underlying, varies
from fedcontract.torch.lanes.masks import Layout, Masks, layouts_of_masks
from fedcontract.torch.lanes.values import Lanes, member, upload
from fedcontract.torch.running.interpreter import Interpreter
from fedcontract.torch.stored import ops, shapes
from fedcontract.torch.stored.graphs import Graph, Node
from fedcontract.torch.tensors import CPU, to_tensor
from fedcontract.types.parts import Array

_MOST_SHAPES = 256


class StoredLeaf(Protocol):
    """What lanes need of a `TorchLeaf`, which in turn needs them to map itself over records."""

    @property
    def name(self) -> str: ...
    @property
    def stored(self) -> tuple[list[Graph], list[Array]]: ...
    def graph_and_results(
        self, inputs: Sequence[Tensor], seed: Any
    ) -> tuple[Graph, list[Tensor]]: ...
    def checked_tensors(self, results: list[Tensor]) -> list[Tensor]: ...
    def repeatably(self) -> contextlib.AbstractContextManager[None]: ...


class Pass(NamedTuple):
    """How a leaf runs at some shapes.

    `specs` has each value's dtype and shape, and `size` is the bytes that are made for each lane.
    """

    graph: Graph
    masks: Sequence[Layout]
    specs: Sequence[Any]
    size: int


class LaneLeaf:
    """Gives what `leaf.call` gives, for each lane.

    The first sound lane of each new shape also runs alone. That picks the graph, and makes the
    checks that depend on how one client's tensors are laid out.
    """

    def __init__(self, leaf: StoredLeaf) -> None:
        self._leaf = leaf
        graphs, arrays = leaf.stored
        self.constants = [to_tensor(array) for array in arrays]
        self._interpreters: dict[Graph, Interpreter] = {}
        # Only the host reads a seed, and to fetch it back would wait for the device.
        nodes = [node for graph in graphs for node in graph.nodes if node.op.name != ops.SEED]
        self._on_device = {value for node in nodes for value in node.inputs()}
        self._on_device.update(value for graph in graphs for value in graph.results)
        self._passes: dict[object, Pass] = {}

    def pass_for(self, parts: Sequence[Any]) -> Pass:
        """The pass for the shapes of these parts."""
        key = tuple(x.rows.shape[1:] if type(x) is Lanes else x.shape for x in parts)
        if key not in self._passes:
            if len(self._passes) >= _MOST_SHAPES:
                self._passes.clear()
            self._passes[key] = self._first_sound(parts)
        return self._passes[key]

    def alone(self, parts: Sequence[Any], seed: Any) -> list[Tensor]:
        """The results for one client."""
        return self._leaf.graph_and_results([x.contiguous() for x in self._tensors(parts)], seed)[1]

    def together(self, rehearsed: Pass, parts: Sequence[Any], seed: Any) -> list[Any]:
        """The results for all lanes, given the pass for their shapes."""
        if (graph := rehearsed.graph) not in self._interpreters:
            self._interpreters[graph] = self.interpreter_of(graph)

        def checked(inputs: Sequence[Tensor], masks: Masks) -> list[Tensor]:
            return self._leaf.checked_tensors(self._interpreters[graph](inputs, masks))

        return self.in_lanes(checked, rehearsed.masks, parts, seed)

    def interpreter_of(self, graph: Graph) -> Interpreter:
        """What `in_lanes` can run for one of the leaf's graphs, or for a rewritten one."""
        return _LaneInterpreter(rules.rewritten(graph), self.constants, devices.device())

    def in_lanes(
        self,
        interpreter: Callable[[Sequence[Tensor], Masks], list[Tensor]],
        layouts: Sequence[Layout],
        parts: Sequence[Any],
        seed: Any,
    ) -> list[Any]:
        """An interpreter's results for all lanes, with each lane's own masks."""

        def run(seed: Any, *inputs: Tensor) -> list[Tensor]:
            return interpreter(inputs, Masks(layouts, seed))

        with self._leaf.repeatably():
            return mapped(run, [seed if seed is None else _as_it_is(seed), *self._tensors(parts)])

    def _tensors(self, parts: Sequence[Any]) -> list[Any]:
        return [
            _convert(part, upload) if at in self._on_device else _as_it_is(part)
            for at, part in enumerate(parts)
        ]

    def _first_sound(self, parts: Sequence[Any]) -> Pass:
        """A bad batch in the first lane must not make a new shape run unlike a known one."""
        count = max((len(x.rows) for x in parts if type(x) is Lanes), default=1)
        for lane in range(count - 1):
            with contextlib.suppress(LeafError):
                return self.rehearsed([member(part, lane) for part in parts])
        return self.rehearsed([member(part, count - 1) for part in parts])

    def rehearsed(self, parts: Sequence[Any]) -> Pass:
        """The pass for the shapes of one lane's parts, which it finds by running them."""
        inputs = [x.contiguous() for x in self._tensors(parts)]
        graph, _ = self._leaf.graph_and_results(inputs, 0)
        specs = shapes.of_values(graph, inputs, self._leaf.stored[1])
        rules.check_promotion(graph, specs)
        made = [specs[x] for node in graph.nodes if not node.op.viewed for x in node.outputs]
        size = sum(x.nbytes for x in made if type(x) is shapes.Spec)
        # The backward pass makes about as much again.
        return Pass(graph, layouts_of_masks(graph, self.constants, inputs), specs, 2 * size)


class _LaneInterpreter(Interpreter):
    """Runs inside `mapped`. What is written to, or has a gradient, is each lane's own."""

    def __init__(self, graph: Graph, constants: Sequence[Tensor], device: torch.device) -> None:
        super().__init__(graph, constants, device)
        self._writes = False  # The plain graph has shown that it writes to no argument.

    def _prepare(self, value: int, *, is_shared: bool) -> None:
        if self._flow.is_written(value):
            self._step(_copied if is_shared else _varying, [value], value)
        if value in self._sources:
            self._step(_watched, [value], value)

    def _add(self, node: Node) -> None:
        if node.op.name == ops.SEED:
            self._step(Masks.reseeded, [self._generator, *node.inputs()], self._generator)
        else:
            self._add_call(node)

    def _call_of(self, node: Node) -> tuple[Callable[..., Any], list[int]]:
        function, reads = super()._call_of(node)
        is_gradient = node.op.name == ops.GRADIENTS
        return functools.partial(_gradients, function) if is_gradient else function, reads


def _copied(tensor: Tensor) -> Tensor:
    with outside() as lanes:
        return lanes.lanes(lanes.rows(tensor).clone(memory_format=torch.contiguous_format))


def _varying(tensor: Tensor) -> Tensor:
    return tensor if varies(tensor) else _copied(tensor)


def _watched(tensor: Tensor) -> Tensor:
    with outside() as lanes:
        rows = lanes.rows(tensor)
        return lanes.lanes(rows if rows.requires_grad else rows.detach().requires_grad_())


def _gradients(differentiate: Any, scalar: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """No lane's scalar depends on another's tensors, so their sum has all lanes' gradients."""
    with outside() as lanes:
        with torch.enable_grad():
            total = lanes.rows(scalar).sum()
        slopes = differentiate(total, list(map(underlying, tensors)))
        # An optimizer's step is one kernel for many weights only if their layouts are the same.
        return [lanes.lanes(slope.contiguous()) for slope in slopes]


def _convert(value: Any, function: Callable[[Any], Tensor]) -> Any:
    return Lanes(function(value.rows)) if type(value) is Lanes else function(value)


def _as_it_is(value: Any) -> Any:
    """A value as tensors, on the host or the device that has it."""
    return _convert(value, lambda x: x if type(x) is Tensor else to_tensor(x, CPU))
