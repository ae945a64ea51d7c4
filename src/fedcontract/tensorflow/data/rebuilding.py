"""The last steps of a pipeline, built again so that it is cheap to open.

To open a pipeline, TensorFlow starts a thread for each `prefetch` or parallel step, and optimizes
the function of each `map`, which takes milliseconds. A reader that takes all elements at once has
no use for the threads, and clients whose functions are equal can share one. A shuffle is never
built again: it holds the count of its passes, which the user's dataset must go on sharing.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any

import attrs
import tensorflow as tf

from fedcontract.tensorflow.data import pipelines
from fedcontract.tensorflow.specs import BUILDING, call, concrete

# The reader never frees a shared function, so their number and size have a limit.
_MOST_FUNCTIONS, _MOST_BYTES = 256, 2**16

# Graphs that apply a `map`. Run eagerly, its op would make a new function of it each time.
_mappers: dict[Any, Any] = {}
_traces = itertools.count()


@attrs.frozen(eq=False)
class Rebuilt:
    """A dataset's variant tensor, how many of its functions could be shared, and how many are."""

    variant: tf.Tensor
    shareable: int = 0
    shared: int = 0


def rebuilt(step: Any) -> Rebuilt:
    """A dataset that gives the same elements as this one, and advances the same shuffles."""
    kind = type(step)
    if (traced := pipelines.trace_of(step)) is not None:
        return Rebuilt(traced.variant)
    if kind not in (pipelines.PREFETCH, *pipelines.MAP, *pipelines.BATCH, *pipelines.PICKING):
        return Rebuilt(step._variant_tensor)
    inner = rebuilt(step._input_dataset)
    if kind is pipelines.PREFETCH:
        return inner
    if kind in pipelines.MAP:
        return _mapped(step, inner)
    if inner.variant is step._input_dataset._variant_tensor:
        return Rebuilt(step._variant_tensor)
    common = {"input_dataset": inner.variant, **step._flat_structure}
    if kind in pipelines.BATCH:
        sizes = {"batch_size": step._batch_size, "drop_remainder": step._drop_remainder}
        return attrs.evolve(inner, variant=tf.raw_ops.BatchDatasetV2(**sizes, **common))
    return attrs.evolve(inner, variant=pipelines.PICKING[kind](count=step._count, **common))


def may_stay(trace: Any) -> bool:
    """Whether there is room for the functions in the graph of a new trace. It takes that room."""
    return bool(trace.ByteSize() <= _MOST_BYTES and next(_traces) < _MOST_FUNCTIONS)


def inline_maps(dataset: Any) -> None:
    """In a graph, keep each simple `map` on its reader's thread. Leaving it takes the longest."""
    for step in pipelines.steps_of(dataset):
        if type(step) in pipelines.MAP and tf.is_symbolic_tensor(step._variant_tensor):
            is_simple = _is_simple(step._map_func.function.graph.as_graph_def())
            value = tf.compat.v1.AttrValue(b=not is_simple)
            step._variant_tensor.op._set_attr("use_inter_op_parallelism", value)


def _mapped(step: Any, inner: Rebuilt) -> Rebuilt:
    function = step._map_func.function
    graph = function.graph.as_graph_def()
    apply = functools.partial(_map, step, is_inline=_is_simple(graph))
    # All clients share a trace's functions anyway. Inner functions have a new name in each trace.
    is_shareable = tf.executing_eagerly() and not function.captured_inputs and _is_simple(graph)
    if not is_shareable or graph.ByteSize() > _MOST_BYTES:
        return attrs.evolve(inner, variant=apply(inner.variant))
    ends = (tensor.name for tensor in (*function.inputs, *function.outputs))
    key = graph.SerializeToString(deterministic=True), step._preserve_cardinality, *ends
    if key not in _mappers:
        with BUILDING:
            if len(_mappers) >= _MOST_FUNCTIONS:
                return Rebuilt(apply(inner.variant), inner.shareable + 1, inner.shared)
            _mappers.setdefault(key, concrete(apply, [tf.TensorSpec([], tf.variant)]))
    return Rebuilt(call(_mappers[key], [inner.variant]), inner.shareable + 1, inner.shared + 1)


def _map(step: Any, variant: tf.Tensor, *, is_inline: bool) -> tf.Tensor:
    return tf.raw_ops.MapDataset(
        input_dataset=variant,
        other_arguments=step._map_func.function.captured_inputs,
        f=step._map_func.function,
        use_inter_op_parallelism=not is_inline,
        preserve_cardinality=step._preserve_cardinality,
        **step._flat_structure,
    )


def _is_simple(graph: Any) -> bool:
    """Whether it has no branch, loop or call, not all of which can run on one thread."""
    return not graph.library.function and all(node.op != "Switch" for node in graph.node)
