"""Graphs as bytes and back. Reading checks each argument against the schema of its op."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fedcontract.torch import graph_pb2 as pb
from fedcontract.torch import tensors
from fedcontract.torch.stored import ops
from fedcontract.torch.stored.graphs import Graph, Node, Ref
from fedcontract.types.parts import Array

MAX_GRAPHS, MAX_NODES, MAX_VALUES = 8, 100_000, 400_000
MAX_ITEMS, MAX_TEXT, MAX_RANK = 10_000, 1_000, 32

_FORMATS = {
    name: getattr(torch, name)
    for name in ("channels_last", "channels_last_3d", "contiguous_format", "preserve_format")
}
# The classes of the literals that each kind of parameter takes. A size may stand for a number.
_LITERALS: dict[str, tuple[type, ...]] = {
    "TensorType": (bool, int, float, complex),
    "NumberType": (bool, int, float, complex),
    "SymIntType": (int,),
    "IntType": (int,),
    "FloatType": (int, float),
    "BoolType": (bool,),
    "StringType": (str,),
    "ScalarTypeType": (torch.dtype,),
    "MemoryFormatType": (torch.memory_format,),
}
_TAKE_SIZES = ("TensorType", "NumberType", "SymIntType")


def write(traced: Sequence[tuple[Graph, Sequence[Array]]]) -> bytes:
    """The payload for some graphs, each with its constants. The same ones give the same bytes."""
    payload, numbers = pb.Payload(), dict[Any, int]()
    for graph, constants in traced:
        stored = payload.graphs.add(
            results=graph.results, sample_sizes=graph.sample_sizes, sparse_masks=graph.sparse_masks
        )
        for node in graph.nodes:
            arguments = node.arguments
            if node.op.name == ops.CONSTANT:
                array = constants[arguments["index"]]
                key = array.dtype.name, array.shape, array.tobytes()
                if key not in numbers:
                    payload.constants.add(dtype=key[0], shape=key[1], data=key[2])
                arguments = {"index": numbers.setdefault(key, len(numbers))}
            entry = stored.nodes.add(
                op=node.op.name, outputs=len(node.outputs), no_grad=node.no_grad
            )
            for name in filter(arguments.__contains__, node.op.parameters):
                is_list = isinstance(given := arguments[name], list)
                items = map(_write_item, given if is_list else [given])
                entry.arguments.add(name=name, items=items, is_list=is_list)
    return payload.SerializeToString(deterministic=True)


def _write_item(item: Any) -> pb.Item:
    match item:
        case None:
            return pb.Item()
        case Ref():
            return pb.Item(value=item.value)
        case bool():
            return pb.Item(flag=item)
        case int():
            return pb.Item(integer=item)
        case float():
            return pb.Item(real=item)
        case complex():
            return pb.Item(pair=pb.Complex(real=item.real, imag=item.imag))
        case str():
            return pb.Item(text=item)
        case torch.dtype():
            return pb.Item(dtype=tensors.numpy_dtype(item).name)
        case torch.memory_format():
            return pb.Item(memory_format=str(item).removeprefix("torch."))
    raise TypeError(f"An op's argument cannot be stored if it is a {type(item).__name__}.")


def op_names(payload: bytes) -> set[str]:
    """The name of every op, listed or not."""
    return {node.op for graph in pb.Payload.FromString(payload).graphs for node in graph.nodes}


def read(payload: bytes, inputs: int) -> tuple[list[Graph], list[Array]]:
    """The graphs and the constants in a payload, for an argument of so many parts."""
    message = pb.Payload.FromString(payload)
    if not message.graphs:
        raise ValueError("A PyTorch leaf has no graph.")
    _limit(len(message.graphs), MAX_GRAPHS, "graphs")
    constants = [_read_constant(constant) for constant in message.constants]
    return [_read_graph(graph, inputs, len(constants)) for graph in message.graphs], constants


def _limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"A PyTorch leaf has {count:,} {what}, but the limit is {limit:,}.")


def _read_constant(constant: pb.Constant) -> Array:
    dtype, data = tensors.numpy_dtype(_one_of(tensors.DTYPES, constant.dtype)), constant.data
    _limit(len(constant.shape), MAX_RANK, "dimensions in a constant")
    if math.prod(constant.shape) * dtype.itemsize != len(data):
        raise ValueError(f"A constant of the shape {constant.shape} has {len(data):,} bytes.")
    if dtype == np.bool_ and data.strip(b"\0\1"):
        raise ValueError("A constant of booleans has a byte that is neither 0 nor 1.")
    return np.frombuffer(data, dtype).reshape(tuple(constant.shape))


def _read_graph(graph: pb.Graph, inputs: int, constants: int) -> Graph:
    _limit(len(graph.nodes), MAX_NODES, "ops in a graph")
    is_tensor, nodes = [True] * inputs, []
    for entry in graph.nodes:
        op = ops.named(entry.op)
        arguments = {x.name: _read_argument(op, x, is_tensor) for x in entry.arguments}
        if len(arguments) != len(entry.arguments):
            raise ValueError(f"{op.name} is given an argument twice.")
        if missing := op.parameters.keys() - {*arguments, *op.defaults, *ops.SUPPLIED}:
            raise ValueError(f"{op.name} lacks its argument {min(missing)}.")
        if op.name == ops.CONSTANT and not 0 <= arguments["index"] < constants:
            raise ValueError(f"There is no constant number {arguments['index']}.")
        _limit(entry.outputs, MAX_ITEMS, "outputs of one op")
        _limit(end := len(is_tensor) + entry.outputs, MAX_VALUES, "values in a graph")
        nodes.append(Node(op, arguments, range(len(is_tensor), end), entry.no_grad))
        is_tensor += [op.gives_tensors] * entry.outputs
    if not all(value < len(is_tensor) and is_tensor[value] for value in graph.results):
        raise ValueError("A result of a PyTorch leaf is not one of its tensors.")
    return Graph(inputs, nodes, list(graph.results), list(graph.sample_sizes), graph.sparse_masks)


def _read_argument(op: ops.Op, argument: pb.Argument, is_tensor: Sequence[bool]) -> Any:
    if argument.name not in op.parameters or argument.name in ops.SUPPLIED:
        raise ValueError(f"{op.name} takes no argument {argument.name!r:.100} from a file.")
    _limit(len(argument.items), MAX_ITEMS, "items in a list")
    items = [_read_item(item) for item in argument.items]
    given = items[0] if len(items) == 1 and not argument.is_list else items
    wanted = op.parameters[argument.name].real_type
    if argument.is_list != (given is items) or not _fits(given, wanted, is_tensor):
        raise TypeError(f"{op.name} takes {wanted} as {argument.name}, but got {given!r:.100}.")
    return given


def _read_item(item: pb.Item) -> Any:
    match field := item.WhichOneof("item"):
        case None:
            return None
        case "value":
            return Ref(item.value)
        case "dtype":
            return _one_of(tensors.DTYPES, item.dtype)
        case "memory_format":
            return _one_of(_FORMATS, item.memory_format)
        case "pair":
            return complex(item.pair.real, item.pair.imag)
    _limit(len(item.text), MAX_TEXT, "characters in an argument")
    return getattr(item, field)


def _one_of(choices: dict[str, Any], name: str) -> Any:
    if name not in choices:
        raise ValueError(f"Expected one of {', '.join(choices)} but got {name!r:.100}.")
    return choices[name]


def _fits(given: Any, wanted: Any, is_tensor: Sequence[bool]) -> bool:
    kind = wanted.kind()
    if kind == "OptionalType":
        return given is None or _fits(given, wanted.getElementType(), is_tensor)
    if kind == "ListType":
        element = wanted.getElementType()
        return isinstance(given, list) and all(_fits(x, element, is_tensor) for x in given)
    if isinstance(given, Ref):
        if given.value >= len(is_tensor):
            return False
        return kind == "TensorType" if is_tensor[given.value] else kind in _TAKE_SIZES
    return type(given) in _LITERALS.get(kind, ())
