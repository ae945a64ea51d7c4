"""The types that a stored graph takes and gives, and the check against those declared for it."""

from __future__ import annotations

import re
from collections.abc import Sequence

import tensorflow as tf

from fedcontract.tensorflow.specs import shaped, spec_of
from fedcontract.tensorflow.stored.graphs import GraphDef, NodeDef
from fedcontract.types.algebra import FunctionType, SequenceType, Type
from fedcontract.types.parts import part_types


def arguments_of(signature: FunctionType) -> dict[str, Type]:
    """The type of each part of the argument, by the name of its placeholder."""
    parts = [] if signature.parameter is None else part_types(signature.parameter)
    return {f"arg{index}": part for index, part in enumerate(parts)}


def results_of(signature: FunctionType) -> dict[str, Type]:
    """The type of each part of the result, by the name of its node."""
    return {f"result{index}": part for index, part in enumerate(part_types(signature.result))}


def describe_datasets(graph: GraphDef, signature: FunctionType) -> None:
    """Record the element types on each argument and result that is a dataset."""
    parts = arguments_of(signature) | results_of(signature)
    for node in graph.node:
        if isinstance(part := parts.get(node.name), SequenceType):
            for spec in _element_specs(part):
                node.attr["_element_types"].list.type.append(spec.dtype.as_datatype_enum)
                node.attr["_element_shapes"].list.shape.append(spec.shape.as_proto())


def check_nodes(graph: GraphDef, signature: FunctionType) -> None:
    """Raise a `TypeError` unless a graph's arguments and datasets are the declared ones."""
    arguments = arguments_of(signature)
    parts = arguments | results_of(signature)
    nodes = {node.name: node for node in graph.node if re.fullmatch(r"(arg|result)\d+", node.name)}
    if nodes.keys() != parts.keys():
        raise TypeError(f"Expected type {signature} but got a graph with {sorted(nodes)}.")
    for name, part in parts.items():
        node = nodes[name]
        if name in arguments:
            found = tf.TensorSpec(node.attr["shape"].shape, node.attr["dtype"].type)
            if not spec_of(part).is_subtype_of(found):
                raise _mismatch(part, [found], name)
        if isinstance(part, SequenceType) and _described(node) != _element_specs(part):
            raise _mismatch(part, _described(node), name)


def as_declared(tensor: tf.Tensor, declared: Type, name: str) -> tf.Tensor:
    """A graph's result, checked now as far as its shape is known, and otherwise when it runs."""
    spec = spec_of(declared)
    if not spec.is_compatible_with(tensor):
        raise _mismatch(declared, [tensor], name)
    return shaped(tensor, spec.shape)


def _element_specs(sequence: SequenceType) -> list[tf.TensorSpec]:
    return [spec_of(part) for part in part_types(sequence.element)]


def _described(node: NodeDef) -> list[tf.TensorSpec]:
    shapes, dtypes = node.attr["_element_shapes"].list.shape, node.attr["_element_types"].list.type
    return list(map(tf.TensorSpec, shapes, dtypes))


def _mismatch(declared: Type, found: Sequence[tf.TensorSpec], name: str) -> TypeError:
    specs = ", ".join(f"{spec.dtype.name} of shape {spec.shape}" for spec in found)
    return TypeError(f"Expected type {declared} but got {specs} at {name} of a graph.")
