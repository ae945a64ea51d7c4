"""Leaving out the rows of a tensor that nothing reads.

A classifier of sequences reads one position of its last layer. Whatever treats each position apart,
such as a feed-forward block, then needs to run for that position alone, forwards and backwards.
"""

from __future__ import annotations

import collections
from typing import Any, NamedTuple

import attrs
import numpy as np

from fedcontract.torch.stored import ops
from fedcontract.torch.stored.flow import Flow
from fedcontract.torch.stored.graphs import Graph, Node, Ref
from fedcontract.torch.stored.payloads import MAX_NODES
from fedcontract.torch.tracing.samples import Shapes, fixed_size

_UNARY = ("dropout", "elu", "gelu", "leaky_relu", "neg", "relu", "sigmoid", "silu", "tanh")
_BINARY = ("add.Tensor", "div.Tensor", "mul.Tensor", "sub.Tensor")
_ATTENTION = "scaled_dot_product_attention"
_COSTLY = ("layer_norm", "linear", _ATTENTION)


class _Part(NamedTuple):
    """The piece at a `position`, if an axis is cut into `pieces` of equal size."""

    axis: int
    pieces: int
    position: int


_Needs = dict[str, _Part]  # By argument. A node needs all of any other.


def narrowed(graph: Graph, shapes: Shapes) -> Graph:
    """A graph with the same results, whose nodes compute only the parts that are read."""
    plan = _Plan(graph, shapes)
    writer = _Writer(graph, plan)
    for node in graph.nodes:
        writer.add(node)
    gains = any(node.op.name in _COSTLY for node in plan.needs) and len(writer.nodes) <= MAX_NODES
    return graph.keeping(writer.nodes if gains else graph.nodes)


class _Plan:
    """Which values shrink to which of their `parts`, and what each of their nodes `needs`."""

    def __init__(self, graph: Graph, shapes: Shapes) -> None:
        self.parts: dict[int, _Part] = {}
        self.needs: dict[Node, _Needs] = {}
        self.shapes, flow = shapes, Flow(graph)
        self._makers = {value: node for node in graph.nodes for value in node.outputs}
        asked = collections.defaultdict[int, set[_Part | None]](set)
        asked.update({value: {None} for value in graph.results})
        measured = set[tuple[int, int]]()
        for node in reversed(graph.nodes):
            if node.op.name == ops.SIZE:
                measured.add((node.inputs()[0], node.arguments["dim"]))
            if node.op.name in (ops.SIZE, ops.CHECK_SHAPE):
                continue
            needs = None
            if node.op.gives_one and not any(map(flow.is_written, [*node.inputs(), *node.outputs])):
                (value,) = node.outputs
                part = next(iter(asked[value])) if len(asked[value]) == 1 else None
                if node.op.name == "select.int":
                    needs = self._selected(node)
                elif part and (value, part.axis) not in measured:
                    if needs := self._needs(node, part):
                        self.parts[value] = part
            if needs:
                self.needs[node] = needs
            for name in node.arguments:
                for value in node.inputs(name):
                    asked[value].add((needs or {}).get(name))

    def _selected(self, node: Node) -> _Needs | None:
        shape = self.shapes[node.inputs("self")[0]]
        axis, index = node.arguments["dim"] % shape.shape[1], node.arguments["index"]
        size = fixed_size(shape, axis) or 0
        return (
            {"self": _Part(axis, size, index % size)} if size > 1 and type(index) is int else None
        )

    def _needs(self, node: Node, part: _Part) -> _Needs | None:
        """What a node needs to give a part of its output, if that is less than everything."""
        name, given = node.op.name, {**node.op.defaults, **node.arguments}
        shape, first = self.shapes[node.outputs[0]], next(iter(node.op.parameters))
        rank = shape.shape[1]
        axis: Any = part.axis
        if name in _BINARY:
            return self._broadcast(node, part, "self", "other")
        if node.op.draws(node.arguments) and not self._is_contiguous(node):
            return None
        if name == _ATTENTION:
            is_apart = part.axis == rank - 2 and not given["is_causal"]
            return self._broadcast(node, part, "query", "attn_mask") if is_apart else None
        if name == "linear":
            is_apart = part.axis < rank - 1 and self._broadcast(node, part, "bias") == {}
            axis = axis if is_apart else None
        elif name == "layer_norm":
            axis = axis if part.axis < rank - len(given["normalized_shape"]) else None
        elif name == "slice.Tensor":
            axis = None if given["dim"] % rank == axis else axis
        elif name == "permute":
            axis = given["dims"][axis] % rank
        elif name == "transpose.int":
            one, other = given["dim0"] % rank, given["dim1"] % rank
            axis = {one: other, other: one}.get(axis, axis)
        elif name in ("view", "reshape"):
            axis = _same_axis(self.shapes[node.inputs("self")[0]], shape, part)
        elif name not in (*_UNARY, "contiguous"):
            return None
        return None if axis is None else {first: part._replace(axis=axis)}

    def _broadcast(self, node: Node, part: _Part, *names: str) -> _Needs | None:
        shape, needs = self.shapes[node.outputs[0]], {}
        for name in names:
            for own in (self.shapes[x] for x in node.inputs(name) if x in self.shapes):
                axis = part.axis - shape.shape[1] + own.shape[1]
                if axis >= 0 and fixed_size(own, axis) != 1:
                    if not np.array_equal(own[:, axis], shape[:, part.axis]):
                        return None
                    needs[name] = part._replace(axis=axis)
        return needs

    def _is_contiguous(self, node: Node | None) -> bool:
        """Whether that is sure of a node's output. Dropout draws its mask in memory's order."""
        while node and node.op.name in _UNARY:
            node = self._makers.get(node.inputs()[0])
        return node is not None and node.op.name == "linear"


