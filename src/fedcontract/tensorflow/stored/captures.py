"""Copying what a traced function closes over into its graph, so that the graph stands alone."""

from __future__ import annotations

import itertools
import uuid
from typing import Any

import tensorflow as tf

from fedcontract.tensorflow.stored import generators, graphs
from fedcontract.types.source import type_error

_KEY_DTYPES = (tf.string, tf.int64, tf.int32)
_VALUE_DTYPES = (*_KEY_DTYPES, tf.float32, tf.float64, tf.bool)
_OWN_STATE = {
    "ShuffleDatasetV3": "DummySeedGenerator",
    "RandomDatasetV2": "DummySeedGenerator",
    "CacheDatasetV2": "DummyMemoryCache",
}
_CALLS_PYTHON = {
    "EagerPyFunc": "tf.py_function",
    "PyFunc": "tf.numpy_function or Dataset.from_generator",
    "PyFuncStateless": "tf.numpy_function",
}
_NOT_INITIALIZED = (tf.errors.FailedPreconditionError, tf.errors.AbortedError)


def graph_with_captures(graph: Any, name: str) -> graphs.GraphDef:
    """A function's graph, with each captured tensor, variable, table or dataset as it is now.

    A captured generator gets a new state on each call.
    """
    with graph.as_default():
        copies = {
            placeholder.op.name: _copy(outside, placeholder, name)
            for outside, placeholder in list(graph.captures)
        }
    definition = graph.as_graph_def()
    for node in definition.node:
        if node.name in copies:
            copy = copies[node.name]
            node.op, node.input[:] = "Identity", [copy.name]
            node.attr.clear()
            node.attr["T"].type = copy.dtype.as_datatype_enum
    return definition


def variables_in(graph: Any) -> list[tf.Tensor]:
    """The handles of the variables that a graph closes over, other than those of generators."""
    return [
        outside
        for outside, placeholder in graph.captures
        if outside.dtype == tf.resource
        and (value := variable_value(outside)) is not None
        and not generators.is_captured_state(value, outside, placeholder)
    ]


def _copy(outside: tf.Tensor, placeholder: tf.Tensor, name: str) -> tf.Tensor:
    """Read a captured value now, and build its copy in the default graph."""
    if tf.is_symbolic_tensor(outside):
        raise type_error(
            f"{name} closes over a tensor of the function that it is defined in.",
            "Pass that tensor as an argument.",
        )
    if outside.dtype == tf.variant:
        return _copy_dataset(outside, name)
    if outside.dtype != tf.resource:
        return tf.constant(outside.numpy(), outside.dtype)
    if (held := variable_value(outside)) is not None:
        if generators.is_captured_state(held, outside, placeholder):
            return graphs.fresh_variable(generators.drawn_state(held))
        return graphs.fresh_variable(tf.constant(held.numpy(), held.dtype))
    if dtypes := _table_dtypes(outside):
        try:
            with tf.init_scope():
                keys, values = tf.raw_ops.LookupTableExportV2(
                    table_handle=outside, Tkeys=dtypes[0], Tvalues=dtypes[1]
                )
        except _NOT_INITIALIZED:
            # A static table made inside the function gets its handle outside, and is filled inside.
            return tf.raw_ops.AnonymousHashTable(key_dtype=dtypes[0], value_dtype=dtypes[1])
        # A dense table exports its buckets, and does not tell which of them are empty.
        if keys.shape.rank == 1:
            return _table_of(keys, values)
    raise type_error(
        f"{name} closes over a TensorFlow resource that cannot be saved, "
        "such as an iterator or a DenseHashTable.",
        "Create the resource inside the function.",
    )


def refuse_python_calls(graph: graphs.GraphDef, name: str) -> None:
    """Raise a `TypeError` if a graph calls back into Python, which no file can hold."""
    ops = {node.op for node in graphs.all_nodes(graph)}
    if calls := [f"{api} (the op {op})" for op, api in _CALLS_PYTHON.items() if op in ops]:
        raise type_error(
            f"{name} uses {' and '.join(calls)}, which cannot be saved.",
            "Write that step with TensorFlow ops.",
        )


def _copy_dataset(variant: tf.Tensor, name: str) -> tf.Tensor:
    graph = graphs.of_dataset(variant)
    refuse_python_calls(graph, name)
    nodes = {node.name: node for node in graph.node}
    for node in graph.node:
        # A shuffle or a cache points at the original's state. A dummy makes it keep its own.
        if node.op in _OWN_STATE:
            handle = nodes[node.input[-1]]
            handle.CopyFrom(graphs.NodeDef(name=handle.name, op=_OWN_STATE[node.op]))
    (returned,) = (node.input[0] for node in graph.node if node.op == "_Retval")
    graph, _ = graphs.canonical(graph, {returned: "dataset"})
    suffix = uuid.uuid4().hex
    graphs.rename_functions(graph, lambda function: f"{function}_{suffix}")
    return tf.graph_util.import_graph_def(graph, return_elements=["dataset:0"])[0]


def variable_value(handle: tf.Tensor) -> tf.Tensor | None:
    """What a variable holds, or None for another resource.

    The handle is read, since the Python object may be gone: a Keras optimizer that is made inside a
    function keeps its slots outside the graph, and they are collected when the function returns.
    """
    if handle._handle_data is None or not (described := handle._handle_data.shape_and_type):
        return None
    try:
        with tf.init_scope():
            return tf.raw_ops.ReadVariableOp(resource=handle, dtype=described[0].dtype)
    except tf.errors.OpError:
        return None


def _table_dtypes(handle: tf.Tensor) -> tuple[tf.DType, tf.DType] | None:
    """A table's dtypes, found by empty lookups: an export with wrong dtypes ends the process."""
    for key, value in itertools.product(_KEY_DTYPES, _VALUE_DTYPES):
        try:
            with tf.init_scope():
                tf.raw_ops.LookupTableFindV2(
                    table_handle=handle, keys=tf.zeros([0], key), default_value=tf.zeros([], value)
                )
        except _NOT_INITIALIZED:
            pass
        except tf.errors.OpError as error:
            # Shapes are checked after dtypes, and differ if the table holds vectors.
            if "Expected shape" not in error.message:
                continue
        return key, value
    return None


def _table_of(keys: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    dtypes = {"key_dtype": keys.dtype, "value_dtype": values.dtype}
    if values.dtype == tf.string and keys.dtype != tf.int64:
        handle = tf.raw_ops.AnonymousHashTable(**dtypes)  # No mutable table has these dtypes.
    elif values.shape.rank == 1:
        handle = tf.raw_ops.AnonymousMutableHashTable(**dtypes)
    else:
        shape = values.shape[1:]
        handle = tf.raw_ops.AnonymousMutableHashTableOfTensors(**dtypes, value_shape=shape)
    order = keys.numpy().argsort()
    filled = tf.raw_ops.LookupTableImportV2(
        table_handle=handle,
        keys=tf.constant(keys.numpy()[order], keys.dtype),
        values=tf.constant(values.numpy()[order], values.dtype),
    )
    with tf.control_dependencies([filled]):
        return tf.identity(handle)
