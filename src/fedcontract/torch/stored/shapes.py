"""The dtypes and shapes that an op gives, found on the meta device, where tensors hold no data."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fedcontract.torch.stored import listed, ops
from fedcontract.torch.stored.graphs import Graph, items_of, map_items
from fedcontract.torch.stored.payloads import MAX_ITEMS, MAX_RANK
from fedcontract.torch.tensors import torch_dtype
from fedcontract.types.parts import Array

MASKED = ("index", "index_put", "masked_select", "nonzero")

_META = torch.device("meta")
_REMEMBERED = 20_000


class Spec(NamedTuple):
    """A tensor's dtype and sizes."""

    dtype: torch.dtype
    shape: tuple[int, ...]


class NeedsValuesError(Exception):
    """The shape of an op's result depends on what its arguments hold."""


_known: dict[str, Sequence[Any]] = {}


def results_of(
    graph: Graph, parameters: Sequence[tuple[torch.dtype, Any]], constants: Sequence[Array]
) -> list[Spec]:
    """What a graph gives at its sample sizes, or a `ValueError` if an op cannot run."""
    if len(graph.sample_sizes) != sum(shape.count(None) for _, shape in parameters):
        raise ValueError("A graph needs one sample for each unknown size.")
    samples = iter(graph.sample_sizes)
    values: list[Any] = [
        Spec(dtype, tuple(next(samples) if size is None else size for size in shape))
        for dtype, shape in parameters
    ]
    for node in graph.nodes:
        try:
            if node.op.name == ops.CONSTANT:
                array = constants[node.arguments["index"]]
                outputs: Any = [Spec(torch_dtype(array.dtype), array.shape)]
            else:
                given = node.given(values.__getitem__)
                outputs = infer(node.op, given, sparse=graph.sparse_masks)
        except Exception as error:  # PyTorch raises errors of many classes.
            raise ValueError(f"{node.op.name} cannot take its arguments: {error!r:.300}") from error
        if len(outputs) != len(node.outputs):
            raise ValueError(f"{node.op.name} has {len(outputs)} outputs, not {len(node.outputs)}.")
        values += outputs
    return [values[value] for value in graph.results]


def infer(op: ops.Op, arguments: Mapping[str, Any], *, sparse: bool = False) -> Sequence[Any]:
    """A `Spec` or a number for each output, given one for each argument.

    A mask counts as all true, or as half true if `sparse`.
    """
    if op.name == ops.GRADIENTS:
        return _gradients(**arguments)
    if op.name in (ops.SEED, ops.REQUIRE):
        return _scalar(op, arguments[next(iter(op.parameters))])
    if op.name in (ops.DATA, ops.NO_BACKWARD):
        return [arguments["self"]]
    if op.is_own:
        result = op.function(*(arguments[name] for name in op.parameters))
        return [result] if op.gives_one else result
    if op.family in MASKED:
        op, arguments = _without_masks(op, dict(arguments), sparse)
    # As text, because 1, 1.0 and True are equal, and give different dtypes.
    if (found := _known.get(key := f"{op.name}{arguments}")) is None:
        if len(_known) > _REMEMBERED:
            _known.clear()
        found = _known[key] = _infer(op, {**op.defaults, **arguments}, arguments)
    return found


def _infer(op: ops.Op, full: Mapping[str, Any], arguments: Mapping[str, Any]) -> list[Spec]:
    if op.family in listed.RECURRENT:
        return _recurrent(op, full)
    if op.family == "one_hot" and full["num_classes"] < 0:
        raise NeedsValuesError("Give one_hot its num_classes.")
    if op.name in ("repeat_interleave.Tensor", "repeat_interleave.self_Tensor"):
        if full["output_size"] is None:
            raise NeedsValuesError("Give repeat_interleave its output_size.")
    _limit_pieces(op, full)
    given = map_items(_on_meta, arguments) | op.supplied(_META)
    if "generator" in op.parameters:
        given["generator"] = None
    with torch.no_grad():
        result = op.function(**given)
    specs = [Spec(x.dtype, tuple(x.shape)) for x in ([result] if op.gives_one else result)]
    if any(len(spec.shape) > MAX_RANK for spec in specs):
        raise ValueError(f"A tensor may have at most {MAX_RANK} dimensions.")
    return specs