def _same_axis(before: Any, after: Any, part: _Part) -> int | None:
    """The axis whose pieces a change of shape turns into those of a part."""
    outer = after[:, : part.axis].prod(1)
    for axis in range(before.shape[1]):
        starts_there = np.array_equal(before[:, :axis].prod(1), outer)
        if starts_there and not (before[:, axis] % part.pieces).any():
            return axis
    return None


class _Writer:
    """Writes the nodes anew. A value that shrinks keeps its number and its rank."""

    def __init__(self, graph: Graph, plan: _Plan) -> None:
        self.nodes: list[Node] = []
        self._plan, self._values = plan, graph.size

    def add(self, node: Node) -> None:
        parts, given = self._plan.parts, dict(node.arguments)
        read = parts.get(node.inputs()[0]) if node.inputs() else None
        if read and node.op.name == ops.CHECK_SHAPE:
            given["shape"] = self._divided(node, given["shape"], read)
        elif read and node.op.name == "select.int":
            # A size that only seemed fixed must not give another row.
            rank = self._plan.shapes[given["self"].value].shape[1]
            shape = [1 if axis == read.axis else -1 for axis in range(rank)]
            self._new(node, ops.CHECK_SHAPE, self=given["self"], shape=shape)
            given["index"] = 0
        elif node.outputs and (part := parts.get(node.outputs[0])):
            for name, needed in self._plan.needs[node].items():
                if given[name].value not in parts:
                    given[name] = self._cut(node, given[name], needed)
            node, given = self._for_part(node, given, part)
        self.nodes.append(attrs.evolve(node, arguments=given))

    def _for_part(self, node: Node, given: Any, part: _Part) -> tuple[Node, dict[str, Any]]:
        if node.op.name in ("view", "reshape"):  # A part's strides may not allow a view.
            shape = self._divided(node, given.get("size") or given["shape"], part)
            return _as(node, "reshape"), {"self": given["self"], "shape": shape}
        if node.op.draws(given):  # The whole mask is drawn, so that every draw stays as it was.
            rank = self._plan.shapes[node.outputs[0]].shape[1]
            repeats = [part.pieces if axis == part.axis else 1 for axis in range(rank)]
            ones = self._new(node, "ones_like", self=given["input"])
            whole = self._new(node, "repeat", self=ones, repeats=repeats)
            mask = self._cut(node, self._new(node, "dropout", **given | {"input": whole}), part)
            return _as(node, "mul.Tensor"), {"self": given["input"], "other": mask}
        return node, given

    def _divided(self, node: Node, sizes: list[Any], part: _Part) -> list[Any]:
        size = sizes[part.axis]
        if isinstance(size, Ref):
            size = self._new(node, "fc.floordiv", a=size, b=part.pieces)
        elif size != -1:
            size //= part.pieces
        return [*sizes[: part.axis], size, *sizes[part.axis + 1 :]]

    def _cut(self, node: Node, tensor: Ref, part: _Part) -> Ref:
        split = self._new(
            node, "unflatten.int", self=tensor, dim=part.axis, sizes=[part.pieces, -1]
        )
        return self._new(node, "select.int", self=split, dim=part.axis, index=part.position)

    def _new(self, beside: Node, name: str, /, **arguments: Any) -> Ref:
        op, value = ops.named(name), self._values
        outputs = [value] * op.gives_one
        self.nodes.append(attrs.evolve(beside, op=op, arguments=arguments, outputs=outputs))
        self._values += 1
        return Ref(value)


def _as(node: Node, name: str) -> Node:
    return attrs.evolve(node, op=ops.named(name))
