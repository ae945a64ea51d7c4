"""Tracing a Python function that uses TensorFlow into a leaf."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import tensorflow as tf

from fedcontract.ir.leaves import check_local
from fedcontract.tensorflow.data import datasets
from fedcontract.tensorflow.leaf import TensorFlowLeaf
from fedcontract.tensorflow.lines import line_of_node
from fedcontract.tensorflow.specs import BUILDING, spec_of, to_tensor
from fedcontract.tensorflow.stored import captures, generators, graphs, signature
from fedcontract.tracing import draws
from fedcontract.tracing.computation import Computation
from fedcontract.tracing.context import Context, use_context
from fedcontract.tracing.signatures import Definition
from fedcontract.types import containers
from fedcontract.types.algebra import FunctionType, SequenceType, TensorType, Type
from fedcontract.types.mismatch import expect, mismatch
from fedcontract.types.parts import in_containers, part_types
from fedcontract.types.source import function_line, type_error
from fedcontract.types.values import infer_type, paired_parts, to_array


def trace_tensorflow(definition: Definition) -> TensorFlowLeaf:
    """Run a function on symbolic tensors, and keep its graph as a leaf."""
    if definition.parameter is not None:
        check_local(definition.parameter, definition.name)
    context = _Inlining()
    with BUILDING, use_context(context):
        function, result = _trace_with_control_flow(definition)
        graph, type_signature = function.graph, FunctionType(definition.parameter, result)
        roots = _roots(graph, type_signature)
        whole = captures.graph_with_captures(graph, definition.name)
    stored, places = graphs.canonical(whole, roots)
    captures.refuse_python_calls(stored, definition.name)
    signature.describe_datasets(stored, type_signature)
    return TensorFlowLeaf(
        definition.name,
        type_signature,
        stored.SerializeToString(deterministic=True),
        function_line(definition.function),
        functools.partial(line_of_node, graph, places, context.leaves),
        None if _holds_resources(graph) else function,
        functools.partial(_call_eagerly, definition, result, captures.variables_in(graph)),
    )


def _call_eagerly(
    definition: Definition, result: Type, handles: Sequence[tf.Tensor], tensors: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """Run a function on real tensors. `handles` are the variables that it closes over."""
    # A graph has copies of the variables that it closes over, so no call sees another's writes.
    before = [(handle, captures.variable_value(handle)) for handle in handles]
    try:
        with use_context(_Inlining(eager=True)):
            return _from_user(_call_on_tensors(definition, tensors), result)
    finally:
        for handle, value in before:
            if value is not None:
                tf.raw_ops.AssignVariableOp(resource=handle, value=value)


def _holds_resources(graph: Any) -> bool:
    return any(x.dtype == tf.resource for op in graph.get_operations() for x in op.outputs)


def _roots(graph: Any, type_signature: FunctionType) -> dict[str, str]:
    """The stored name of each node that is an argument or a result, or stands for the effects."""
    # The graph's inputs go on with its captures.
    arguments = zip(graph.inputs, signature.arguments_of(type_signature), strict=False)
    results = zip(graph.outputs, signature.results_of(type_signature), strict=True)
    roots = {tensor.op.name: name for tensor, name in (*arguments, *results)}
    if graph.control_outputs:
        with graph.as_default(), tf.control_dependencies(graph.control_outputs):
            roots[tf.no_op().name] = graphs.EFFECTS
    return roots


def _trace_with_control_flow(definition: Definition) -> tuple[Any, Type]:
    """Trace a function, with AutoGraph only if TensorFlow asks: it is slow and needs the source."""
    try:
        return _trace(definition)
    except (tf.errors.OperatorNotAllowedInGraphError, ValueError) as error:
        if "learning_rate=Tensor(" in str(error):
            error.add_note("Keras 3 takes a traced rate as a function: SGD(lambda: learning_rate).")
        # A `for` over a dataset ends in a `ValueError`, after some turns.
        if isinstance(error, ValueError) and "AutoGraph" not in str(error):
            raise
    autograph = tf.__internal__.autograph
    context = autograph.control_status_ctx()
    converted = autograph.tf_convert(
        definition.function, context, convert_by_default=True, user_requested=True
    )
    return _trace(attrs.evolve(definition, function=converted))


def _trace(definition: Definition) -> tuple[Any, Type]:
    parameter = definition.parameter
    result_types: list[Type] = []

    def traced(*tensors: tf.Tensor) -> list[tf.Tensor]:
        graph = tf.compat.v1.get_default_graph()
        graph.seed = None
        with tf.variable_creator_scope(_fresh_variables(graph)):
            result = _call_on_tensors(definition, tensors)
        result_types.append(infer_type(result))
        return _from_user(result, result_types[-1])

    specs = [] if parameter is None else map(spec_of, part_types(parameter))
    function = tf.function(traced, autograph=False).get_concrete_function(*specs)
    return function, result_types[-1]


def _call_on_tensors(definition: Definition, tensors: Sequence[tf.Tensor]) -> Any:
    """What a function returns, as tensors and datasets, given a tensor for each part."""
    parameter = definition.parameter
    argument = None if parameter is None else _to_user(parameter, tensors)
    with tf.variable_creator_scope(generators.create_variable):
        result = definition.call(argument)
    return containers.map_structure(lambda leaf: _returned(leaf, definition.name), result)


def _fresh_variables(graph: Any) -> Callable[..., Any]:
    """A creator of variables that live in the graph, and so start afresh on each call."""

    def create(next_creator: Callable[..., Any], **options: Any) -> Any:
        draws.excuse()
        # It belongs to a computation defined inside this one, or is a global generator's.
        if options.get(graphs.LIFTING) is False:
            return next_creator(**options)
        options[graphs.LIFTING], initial = False, options.get("initial_value")
        if tf.is_symbolic_tensor(initial):
            # TensorFlow refuses a graph's tensor here, but takes a function that returns one.
            return next_creator(**options | {"initial_value": lambda: initial})
        if tf.compat.v1.get_default_graph() is graph:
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


def _to_user(declared: Type, tensors: Sequence[tf.Tensor]) -> Any:
    """A value as a function sees it, from a tensor for each of its parts."""
    parts = [
        datasets.from_variant(tensor, part) if isinstance(part, SequenceType) else tensor
        for tensor, part in zip(tensors, part_types(declared), strict=True)
    ]
    return in_containers(declared, parts)


def _from_user(value: Any, declared: Type) -> list[tf.Tensor]:
    """A tensor for each part of a function's value."""
    return [_part(*pair) for pair in paired_parts(value, declared)]


