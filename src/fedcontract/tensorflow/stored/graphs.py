"""GraphDefs as they are stored: self-contained, and with the same bytes for the same program."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import attributes as function_attrs
from tensorflow.python.framework import op_def_registry

GraphDef: TypeAlias = tf.compat.v1.GraphDef
NodeDef: TypeAlias = tf.compat.v1.NodeDef
# A node before renaming: the name of its function, or "" at the top level, and its own name.
Place = tuple[str, str]

# A graph with prints, assertions or writes has a node of this name, which waits for them all.
EFFECTS = "effects"

# The option of a variable that has `tf.function` make it once, and keep it between calls.
LIFTING = "experimental_enable_variable_lifting"
# TensorFlow's name for a resource that belongs to one run, and is shared with no other.
ANONYMOUS = b"cd2c89b7-88b7-44c8-ad83-06c2a9158347"
_ANONYMOUS_TABLES = {
    "HashTableV2": "AnonymousHashTable",
    "MutableHashTableV2": "AnonymousMutableHashTable",
    "MutableHashTableOfTensorsV2": "AnonymousMutableHashTableOfTensors",
    "MutableDenseHashTableV2": "AnonymousMutableDenseHashTable",
}
# How `tf.debugging` labels an operand. The tensor's name depends on what was traced before.
_OPERAND_LABEL = re.compile(rb"\A([xy]) \(\S+:\d+\) = \Z")
_NAMING_ATTRS = frozenset(
    {"metadata", "debug_name", "container", "use_node_name_sharing", "seed", "seed2"}
)
MEANINGFUL_PRIVATE_ATTRS = frozenset(
    {
        function_attrs.XLA_COMPILE,
        "_lower_using_switch_merge",
        function_attrs.TF_DATA_FUNCTION,
        function_attrs.INPUT_SHAPES,
        function_attrs.NO_INLINE,
    }
)


def fresh_variable(initial: tf.Tensor) -> tf.Tensor:
    """The handle of a variable that is made anew on each run."""
    handle = tf.raw_ops.VarHandleOp(dtype=initial.dtype, shape=initial.shape, shared_name=ANONYMOUS)
    with tf.control_dependencies([tf.raw_ops.AssignVariableOp(resource=handle, value=initial)]):
        return tf.identity(handle)


def of_dataset(variant: tf.Tensor) -> GraphDef:
    """The graph that makes a dataset, with its data. Its node `_Retval` takes the dataset."""
    with tf.init_scope():
        stored = tf.raw_ops.DatasetToGraphV2(input_dataset=variant, external_state_policy=1)
    return GraphDef.FromString(stored.numpy())


def all_nodes(graph: GraphDef) -> Iterator[NodeDef]:
    """The nodes of a graph and of the functions in its library."""
    return itertools.chain(graph.node, *(function.node_def for function in graph.library.function))


def ancestors(
    nodes: Mapping[str, NodeDef], references: Iterable[str], *, controls: bool
) -> dict[str, NodeDef]:
    """The nodes from which these tensors are computed, and with `controls` those they wait for."""
    found, waiting = {}, list(references)
    while waiting:
        name = node_name(reference := waiting.pop())
        if name in nodes and name not in found and (controls or not reference.startswith("^")):
            found[name] = nodes[name]
            waiting += nodes[name].input
    return found


def with_defaults(node: NodeDef) -> NodeDef:
    """A node's op and attributes, with those that it leaves out because they have a default."""
    defaults = {each.name: each.default_value for each in op_def_registry.get(node.op).attr}
    return NodeDef(op=node.op, attr=defaults | dict(node.attr))


def dtypes_of(node: NodeDef) -> list[tuple[int, ...]]:
    """The numbers of the dtypes of an op's inputs, and those of its outputs."""
    definition, values = op_def_registry.get(node.op), with_defaults(node).attr
    sides = definition.input_arg, definition.output_arg
    return [tuple(each.type or values[each.type_attr].type for each in side) for side in sides]


def functions_of(node: NodeDef) -> list[Any]:
    """The references to library functions among a node's attributes."""
    values = [node.attr[key] for key in sorted(node.attr)]
    return [f for x in values for f in ([x.func] if x.HasField("func") else x.list.func)]


def make_call(graph: GraphDef, node: NodeDef, function: Any) -> None:
    """Turn a node into a call of a concrete function, which joins the graph's library."""
    definition, known = function.function_def, {x.signature.name for x in graph.library.function}
    if definition.signature.name not in known:
        graph.library.function.extend([definition, *function.graph.as_graph_def().library.function])
    node.op = "StatefulPartitionedCall" if definition.signature.is_stateful else "PartitionedCall"
    node.attr.clear()
    node.ClearField("experimental_type")
    node.attr["f"].func.name = definition.signature.name
    node.attr["Tin"].list.type[:] = [argument.type for argument in definition.signature.input_arg]
    node.attr["Tout"].list.type[:] = [argument.type for argument in definition.signature.output_arg]


