"""Programs, types and tensors to and from their protobuf messages."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from fedcontract.ir import computation_pb2 as pb
from fedcontract.ir import nodes
from fedcontract.ir.arithmetic import Arithmetic
from fedcontract.ir.leaves import Leaf, kind_named
from fedcontract.types import algebra, dtypes
from fedcontract.types.mismatch import mismatch
from fedcontract.types.parts import Array

Entry = TypeVar("Entry")

_PLACEMENTS = {pb.PLACEMENT_CLIENTS: algebra.CLIENTS, pb.PLACEMENT_SERVER: algebra.SERVER}
_PLACEMENT_CODES = {None: pb.PLACEMENT_UNSPECIFIED} | {v: k for k, v in _PLACEMENTS.items()}
_CONTAINERS: dict[pb.Container, type] = {
    pb.CONTAINER_TUPLE: tuple,
    pb.CONTAINER_LIST: list,
    pb.CONTAINER_DICT: dict,
    pb.CONTAINER_ORDERED_DICT: collections.OrderedDict,
}
_CONTAINER_CODES: dict[type | None, pb.Container] = {v: k for k, v in _CONTAINERS.items()}


def encode_tensor(array: Array) -> pb.Tensor:
    """An array as a message."""
    dtype = dtypes.to_dtype(array.dtype)
    message = pb.Tensor(dtype=dtypes.dtype_name(dtype), dimensions=array.shape)
    if dtype == dtypes.STRING:
        message.strings.extend(array.flat)
    else:
        message.content = array.astype(dtype.newbyteorder("<"), copy=False).tobytes()
    return message


def decode_tensor(message: pb.Tensor) -> Array:
    """A message as an array. Raises `ValueError` if the content does not fill the shape."""
    dtype = dtypes.to_dtype(message.dtype)
    if dtype == dtypes.STRING:
        flat = np.array(list(message.strings), dtype=object)
    else:
        flat = np.frombuffer(message.content, dtype.newbyteorder("<")).astype(dtype, copy=False)
    return flat.reshape(tuple(message.dimensions))


def encode_module(root: nodes.Body) -> pb.Module:
    """A computation as tables of types and functions, with no entry twice."""
    encoder = _Encoder()
    for body in nodes.bodies_in(root):
        encoder.add_function(body)
    return encoder.module


def decode_module(module: pb.Module) -> nodes.Body:
    """The computation in a module. Each program's types are inferred again; a leaf's are not."""
    types: list[algebra.Type] = []
    for entry in module.types:
        types.append(_decode_type(entry, [_earlier(types, index) for index in entry.children]))
    bodies: list[nodes.Body] = []
    for function in module.functions:
        bodies.append(_decode_function(function, types, bodies))
    root = _earlier(bodies, len(bodies) - 1)
    if isinstance(root, nodes.Program) and root.captures:
        raise ValueError(f"{root.name} captures values that are not in the file.")
    return root


class _Encoder:
    def __init__(self) -> None:
        self.module = pb.Module()
        self._types: dict[bytes, int] = {}
        self._functions: dict[bytes, int] = {}
        self._positions: dict[nodes.Body, int] = {}

    def add_function(self, body: nodes.Body) -> None:
        entry = pb.Function(name=body.name, type=self._type(body.type_signature))
        if isinstance(body, Leaf):
            entry.leaf.CopyFrom(pb.Leaf(kind=body.kind, payload=body.payload))
        else:
            entry.program.CopyFrom(
                pb.Program(nodes=map(self._node, body.nodes), result=body.result)
            )
        position = self._functions.setdefault(entry.SerializeToString(), len(self._functions))
        if position == len(self.module.functions):
            self.module.functions.append(entry)
        self._positions[body] = position

    def _type(self, encoded: algebra.Type) -> int:
        entry = pb.Type(children=[self._type(child) for child in encoded.children()])
        match encoded:
            case algebra.TensorType(dtype=dtype, shape=shape):
                entry.tensor.dtype = dtypes.dtype_name(dtype)
                entry.tensor.unknown_rank = shape is None
                entry.tensor.dimensions.extend(-1 if size is None else size for size in shape or ())
            case algebra.StructType():
                entry.struct.CopyFrom(_encode_fields(encoded.field_names, encoded.python_container))
            case algebra.SequenceType():
                entry.sequence.SetInParent()
            case algebra.FunctionType():
                entry.function.SetInParent()
            case algebra.FederatedType():
                entry.federated.placement = _PLACEMENT_CODES[encoded.placement]
                entry.federated.all_equal = encoded.all_equal
        position = self._types.setdefault(entry.SerializeToString(), len(self._types))
        if position == len(self.module.types):
            self.module.types.append(entry)
        return position

    def _node(self, node: nodes.Node) -> pb.Node:
        entry = pb.Node(inputs=node.inputs)
        match node.op:
            case nodes.Parameter(declared):
                entry.parameter = self._type(declared)
            case nodes.Capture(declared):
                entry.capture = self._type(declared)
            case nodes.Constant(array):
                entry.constant.CopyFrom(encode_tensor(array))
            case nodes.Pack(names, container):
                entry.pack.CopyFrom(_encode_fields(names, container))
            case nodes.Select(index):
                entry.select = index
            case nodes.Function(body):
                entry.function = self._positions[body]
            case nodes.Call():
                entry.call.SetInParent()
            case nodes.Intrinsic(name, placement, numbers):
                entry.intrinsic.name, entry.intrinsic.placement = name, _PLACEMENT_CODES[placement]
                entry.intrinsic.numbers.extend(numbers)
            case Arithmetic(name, integers, text):
                entry.arithmetic.CopyFrom(
                    pb.Node.Arithmetic(name=name, integers=integers, text=text)
                )
        return entry


def _encode_fields(names: Sequence[str | None], container: type | None) -> pb.Fields:
    code = _CONTAINER_CODES.get(container, pb.CONTAINER_UNSPECIFIED)
    return pb.Fields(names=[name or "" for name in names], container=code)


def _decode_fields(fields: pb.Fields) -> nodes.Pack:
    container = _CONTAINERS.get(fields.container)
    if container is not None and issubclass(container, dict) and not all(fields.names):
        raise ValueError("A dict has a field with no name.")
    return nodes.Pack(tuple(name or None for name in fields.names), container)


def _earlier(table: Sequence[Entry], index: int) -> Entry:
    if not 0 <= index < len(table):
        raise ValueError(f"Entry {index} of a table is used before it is defined.")
    return table[index]


def _decode_type(entry: pb.Type, children: list[algebra.Type]) -> algebra.Type:
    match entry.WhichOneof("kind"), children:
        case "tensor", []:
            shape = [None if size == -1 else size for size in entry.tensor.dimensions]
            return algebra.TensorType(
                entry.tensor.dtype, None if entry.tensor.unknown_rank else shape
            )
        case "struct", _:
            return _decode_fields(entry.struct).infer(*children)
        case "sequence", [element]:
            return algebra.SequenceType(element)
        case "function", [result]:
            return algebra.FunctionType(None, result)
        case "function", [parameter, result]:
            return algebra.FunctionType(parameter, result)
        case "federated", [member] if entry.federated.placement in _PLACEMENTS:
            placement = _PLACEMENTS[entry.federated.placement]
            return algebra.FederatedType(member, placement, entry.federated.all_equal)
    raise ValueError("A type is malformed.")


def _decode_function(
    entry: pb.Function, types: Sequence[algebra.Type], bodies: Sequence[nodes.Body]
) -> nodes.Body:
    declared = _earlier(types, entry.type)
    if not isinstance(declared, algebra.FunctionType):
        raise mismatch("of a function", declared, f"for {entry.name}")
    if entry.HasField("leaf"):
        return kind_named(entry.leaf.kind).load(entry.name, declared, entry.leaf.payload)
    builder = nodes.Builder(entry.name)
    for node in entry.program.nodes:
        builder.add(_decode_op(node, types, bodies), node.inputs)
    program = builder.finish(entry.program.result)
    if program.type_signature != declared:
        raise mismatch(declared, program.type_signature, f"for {entry.name}")
    return program


def _decode_op(
    node: pb.Node, types: Sequence[algebra.Type], bodies: Sequence[nodes.Body]
) -> nodes.Op:
    match node.WhichOneof("op"):
        case "parameter":
            return nodes.Parameter(_earlier(types, node.parameter))
        case "capture":
            return nodes.Capture(_earlier(types, node.capture))
        case "constant":
            return nodes.Constant(decode_tensor(node.constant))
        case "pack":
            return _decode_fields(node.pack)
        case "select":
            return nodes.Select(node.select)
        case "function":
            return nodes.Function(_earlier(bodies, node.function))
        case "call":
            return nodes.Call()
        case "intrinsic":
            stored = node.intrinsic
            placement = _PLACEMENTS.get(stored.placement)
            return nodes.Intrinsic(stored.name, placement, tuple(stored.numbers))
        case "arithmetic":
            op = node.arithmetic
            return Arithmetic(op.name, tuple(op.integers), op.text)
    raise ValueError("A node has no operation.")