def _part(value: Any, declared: Type) -> tf.Tensor:
    if isinstance(declared, SequenceType):
        return datasets.to_variant(value, datasets.adopt(value, declared).reading)
    assert isinstance(declared, TensorType)
    if not any(hasattr(type(leaf), "__tf_tensor__") for leaf in containers.flatten(value)):
        return to_tensor(to_array(value, declared))
    tensor = tf.convert_to_tensor(value)
    expect(declared, infer_type(tensor))
    return tensor


class _Inlining(Context):
    """Calls of computations while a TensorFlow function is being traced, or runs eagerly."""

    def __init__(self, *, eager: bool = False) -> None:
        self._eager = eager
        self.leaves: list[TensorFlowLeaf] = []

    def invoke(self, computation: Computation, argument: Any) -> Any:
        leaf, declared = computation.body, computation.type_signature
        if not isinstance(leaf, TensorFlowLeaf):
            raise type_error(
                f"{leaf.name} cannot be called inside a tf_computation, since it is not one.",
                "Call both from a federated computation.",
            )
        parts = [] if declared.parameter is None else _from_user(argument, declared.parameter)
        if self._eager and leaf.eager is not None:
            return _to_user(declared.result, leaf.eager(parts))
        if leaf.differentiable is not None:
            return _to_user(declared.result, leaf.differentiable(*parts))
        self.leaves.append(leaf)
        seed = tf.random.uniform([], -(2**62), 2**62 - 1, tf.int64) if leaf.is_random else None
        return _to_user(declared.result, leaf.inline(parts, seed))
