"""The dtypes and shapes that an op gives, found on the meta device, where tensors hold no data."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from fedcontract.torch.stored import conditions, listed, ops
from fedcontract.torch.stored.graphs import Graph, items_of, map_items
from fedcontract.torch.stored.payloads import MAX_ITEMS, MAX_RANK
from fedcontract.torch.tensors import torch_dtype
from fedcontract.types.parts import Array

# The ops whose sizes may depend on how much of a mask is true.
_FINDERS = ("argwhere", "masked_select", "nonzero", "nonzero_numpy", "where")
MASKED = (*_FINDERS, "index.Tensor", "index_put", "index_put_")

_META = torch.device("meta")
_REMEMBERED, _LONGEST_ENTRY = 20_000, 2_000


class Spec(NamedTuple):
    """A tensor's dtype and sizes."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        """The memory that such a tensor takes."""
        return self.dtype.itemsize * math.prod(self.shape)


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


def of_values(
    graph: Graph, inputs: Sequence[torch.Tensor], constants: Sequence[Array]
) -> list[Any]:
    """A `Spec` or a number for each value of a graph, at the shapes of some inputs."""
    whole = Graph(graph.inputs, graph.nodes, range(graph.size), (), graph.sparse_masks)
    return results_of(whole, [(x.dtype, tuple(x.shape)) for x in inputs], constants)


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
    if op.name == ops.LAYOUT:
        return []
    if op.is_own:
        result = op.function(*(arguments[name] for name in op.parameters))
        return [result] if op.gives_one else result
    if op.name in _FINDERS:
        return _found(op, arguments, sparse)
    if op.name in MASKED:
        arguments = {**arguments, "indices": _without_masks(arguments, sparse)}
    # As text, because 1, 1.0 and True are equal, and give different dtypes.
    if (found := _known.get(key := f"{op.name}{arguments}{torch.get_default_dtype()}")) is None:
        found = _infer(op, {**op.defaults, **arguments}, arguments)
        if len(_known) > _REMEMBERED:
            _known.clear()
        if len(key) + len(str(found)) <= _LONGEST_ENTRY:  # A file must not fill the memory.
            _known[key] = found
    return found


def _infer(op: ops.Op, full: Mapping[str, Any], arguments: Mapping[str, Any]) -> list[Spec]:
    conditions.check(op, full)
    if op.family in listed.RECURRENT:
        return _recurrent(full)
    if op.family == "one_hot" and full["num_classes"] < 0:
        raise NeedsValuesError("Give one_hot its num_classes.")
    if op.name in ("repeat_interleave.Tensor", "repeat_interleave.self_Tensor"):
        if full["output_size"] is None:
            raise NeedsValuesError("Give repeat_interleave its output_size.")
    _limit_work(op, full)
    if op.family == "bilinear":
        return _bilinear(full)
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


def _limit_work(op: ops.Op, full: Mapping[str, Any]) -> None:
    """Refuse arguments for which even the meta device would make tensors without end."""
    pieces = max(full.get("chunks", 0), full.get("sections", 0))
    if op.family in ("unbind", "split") and full["self"].shape:
        if isinstance(each := full.get("split_size", 1), int):
            pieces = full["self"].shape[full["dim"]] // max(each, 1)
    if pieces > MAX_ITEMS:
        raise ValueError(f"{op.family} may give at most {MAX_ITEMS:,} pieces.")
    if op.family == "diff" and full["n"] > MAX_RANK:
        raise ValueError(f"diff may be repeated at most {MAX_RANK} times.")
    if op.family == "roll" and len(full["shifts"]) > MAX_RANK:
        raise ValueError(f"roll may have at most {MAX_RANK} shifts.")
    if op.family == "meshgrid" and len(full["tensors"]) > MAX_RANK:
        raise ValueError(f"A tensor may have at most {MAX_RANK} dimensions.")


def _true_count(shape: Sequence[int], sparse: bool) -> int:
    whole = math.prod(shape)
    return min((whole + 1) // 2, max(whole - 1, 0)) if sparse else whole


def _found(op: ops.Op, given: Mapping[str, Any], sparse: bool) -> list[Spec]:
    tensor = given[next(iter(op.parameters))]
    if op.name == "masked_select":
        shape = np.broadcast_shapes(tensor.shape, given["mask"].shape)
        return [Spec(tensor.dtype, (_true_count(shape, sparse),))]
    count, rank = _true_count(tensor.shape, sparse), len(tensor.shape)
    if op.gives_one:
        return [Spec(torch.int64, (count, rank))]
    return [Spec(torch.int64, (count,))] * max(rank, 1)


def _without_masks(given: Mapping[str, Any], sparse: bool) -> list[Spec | None]:
    """The indices, with positions in the place of each mask."""
    shape, indices = given["self"].shape, list[Spec | None]()
    for index in given["indices"]:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            indices.append(index)
        elif shape[len(indices) :][: len(index.shape)] != index.shape:
            raise IndexError(f"A mask of the shape {index.shape} does not fit {shape}.")
        else:
            indices += [Spec(torch.int64, (_true_count(index.shape, sparse),))] * len(index.shape)
    return indices


def _bilinear(full: Mapping[str, Any]) -> list[Spec]:
    """Worked out here, since the meta device would go through every output feature."""
    first, second, weight = full["input1"], full["input2"], full["weight"]
    *rows, width = first.shape
    if second.shape[:-1] != tuple(rows) or weight.shape[1:] != (width, second.shape[-1]):
        raise ValueError(
            f"{weight.shape} does not fit the inputs {first.shape} and {second.shape}."
        )
    return [Spec(first.dtype, (*rows, weight.shape[0]))]


def _recurrent(full: Mapping[str, Any]) -> list[Spec]:
    """Worked out here, since the meta device would go through every step of the sequence."""
    sequence, states = full["input"], list(items_of(full["hx"]))
    width = (1 + full["bidirectional"]) * states[0].shape[2]
    return [Spec(sequence.dtype, (*sequence.shape[:2], width)), *states]
