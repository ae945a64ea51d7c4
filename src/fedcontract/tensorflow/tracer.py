"""Tracing a Python function that uses TensorFlow into a leaf."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from fedcontract.ir.leaves import check_local
from fedcontract.tensorflow import datasets, graphs
from fedcontract.tensorflow.captures import graph_with_captures, refuse_python_calls
from fedcontract.tensorflow.leaf import BUILDING, TensorFlowLeaf
from fedcontract.tensorflow.specs import spec_of, to_tensor
from fedcontract.tracing.computation import Computation
from fedcontract.tracing.context import Context, use_context
from fedcontract.tracing.signatures import Definition
from fedcontract.types import containers
from fedcontract.types.algebra import FunctionType, SequenceType, StructType, TensorType, Type
from fedcontract.types.mismatch import expect, mismatch
from fedcontract.types.parts import part_types
from fedcontract.types.source import Source, function_line, is_library_file, type_error
from fedcontract.types.values import infer_type, struct_members, to_array


def trace_tensorflow(definition: Definition) -> Computation:
    """Run a function on symbolic tensors, and keep its graph as a leaf."""
    if definition.parameter is not None:
        check_local(definition.parameter, definition.name)
    with BUILDING, tf.init_scope():
        try:
            graph, result = _trace(definition, autograph=False)
        except tf.errors.OperatorNotAllowedInGraphError:
            # AutoGraph is slow and needs the source, so it is used only for `if` and `for` on tensors.
            graph, result = _trace(definition, autograph=True)
        arguments = [
            tensor.op.name for tensor in graph.inputs[: len(graph.inputs) - len(graph.captures)]
        ]
        whole = graph_with_captures(graph, definition.name)
    stored, origins = graphs.canonical(
        whole, arguments, [tensor.op.name for tensor in graph.outputs]
    )
    refuse_python_calls(stored, definition.name)
    leaf = TensorFlowLeaf(
        definition.name,
        FunctionType(definition.parameter, result),
        stored.SerializeToString(deterministic=True),
        function_line(definition.function),
        lambda node: _line_of(graph, origins.get(node)),
    )
    return Computation(leaf, keyword=definition.keyword)


def _trace(definition: Definition, *, autograph: bool) -> tuple[Any, Type]:
    parameter = definition.parameter
    result_types: list[Type] = []

    def traced(*tensors: tf.Tensor) -> list[tf.Tensor]:
        graph = tf.compat.v1.get_default_graph()
        graph.seed = None
        argument = None if parameter is None else _to_user(parameter, iter(tensors))
        with use_context(_Inlining()), tf.variable_creator_scope(_fresh_variables(graph)):
            result = definition.call(
                argument, lambda whole: [x for _, x in containers.to_elements(whole)]
            )
            result = containers.map_structure(lambda leaf: _returned(leaf, definition.name), result)
        result_types.append(infer_type(result))
        return _from_user(result, result_types[-1])

    if autograph:
        definition = Definition(_with_autograph(definition.function), parameter, definition.spread)
    specs = [] if parameter is None else map(spec_of, part_types(parameter))
    return tf.function(traced, autograph=False).get_concrete_function(*specs).graph, result_types[
        -1
    ]


def _with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    autograph = tf.__internal__.autograph
    converted: Callable[..., Any] = autograph.tf_convert(
        function, autograph.control_status_ctx(), convert_by_default=True, user_requested=True
    )
    return converted


def _fresh_variables(graph: Any) -> Callable[..., Any]:
    """A creator of variables that live in the graph, and so start afresh on each call."""

    def create(next_creator: Callable[..., Any], **options: Any) -> Any:
        options["experimental_enable_variable_lifting"] = False
        if (
            tf.is_symbolic_tensor(options.get("initial_value"))
            or tf.compat.v1.get_default_graph() is graph
        ):
            return next_creator(**options)
        # One made by an inner `tf.function` outlives that call, as it would outside a graph.
        with graph.as_default():
            return next_creator(**options)

    return create


def _returned(leaf: Any, name: str) -> Any:
    if isinstance(leaf, tf.data.Dataset):
        return leaf
    if leaf is None:
        raise type_error(f"{name} returns None.", "Return a value, or () for nothing.")
    if isinstance(leaf, tf.SparseTensor | tf.RaggedTensor):
        raise type_error(
            f"{name} returns a {type(leaf).__name__}, for which there is no type.",
            "Return its components, or make it dense.",
        )
    if hasattr(type(leaf), "__tf_tensor__") or tf.is_tensor(leaf):
        return tf.convert_to_tensor(leaf)
    declared = infer_type(leaf)
    if not isinstance(declared, TensorType):
        raise mismatch("of a tensor or a dataset", declared, f"as the result of {name}")
    return to_tensor(to_array(leaf, declared))


def _to_user(declared: Type, tensors: Iterator[tf.Tensor]) -> Any:
    if isinstance(declared, StructType):
        members = [_to_user(member, tensors) for member in declared]
        return containers.build(declared.python_container, declared.field_names, members)
    if isinstance(declared, SequenceType):
        return datasets.from_variant(next(tensors), declared)
    return next(tensors)


def _from_user(value: Any, declared: Type) -> list[tf.Tensor]:
    if isinstance(declared, StructType):
        pairs = zip(struct_members(value, declared), declared, strict=True)
        return [tensor for member, wanted in pairs for tensor in _from_user(member, wanted)]
    if isinstance(declared, SequenceType):
        return [datasets.to_variant(value, datasets.adopt(value, declared).reading)]
    assert isinstance(declared, TensorType)
    if not any(hasattr(type(leaf), "__tf_tensor__") for leaf in containers.flatten(value)):
        return [to_tensor(to_array(value, declared))]
    tensor = tf.convert_to_tensor(value)
    expect(declared, infer_type(tensor))
    return [tensor]


class _Inlining(Context):
    """Calls of computations while a TensorFlow function is being traced."""

    def invoke(self, computation: Computation, argument: Any) -> Any:
        leaf, signature = computation.body, computation.type_signature
        if not isinstance(leaf, TensorFlowLeaf):
            raise type_error(
                f"The federated computation {leaf.name} cannot be called inside a tf_computation.",
                "Call both from a federated computation.",
            )
        parts = [] if signature.parameter is None else _from_user(argument, signature.parameter)
        bounds = np.iinfo(np.int64)
        seed = (
            tf.random.uniform([], bounds.min // 2, bounds.max // 2, tf.int64)
            if leaf.is_random
            else None
        )
        return _to_user(signature.result, iter(leaf.inline(parts, seed)))


def _line_of(graph: Any, name: str | None) -> Source | None:
    frames = [] if name is None else graph.get_operation_by_name(name).traceback
    own = [frame for frame in frames if not is_library_file(frame.filename)]
    return Source(own[-1].filename, own[-1].lineno) if own else None