def _on_meta(item: Any) -> Any:
    if isinstance(item, Spec):
        return torch.empty(item.shape, dtype=item.dtype, device=_META)
    return item


def _gradients(scalar: Any, tensors: Sequence[Any]) -> Sequence[Spec]:
    if not all(isinstance(x, Spec) and x.dtype.is_floating_point for x in (scalar, *tensors)):
        raise TypeError("Gradients are of a floating-point scalar, and for floating-point tensors.")
    if scalar.shape:
        raise TypeError(f"Gradients are of a scalar, but this has the shape {list(scalar.shape)}.")
    return tensors


def _scalar(op: ops.Op, given: Spec) -> Sequence[Spec]:
    if op.name == ops.SEED and given != (torch.int64, ()):
        raise TypeError(f"A seed is an int64 scalar, but got {given.dtype}{list(given.shape)}.")
    if math.prod(given.shape) != 1:
        raise TypeError(f"A condition is one value, but this has the shape {list(given.shape)}.")
    return []


def _limit_pieces(op: ops.Op, full: Mapping[str, Any]) -> None:
    """Refuse to cut a tensor into more pieces than a node has outputs, before they are made."""
    pieces = max(full.get("chunks", 0), full.get("sections", 0))
    if op.family in ("unbind", "split", "unsafe_split") and full["self"].shape:
        if isinstance(each := full.get("split_size", 1), int):
            pieces = full["self"].shape[full["dim"]] // max(each, 1)
    if pieces > MAX_ITEMS:
        raise ValueError(f"{op.family} may give at most {MAX_ITEMS:,} pieces.")
    if op.family == "diff" and full["n"] > MAX_RANK:
        raise ValueError(f"diff may be repeated at most {MAX_RANK} times.")
    if op.family == "meshgrid" and len(full["tensors"]) > MAX_RANK:
        raise ValueError(f"A tensor may have at most {MAX_RANK} dimensions.")


def _without_masks(op: ops.Op, given: dict[str, Any], sparse: bool) -> tuple[ops.Op, Any]:
    """An op that gives the same shapes, and takes positions where this one takes a mask."""

    def count(shape: Sequence[int]) -> int:
        whole = math.prod(shape)
        return min((whole + 1) // 2, max(whole - 1, 0)) if sparse else whole

    tensor = given["self"]
    if op.family == "nonzero":
        size = [count(tensor.shape), len(tensor.shape)]
        return ops.named("zeros"), {"size": size, "dtype": torch.int64}
    if op.family == "masked_select":
        shape = torch.broadcast_shapes(tensor.shape, given["mask"].shape)
        return ops.named("zeros"), {"size": [count(shape)], "dtype": tensor.dtype}
    indices: list[Any] = []
    for index in given["indices"]:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            indices.append(index)
        elif tensor.shape[len(indices) :][: len(index.shape)] != index.shape:
            raise IndexError(f"A mask of the shape {index.shape} does not fit {tensor.shape}.")
        else:
            indices += [Spec(torch.int64, (count(index.shape),))] * len(index.shape)
    return op, {**given, "indices": indices}


def _recurrent(op: ops.Op, full: Mapping[str, Any]) -> list[Spec]:
    """Worked out here, since the meta device would go through every step of the sequence."""
    sequence, states = full["input"], list(items_of(full["hx"]))
    directions = 1 + full["bidirectional"]
    if len(states) != 1 + (op.family == "lstm") or {len(x.shape) for x in (sequence, *states)} != {
        3
    }:
        raise ValueError(f"{op.family} takes a sequence and states of three dimensions each.")
    leading = full["num_layers"] * directions, sequence.shape[not full["batch_first"]]
    if any(state.shape[:2] != leading for state in states):
        raise ValueError(f"{op.family} needs states whose shapes begin with {leading}.")
    shapes = [(*sequence.shape[:2], directions * states[0].shape[2]), *(x.shape for x in states)]
    return [Spec(sequence.dtype, shape) for shape in shapes]
