"""Running the Python function behind a leaf on real values, for a debugger."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from fedcontract.ir.failures import LeafError
from fedcontract.ir.leaves import Leaf
from fedcontract.tensorflow import tracer
from fedcontract.tensorflow.data.layouts import layout_of
from fedcontract.tensorflow.data.streams import Stream
from fedcontract.tensorflow.errors import leaf_error
from fedcontract.tensorflow.leaf import TensorFlowLeaf, from_graph
from fedcontract.tensorflow.specs import to_tensor
from fedcontract.tensorflow.stored.captures import variable_value
from fedcontract.tracing.computation import Computation
from fedcontract.tracing.context import use_context
from fedcontract.types.algebra import SequenceType, Type
from fedcontract.types.parts import part_types
from fedcontract.types.source import Source, is_library_file


def run_eagerly(leaf: Leaf, parts: Sequence[Any], seed: Any) -> list[Any]:
    """Run a leaf's Python function on real values. A leaf from a file runs its graph."""
    if not isinstance(leaf, TensorFlowLeaf) or leaf.definition is None:
        return leaf.run(parts, seed)
    parameter, result = leaf.type_signature.parameter, leaf.type_signature.result
    declared = [] if parameter is None else part_types(parameter)
    try:
        with use_context(_Calling()):
            tensors = _call(leaf, list(map(_to_tensor, declared, parts)))
    except tf.errors.OpError as error:
        raise leaf_error(error, _line_of(error)) from error
    except Exception as error:
        line = _line_of(error)
        problem = f"{type(error).__name__}: {error}"
        raise LeafError(problem + (f"\n  {line}" if line else "")) from error
    return list(map(from_graph, tensors, part_types(result)))


def _call(leaf: TensorFlowLeaf, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    assert leaf.definition is not None
    # A graph has copies of the variables that it closes over, so no call sees another's writes.
    before = [(handle, variable_value(handle)) for handle in leaf.handles]
    try:
        result = tracer.call_on_tensors(leaf.definition, tensors)
        return tracer.from_user(result, leaf.type_signature.result)
    finally:
        for handle, value in before:
            if value is not None:
                tf.raw_ops.AssignVariableOp(resource=handle, value=value)


class _Calling(tracer.Inlining):
    """Calls of computations by a function that runs eagerly."""

    def invoke(self, computation: Computation, argument: Any) -> Any:
        leaf, declared = computation.body, computation.type_signature
        if not isinstance(leaf, TensorFlowLeaf) or leaf.definition is None:
            return super().invoke(computation, argument)
        parts = [] if declared.parameter is None else tracer.from_user(argument, declared.parameter)
        return tracer.to_user(declared.result, iter(_call(leaf, parts)))


def _to_tensor(declared: Type, part: Any) -> tf.Tensor:
    if not isinstance(declared, SequenceType):
        return to_tensor(part)
    layout = layout_of(declared, [part])
    stream = layout.unpack(layout.pack([part]), tf.constant(0, tf.int64))
    assert isinstance(stream, Stream)
    return stream.variant()


def _line_of(error: Exception) -> Source | None:
    frames = traceback.walk_tb(error.__traceback__)
    lines = [Source(frame.f_code.co_filename, line) for frame, line in frames]
    return next((line for line in reversed(lines) if not is_library_file(line.file)), None)
