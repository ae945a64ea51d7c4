"""Where `vmap` alone would not do what a leaf's graph does: other ops in their place, or a refusal.

An op that `vmap` itself refuses needs no mention, since its step then runs lane by lane.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from fedcontract.torch.lanes.mapping import outside, varies
from fedcontract.torch.stored import listed, ops
from fedcontract.torch.stored.flow import Flow
from fedcontract.torch.stored.graphs import Graph, Node
from fedcontract.torch.stored.shapes import Spec

# Whether these copy depends on how a tensor is laid out, which the axis of the lanes changes.
_MAY_COPY = frozenset(
    {"contiguous", "einsum", "flatten", "ravel", "reshape", "reshape_as", "to", "view", "view_as"}
)


def obstacles(graph: Graph, *, replaced: Container[str] = ()) -> Iterator[str]:
    """What keeps a graph from running on lanes, as a profile words it.

    `replaced` has the ops for which the caller has a rule of its own.
    """
    flow, maybe_copies = Flow(graph), list[int]()
    for node in (x for x in graph.nodes if x.op.family not in replaced):
        family = node.op.family
        if family in listed.RECURRENT:
            yield f"{family}, whose fused kernel takes one client's weights"
        elif family in listed.DRAWS:
            yield f"{family}, a random op other than dropout"
        elif family == "index_fill":
            yield f"{family}, where a bad index would reach another client"
        elif node.op.name == ops.GRADIENTS and any(map(flow.is_written, node.inputs("tensors"))):
            yield "a gradient for a tensor that is written to"
        elif node.op.name == ops.SEED and flow.is_written(*node.inputs()):
            yield "a seed that is written to"
        elif node.written() and any(flow.sharing(node.written(), maybe_copies)):
            yield f"{node.op.name}, which writes to what may be a view or a copy"
        elif family in _MAY_COPY:
            maybe_copies += node.outputs


def check_promotion(graph: Graph, specs: Sequence[Any]) -> None:
    """Refuse an op whose dtype depends on whether an operand has axes, since lanes add one.

    PyTorch computes with a float32 vector and a float64 scalar in float32.
    """
    for node in (x for x in graph.nodes if not x.op.is_own):
        operands = {specs[x] for x in node.inputs() if type(specs[x]) is Spec}
        for one, other in itertools.permutations(operands, 2):
            if not one.shape and one.dtype != other.dtype and _is_wider(one.dtype, other.dtype):
                raise NotImplementedError(
                    f"{node.op.family} mixes a scalar of {one.dtype} with {other.dtype}."
                )


def _is_wider(one: torch.dtype, other: torch.dtype) -> bool:
    """Whether it would win among tensors, and loses as a scalar."""
    scalar, vector = torch.zeros((), dtype=one), torch.zeros(1, dtype=other)
    return torch.result_type(scalar, vector) != torch.promote_types(one, other)


def rewritten(graph: Graph) -> Graph:
    """The graph for lanes. It counts on the plain graph to have passed at the same shapes."""
    nodes = [_with_rule(node) for node in graph.nodes if node.op.name != ops.LAYOUT]
    return attrs.evolve(graph, nodes=nodes)


def _with_rule(node: Node) -> Node:
    if (rule := _RULES.get(node.op.name)) is None:
        return node
    return attrs.evolve(node, op=attrs.evolve(node.op, function=rule))


def _require(condition: Tensor, message: str) -> tuple[()]:
    if not condition.bool()._is_all_true():
        raise ValueError(message)
    return ()


def _linear(tensor: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`vmap` would give the weights a transposed gradient. This transposes the smaller result."""
    is_usual = tensor.ndim == weight.ndim == 2 and (bias is None or bias.ndim == 1)
    if not (is_usual and varies(weight) and len(tensor) < weight.shape[1]):
        return torch.nn.functional.linear(tensor, weight, bias)
    with outside() as lanes:
        factors = lanes.rows(weight), lanes.rows(tensor).mT
        if bias is None:
            return lanes.lanes(torch.bmm(*factors).mT)
        return lanes.lanes(torch.baddbmm(lanes.rows(bias)[..., None], *factors).mT)


def _embedding(
    weight: Tensor, indices: Tensor, padding: int, scale_by_frequency: bool, _: bool
) -> Tensor:
    """`vmap` puts the lanes' tables end to end, and shifts each lane's indices to its own."""
    if not varies(weight):
        return torch.embedding(weight, indices)
    # So a bad index must become one that no shift makes good, and only one lane would have padding.
    is_valid = indices.clamp(0, len(weight) - 1) == indices
    safe = indices.where(is_valid, torch.iinfo(indices.dtype).min)
    rows = torch.embedding(weight, safe, -1, scale_by_frequency)
    return rows if padding < 0 else rows.where((indices != padding)[..., None], rows.detach())


def _one_hot(indices: Tensor, classes: int) -> Tensor:
    """`vmap` gives zeros for a class that does not exist, where this raises an error."""
    return indices.new_zeros(*indices.shape, classes).scatter(-1, indices[..., None], 1)


def _batch_norm(
    tensor: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any
) -> Any:
    """`vmap` would renew a copy of statistics that are not contiguous."""
    if rest[0]:
        with outside() as lanes:
            if not all(x is None or lanes.rows(x).is_contiguous() for x in (mean, variance)):
                raise NotImplementedError("Its running statistics are a part of another tensor.")
    return torch.batch_norm(tensor, weight, bias, mean, variance, *rest)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, *rest: Any, **named: Any
) -> Any:
    """Attention has no weights, so the lanes are only a larger batch for its fused kernels."""
    attend = torch.ops.aten.scaled_dot_product_attention
    given = [query, key, value] if mask is None else [query, key, value, mask]
    if {(x.ndim, len(x)) for x in given[:3]} != {(4, len(query))} or not any(map(varies, given)):
        return attend(query, key, value, mask, *rest, **named)
    if mask is not None:
        given[3] = mask.expand(len(query), *(1, 1, 1, *mask.shape)[-3:])
    with outside() as lanes:
        batches = [lanes.rows(x).flatten(0, 1) for x in given]
        result = attend(*[*batches, None][:4], *rest, **named)
        return lanes.lanes(result.unflatten(0, (lanes.count, len(query))))


_RULES: dict[str, Callable[..., Any]] = {
    ops.REQUIRE: _require,
    "batch_norm": _batch_norm,
    "embedding": _embedding,
    "linear": _linear,
    "max": Tensor.amax,  # `vmap` would give all of the gradient to the first of equal elements.
    "min": Tensor.amin,
    "one_hot": _one_hot,
    "scaled_dot_product_attention": _attention,
    "view": Tensor.reshape,
    "view_as": Tensor.reshape_as,
}
