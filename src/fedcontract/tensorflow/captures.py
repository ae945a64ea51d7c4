"""Copying what a traced function closes over into its graph, so that the graph stands alone."""

from __future__ import annotations

import itertools
from typing import Any

import tensorflow as tf

from fedcontract.tensorflow import graphs
from fedcontract.types.source import type_error

_TABLE_DTYPES = (tf.string, tf.int64, tf.int32, tf.float32, tf.float64, tf.bool)


def graph_with_captures(graph: Any, name: str) -> graphs.GraphDef:
    """A function's graph, with each captured tensor, variable, table or dataset as it is now."""
    copies = {}
    for outside, placeholder in list(graph.captures):
        make = _copier(outside, graph, name)
        with graph.as_default():
            copies[placeholder.op.name] = make()
    definition = graph.as_graph_def()
    for node in definition.node:
        if node.name in copies:
            copy = copies[node.name]
            node.op, node.input[:] = "Identity", [copy.name]
            node.attr.clear()
            node.attr["T"].type = copy.dtype.as_datatype_enum
    return definition


def _copier(outside: tf.Tensor, graph: Any, name: str) -> Any:
    """Read a captured value now, and return a function that builds its copy in a graph."""
    if outside.dtype == tf.variant:
        stored = tf.raw_ops.DatasetToGraphV2(input_dataset=outside, external_state_policy=1).numpy()
        refuse_python_calls(graphs.GraphDef.FromString(stored), name)
        return lambda: tf.raw_ops.DatasetFromGraph(graph_def=stored)
    if outside.dtype != tf.resource:
        value = outside.numpy()
        return lambda: tf.constant(value, outside.dtype)
    for variable in graph.variables:
        if variable.handle is outside:
            return _variable_copier(variable.numpy(), variable.dtype)
    # A handle does not say what its table holds, and only the right pair of dtypes reads it.
    for key, value in itertools.product(_TABLE_DTYPES[:3], _TABLE_DTYPES):
        try:
            entries = tf.raw_ops.LookupTableExportV2(table_handle=outside, Tkeys=key, Tvalues=value)
        except tf.errors.OpError:
            continue
        return _table_copier(*entries)
    raise type_error(
        f"{name} closes over a TensorFlow resource, such as an iterator, that cannot be saved.",
        "Create the resource inside the function.",
    )


def refuse_python_calls(graph: graphs.GraphDef, name: str) -> None:
    """Raise a `TypeError` if a graph calls back into Python."""
    if calls := graphs.python_calls(graph):
        raise type_error(
            f"{name} uses {' and '.join(calls)}, which cannot be saved.",
            "Write that step with TensorFlow ops.",
        )


def _variable_copier(value: Any, dtype: tf.DType) -> Any:
    def make() -> tf.Tensor:
        initial = tf.constant(value, dtype)
        handle = tf.raw_ops.VarHandleOp(dtype=dtype, shape=initial.shape)
        with tf.control_dependencies([tf.raw_ops.AssignVariableOp(resource=handle, value=initial)]):
            return tf.identity(handle)

    return make


def _table_copier(keys: tf.Tensor, values: tf.Tensor) -> Any:
    order = keys.numpy().argsort()
    entries = keys.numpy()[order], values.numpy()[order]

    def make() -> tf.Tensor:
        dtypes = {"key_dtype": keys.dtype, "value_dtype": values.dtype}
        if values.shape.rank == 1:
            handle = tf.raw_ops.AnonymousMutableHashTable(**dtypes)
        else:
            handle = tf.raw_ops.AnonymousMutableHashTableOfTensors(
                **dtypes, value_shape=values.shape[1:]
            )
        filled = tf.raw_ops.LookupTableImportV2(
            table_handle=handle,
            keys=tf.constant(entries[0], keys.dtype),
            values=tf.constant(entries[1], values.dtype),
        )
        with tf.control_dependencies([filled]):
            return tf.identity(handle)

    return make