def rename_functions(graph: GraphDef, rename: Callable[[str], str]) -> None:
    """Give each library function a new name, wherever it is mentioned."""
    names = {function.signature.name for function in graph.library.function}
    for node in all_nodes(graph):
        node.op = rename(node.op) if node.op in names else node.op
        for reference in functions_of(node):
            reference.name = rename(reference.name)
    for function in graph.library.function:
        function.signature.name = rename(function.signature.name)


def rename_inside(function: Any, rename: Callable[[str], str]) -> None:
    """Give a function's arguments and nodes new names, and name its results by position."""
    signature = function.signature
    names = {item.name: rename(item.name) for item in (*signature.input_arg, *function.node_def)}
    for argument in signature.input_arg:
        argument.name = names[argument.name]
    for node in function.node_def:
        _rename_node(node, names)
    returned = [_renamed(function.ret[result.name], names) for result in signature.output_arg]
    must_run = sorted(names[name] for name in function.control_ret.values())
    for field in ("ret", "control_ret", "arg_attr"):
        function.ClearField(field)
    for index, (result, reference) in enumerate(zip(signature.output_arg, returned, strict=True)):
        result.name = f"out{index}"
        function.ret[result.name] = reference
    signature.control_output[:] = must_run
    function.control_ret.update(zip(must_run, must_run, strict=True))


def canonical(graph: GraphDef, roots: Mapping[str, str]) -> tuple[GraphDef, dict[str, list[Place]]]:
    """What the roots need of a graph. They get the given names, and all else is named by position.

    Also returns, for each new name, where that node was and then the nodes that call it.
    """
    stored, places = GraphDef(versions=graph.versions), dict[str, list[Place]]()
    library = {function.signature.name: function for function in graph.library.function}
    function_names: dict[str, str] = {}
    fresh = (f"n{number}" for number in itertools.count())

    def add_functions(node: NodeDef, callers: list[Place]) -> None:
        for name in [node.op, *(reference.name for reference in functions_of(node))]:
            if name in library and name not in function_names:
                function_names[name] = f"f{len(function_names)}"
                function = stored.library.function.add()
                function.CopyFrom(library[name])
                rename_inside(function, lambda _: next(fresh))
                _drop_private(function.attr)
                for inner, old in zip(function.node_def, library[name].node_def, strict=True):
                    places[inner.name] = [(name, old.name), *callers]
                    add_functions(inner, places[inner.name])

    needed = ancestors({node.name: node for node in graph.node}, roots, controls=True)
    kept = [node for node in graph.node if node.name in needed]
    names = {node.name: next(fresh) for node in kept} | dict(roots)
    for node in kept:
        places[names[node.name]] = [("", node.name)]
        add_functions(node, places[names[node.name]])
        stored.node.append(node)
        _rename_node(stored.node[-1], names)
    for node in all_nodes(stored):
        _clean(node)
    rename_functions(stored, function_names.__getitem__)
    return stored, places


def node_name(reference: str) -> str:
    """The node that an input names."""
    return reference.lstrip("^").partition(":")[0]


def _renamed(reference: str, names: Mapping[str, str]) -> str:
    return reference.replace(node_name(reference), names[node_name(reference)], 1)


def _rename_node(node: NodeDef, names: Mapping[str, str]) -> None:
    inputs = [_renamed(reference, names) for reference in node.input]
    controls = sorted({reference for reference in inputs if reference.startswith("^")})
    node.input[:] = [reference for reference in inputs if not reference.startswith("^")] + controls
    node.name = names[node.name]


def _clean(node: NodeDef) -> None:
    node.ClearField("experimental_debug_info")
    _drop_private(node.attr)
    for key in _NAMING_ATTRS & set(node.attr):
        del node.attr[key]
    if node.op == "Const" and len(texts := node.attr["value"].tensor.string_val) == 1:
        texts[0] = _OPERAND_LABEL.sub(rb"\1 = ", texts[0])
    elif node.op == "VarHandleOp":
        node.attr["shared_name"].s = ANONYMOUS
    elif node.op in _ANONYMOUS_TABLES:
        node.op = _ANONYMOUS_TABLES[node.op]
        node.attr.pop("shared_name", None)


def _drop_private(attributes: Any) -> None:
    for key in [key for key in attributes if key.startswith("_")]:
        if key not in MEANINGFUL_PRIVATE_ATTRS:
            del attributes[key]
